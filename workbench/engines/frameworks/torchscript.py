"""What the source text in a TorchScript archive says about `forward`. Nothing is unpickled or run."""

from __future__ import annotations

import ast
import pickletools
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TRAINING = "was saved in training mode, and Triton runs it so, with dropout on and batch norm fed by each batch."
TRAINING_FIX = "Call model.eval() before you script or trace it."

_PASSABLE = ("Tensor", "List[str]")
_REDUCTIONS = {"sum", "mean", "max", "min", "prod", "median", "argmax", "argmin", "any", "all", "std", "var", "norm"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "neg", "abs", "sqrt", "exp", "log", "pow", "sigmoid", "tanh", "relu"}


def no_axes(output: str) -> tuple[str, str]:
    """The problem with an output that is a 0-d tensor, and the fix."""
    problem = f"forward() returns a 0-d tensor (a scalar) for output {output!r}, which Triton refuses."
    return problem, "Give it an axis with .reshape(1)."


@dataclass
class Forward:
    """The `forward` method of a saved module. Types are as TorchScript writes them, such as `List[str]`."""

    arguments: dict[str, str]
    returns: list[str]  # the members of a returned tuple, or else the one returned type
    without_axes: set[int]  # places in `returns` whose tensors are certain to have no axes
    training: bool  # whether it was saved in training mode and has layers that act differently in it
    loops: bool  # whether any of its code has a `while` loop

    @property
    def takes_dict(self) -> bool:
        return list(self.arguments.values()) == ["Dict[str, Tensor]"]

    def refusals(self) -> Iterator[tuple[str, str, str]]:
        """What Triton's PyTorch backend cannot pass or return: the config's side, the problem and the fix."""
        for name, kind in self.arguments.items():
            if kind not in _PASSABLE and not self.takes_dict:
                yield (
                    "input",
                    f"forward() takes {name} as {kind}, and Triton passes every argument, with a default or not, "
                    "as a Tensor or a List[str], or all in one Dict[str, Tensor].",
                    "Save a wrapper module whose forward() takes only those.",
                )
        for kind in self.returns:
            if kind not in (*_PASSABLE, "Any", "Optional[Tensor]"):
                yield (
                    "output",
                    f"forward() returns a {kind}, and Triton takes only a Tensor, a List[str] or a flat tuple of them.",
                    "Save a wrapper module whose forward() returns a flat tuple of tensors.",
                )


class _Archive:
    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            prefix = f"{root}/code/"
            self.sources = {
                name.removeprefix(prefix).removesuffix(".py").replace("/", "."): archive.read(name).decode()
                for name in archive.namelist()
                if name.startswith(prefix) and name.endswith(".py")
            }
            listing = pickletools.genops(archive.open(f"{root}/data.pkl"))
            self.main = next(str(value) for op, value, _ in listing if op.name == "GLOBAL").replace(" ", ".")
            # The main module's `training` is the first flag that follows its name.
            flags = (op.name for op, _, _ in listing if op.name in ("NEWTRUE", "NEWFALSE"))
            self.training = next(flags, None) == "NEWTRUE"

    def class_text(self, qualified: str) -> str:
        module, _, name = qualified.rpartition(".")
        found = re.search(rf"^class {re.escape(name)}\b.*\n(?: .*\n?)*", self.sources.get(module, ""), re.MULTILINE)
        return found[0] if found else ""

    def method(self, qualified: str) -> ast.FunctionDef:
        """A class's `forward`, without its body if that is not valid Python."""
        after_name = self.class_text(qualified).split("\n  def forward(")[1]
        text = "def forward(" + after_name.partition("\n  def ")[0]
        try:
            function = ast.parse(text).body[0]
        except SyntaxError:
            function = ast.parse(text.partition(":\n")[0] + ": pass").body[0]
        assert isinstance(function, ast.FunctionDef)
        return function

    def members(self, annotation: ast.expr | None) -> list[str]:
        kind = _text(annotation)
        if isinstance(annotation, ast.Subscript) and kind.startswith("Tuple["):
            inside = annotation.slice
            return [_text(member) for member in (inside.elts if isinstance(inside, ast.Tuple) else [inside])]
        declared = self.class_text(kind)
        if "(NamedTuple)" in declared:
            return re.findall(r"^  \w+ : (.*)", declared, re.MULTILINE)
        return [kind]

    def scalars(self, qualified: str) -> list[bool]:
        """For each value that a class's `forward` returns, whether it is certain to have no axes."""
        function = self.method(qualified)
        submodules = dict(re.findall(r"^  (\w+) : (__torch__\S+)", self.class_text(qualified), re.MULTILINE))
        known: dict[str, list[bool]] = {}

        def judge(node: ast.expr | None) -> list[bool]:
            if isinstance(node, ast.Name):
                return known.get(node.id, [False])
            if isinstance(node, ast.Tuple):
                return [judge(member) == [True] for member in node.elts]
            if not isinstance(node, ast.Call):
                return [False]
            owner, _, verb = ast.unparse(node.func).removeprefix("self.").rpartition(".")
            if verb == "forward" and owner in submodules:
                return self.scalars(submodules[owner])
            if owner == "torch" and verb in _REDUCTIONS:
                return [len(node.args) == 1]
            tensors = [argument for argument in node.args if not isinstance(argument, ast.Constant)]
            return [owner == "torch" and verb in _ELEMENTWISE and all(judge(tensor) == [True] for tensor in tensors)]

        for statement in function.body:
            if isinstance(statement, ast.Return):
                return judge(statement.value)
            if isinstance(statement, ast.Assign):
                known[ast.unparse(statement.targets[0])] = judge(statement.value)
            else:  # a branch or a loop may set any name again
                known.clear()
        return [False]


def _text(annotation: ast.expr | None) -> str:
    return "Tensor" if annotation is None else ast.unparse(annotation)


def read(path: Path) -> Forward | None:
    """The `forward` of a file, or None if that is not TorchScript."""
    try:
        archive = _Archive(path)
        function = archive.method(archive.main)
    except (OSError, zipfile.BadZipFile, LookupError, StopIteration, ValueError, SyntaxError):
        return None
    try:
        scalars = archive.scalars(archive.main)
    except (LookupError, SyntaxError, RecursionError):
        scalars = []
    has_mode_layers = any(re.search(r"\.nn\.modules\.(dropout|batchnorm)", module) for module in archive.sources)
    return Forward(
        arguments={argument.arg: _text(argument.annotation) for argument in function.args.args[1:]},
        returns=archive.members(function.returns),
        without_axes={place for place, scalar in enumerate(scalars) if scalar},
        training=archive.training and has_mode_layers,
        loops=any(re.search(r"^ +while ", source, re.MULTILINE) for source in archive.sources.values()),
    )
