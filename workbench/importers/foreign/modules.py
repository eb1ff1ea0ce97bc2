"""A torch module or an exported program, as an ONNX file that gives its answers at other sizes too."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ...engines.frameworks import Arrays, DynamicAxes, Predictor, last_line, name_example
from ...errors import ConfigError, FileError, unknown
from . import exporting

_TOLERANCE = 1e-3
_LARGEST_TRIAL = 2**22  # elements of one input


class Differs(ConfigError):
    """An export does not give its original's answers."""


class Flat(torch.nn.Module):
    """A module that takes tensors by place, and returns a flat tuple of them."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., object]) -> None:
        super().__init__()
        self.module = module
        self.call = call  # takes the module and the tensors

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.named(*tensors).values())

    def named(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        leaves = pytree.tree_flatten_with_path(self.call(self.module, tensors))[0]
        outputs = {_output_name(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
        if not outputs:
            raise ConfigError("it returns no tensor. Have forward() return a tensor, or a tuple or dict of them.")
        return outputs

    def run(self, arrays: Arrays) -> Arrays:
        with torch.no_grad():
            outputs = self.named(*(torch.from_numpy(array.copy()) for array in arrays.values()))
        # An ONNX tensor has one name, and Triton has no scalars.
        return {f"{name}_out" if name in arrays else name: np.atleast_1d(out.numpy()) for name, out in outputs.items()}


def _output_name(path: Sequence[object]) -> str:
    """As `output`, `output_1` or `logits`."""
    name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
    return f"output_{name}".rstrip("_") if not name or name[0].isdigit() else name


@dataclass
class Traced:
    program: torch.export.ExportedProgram
    original: Predictor
    example: Arrays
    outputs: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.outputs = list(self.original(self.example))

    def open_axes(self) -> dict[object, list[tuple[str, int]]]:
        """The inputs' axes that the trace left open, under the symbol for their size."""
        users = self.program.graph_signature.user_inputs
        nodes = [node for node in self.program.graph.find_nodes(op="placeholder") if node.name in users]
        axes: dict[object, list[tuple[str, int]]] = {}
        for name, node in zip(self.example, nodes, strict=True):
            for axis, size in enumerate(node.meta["val"].shape):
                if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                    axes.setdefault(size.node.expr, []).append((name, axis))
        return axes

    def trials(self) -> Iterator[Arrays]:
        """Other values at the example's sizes; then each open axis at other sizes, and just past the trace's limits."""
        random = np.random.default_rng(0)
        yield self.example
        yield _varied(self.example, random)
        open_axes = self.open_axes()
        for symbol, axes in open_axes.items():
            name, axis = axes[0]
            size = self.example[name].shape[axis]
            sizes = {1, 2, size + 1, 2 * size + 2, 2 * size + 3}
            limits = self.program.range_constraints.get(symbol)
            if limits is not None:
                sizes |= {int(edge) for edge in (limits.lower - 1, limits.upper + 1) if 0 < edge < _LARGEST_TRIAL}
            # The trace may give two inputs' lengths a symbol each, though the model needs them equal.
            alike = [(other, place) for group in open_axes.values() for other, place in group if place == axis]
            alike = [(other, place) for other, place in alike if self.example[other].shape[place] == size]
            for new_size in sorted(sizes - {size}):
                if new_size <= 2 * size + 3 or self.example[name].size // size * new_size <= _LARGEST_TRIAL:
                    for group in {tuple(axes), tuple(sorted({*axes, *alike}))}:
                        yield _varied(_resized(self.example, group, new_size), random)

    def export(self, folder: Path) -> Path:
        file = exporting.save(exporting.to_onnx(self.program, list(self.example), self.outputs), folder)
        exported = exporting.predictor(file)
        for arrays in self.trials():
            try:
                expected = self.original(arrays)
            except Exception:  # a size that the original does not take either
                continue
            problem = _problem(exported, arrays, expected)
            if problem:
                shapes = {name: list(array.shape) for name, array in arrays.items()}
                raise Differs(
                    f"its ONNX export differs from the original for inputs of the shapes {shapes}: {problem}. "
                    "Its code may branch on a size, or draw random numbers. Name the axes that may vary in "
                    "dynamic_axes=, or save it with torch.jit.script and add the .pt file."
                )
        return file


def _problem(exported: Predictor, arrays: Arrays, expected: Arrays) -> str:
    try:
        given = exported(arrays)
    except Exception as error:
        return f"it fails ({last_line(error)})"
    if given.keys() != expected.keys():
        return f"it has the outputs {list(given)} in place of {list(expected)}"
    for name, array in expected.items():
        difference = exporting.difference(given[name], array, 10 * _TOLERANCE if array.dtype == "f2" else _TOLERANCE)
        if difference:
            return f"output {name!r} {difference}"
    return ""


def _resized(arrays: Arrays, axes: Sequence[tuple[str, int]], size: int) -> Arrays:
    resized = dict(arrays)
    for name, axis in axes:
        resized[name] = resized[name].take(np.arange(size), axis, mode="wrap")
    return resized


def _varied(arrays: Arrays, random: np.random.Generator) -> Arrays:
    """Floats are moved, so that rows differ even in an example of zeros. Other values may be indexes, and stay."""
    varied = {}
    for name, array in arrays.items():
        varied[name] = array
        if array.dtype.kind == "f" and "mask" not in name.lower():
            noise = random.uniform(0, 0.5, array.shape) * (array.std() or 1)
            varied[name] = np.asarray(array + noise, array.dtype)
    return varied


def from_module(module: torch.nn.Module, example: object, dynamic_axes: DynamicAxes | None) -> Traced:
    if isinstance(module, torch.jit.ScriptModule):
        raise ConfigError('it is TorchScript. Save it with module.save("model.pt"), and add that file with example=.')
    if example is None:
        raise ConfigError(
            "a torch module needs example=: one batch of its input, as a tensor, a tuple of them or a dict by "
            "argument. For a transformers model, add its pipeline."
        )
    with exporting.quietly("copy it", "Add a fresh instance that has its state_dict."):
        own = copy.deepcopy(module).cpu().eval()  # the user's stays on its device, and in its mode
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in own.parameters()):
        own = own.float()
    floats = next((tensor.dtype for tensor in own.parameters() if tensor.is_floating_point()), torch.float32)
    arrays = {name: _as_array(name, value, floats) for name, value in _by_argument(own, example).items()}
    if isinstance(example, Mapping):
        flat = Flat(own, lambda inner, tensors: inner(**dict(zip(arrays, tensors, strict=True))))
    else:
        flat = Flat(own, lambda inner, tensors: inner(*tensors))
    with exporting.quietly("run it on example=", "Give one batch of what forward() takes, with the batch axis."):
        flat.run(arrays)

    axes = _wanted_axes(arrays, dynamic_axes)
    axes = {name: [axis for axis in axes[name] if _can_vary(flat.run, arrays, name, axis)] for name in arrays}
    arrays = _grown(flat.run, arrays, axes)
    return Traced(exporting.trace(flat, arrays, axes), flat.run, arrays)


def _by_argument(module: torch.nn.Module, example: object) -> dict[str, object]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        names += [f"input_{place}" for place in range(len(names), 64)]
    if isinstance(example, Mapping) and any(each.kind is each.VAR_KEYWORD for each in parameters):
        names += [name for name in example if name not in names]
    return name_example(example, names)


def _as_array(name: str, value: object, floats: torch.dtype) -> np.ndarray:
    with exporting.quietly(f"make a tensor of {name!r} in example=", "Each input is a tensor or an array."):
        tensor = value.detach().cpu() if isinstance(value, torch.Tensor) else torch.as_tensor(np.array(value))
    if not tensor.ndim or not tensor.numel():
        raise ConfigError(
            f"example= has the shape {list(tensor.shape)} for {name!r}. Give one batch of each input. "
            "A setting of forward() belongs in a module that wraps it."
        )
    return (tensor.to(floats) if tensor.is_floating_point() else tensor).numpy()


def _wanted_axes(example: Arrays, dynamic_axes: DynamicAxes | None) -> dict[str, list[int]]:
    """Unless the user says: every axis of a table or a sequence, and only the rows of images."""
    if dynamic_axes is None:
        return {name: list(range(array.ndim)) if array.ndim < 4 else [0] for name, array in example.items()}
    for name, axes in dynamic_axes.items():
        if name not in example:
            raise unknown("input", name, example).about("dynamic_axes=")
        if not all(0 <= axis < example[name].ndim for axis in axes):
            raise ConfigError(f"dynamic_axes= has {list(axes)} for {name!r}, which has {example[name].ndim} axes.")
    return {name: sorted({0, *dynamic_axes.get(name, ())}) for name in example}


def _can_vary(run: Predictor, example: Arrays, name: str, axis: int) -> bool:
    """Whether the module takes another size there: in this input alone, or in all that have that size.

    A trace leaves some axes open that the weights fix, such as the last one before a linear layer.
    """
    size = example[name].shape[axis]
    alike = [
        (other, place) for other, array in example.items() for place in range(array.ndim) if array.shape[place] == size
    ]
    for axes in ([pair for pair in alike if pair[1] == axis], [(name, axis)], alike):
        for new_size in (2 * size, max(size // 2, 1), size + 1):
            with contextlib.suppress(Exception):
                if new_size != size and run(_resized(example, axes, new_size)):
                    return True
    return False


def _grown(run: Predictor, example: Arrays, axes: Mapping[str, Sequence[int]]) -> Arrays:
    """A trace fixes each axis of size 1. So those get size 2, if the model takes that."""
    for axis in range(max(array.ndim for array in example.values())):
        single = [(name, axis) for name, array in example.items() if axis in axes[name] and array.shape[axis] == 1]
        if single:
            with contextlib.suppress(Exception):
                larger = _resized(example, single, 2)
                run(larger)
                example = larger
    return example


def from_program(source: Path | torch.export.ExportedProgram) -> list[Traced]:
    """Ways to export a program, the better first."""
    program = source
    if isinstance(source, Path):
        if not source.is_file():
            raise FileError(f"there is no model file {source}.")
        with exporting.quietly(f"read {source}", "Save it again with this version of torch.export.save."):
            program = torch.export.load(source)
    assert isinstance(program, torch.export.ExportedProgram)
    if any(_is_training(node) for node in program.graph.nodes):
        raise ConfigError("it was exported in training mode. Call module.eval(), and export it again.")
    leaves, structure = pytree.tree_flatten(program.example_inputs)
    if not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        raise ConfigError("it was exported with inputs that are not tensors, or has no example. Export it again.")
    names = program.graph_signature.user_inputs
    example = {name: leaf.detach().cpu().numpy() for name, leaf in zip(names, leaves, strict=True)}

    def call(module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> object:
        arguments, keywords = pytree.tree_unflatten(tensors, structure)
        return module(*arguments, **keywords)

    with exporting.quietly("run it", "Export it on the CPU."):
        saved = Traced(program, Flat(program.module(), call).run, example)
    if not saved.open_axes():
        with contextlib.suppress(Exception):  # its code holds the batch size
            rows = {name: [0] for name in example}
            unguarded = Flat(program.module(check_guards=False), call)
            grown = _grown(unguarded.run, example, rows)
            reopened = exporting.trace(unguarded, grown, rows)
            return [Traced(reopened, _in_whole_batches(saved), grown), saved]
    return [saved]


def _is_training(node: torch.fx.Node) -> bool:
    """Whether a node drops values out, or normalizes by the batch in place of its running statistics."""
    if node.target is torch.ops.aten.dropout.default:
        return bool(node.args[1] and node.args[2])
    return node.target is torch.ops.aten.batch_norm.default and node.args[3] is not None and bool(node.args[5])


def _in_whole_batches(fixed: Traced) -> Predictor:
    """A program for one batch size, made to take any number of rows. It is the measure for one that was opened."""
    size = len(next(iter(fixed.example.values())))

    def predict(arrays: Arrays) -> Arrays:
        count = len(next(iter(arrays.values())))
        answers = []
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count
            answers.append(fixed.original({name: array[rows] for name, array in arrays.items()}))
        return {name: np.concatenate([answer[name] for answer in answers])[:count] for name in fixed.outputs}

    return predict
