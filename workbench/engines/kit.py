"""A kit for Triton Python backends: write one function from arrays to arrays.

    import triton_kit as kit

    def double(x):
        return x * 2

    TritonPythonModel = kit.model(double)

`Repository.add` copies this file beside the model as `triton_kit.py`. It imports only numpy, so the model runs on a
stock server.
"""

from __future__ import annotations

import functools
import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from triton_python_backend_utils import InferenceRequest, InferenceResponse

Arrays = dict[str, np.ndarray]


class InvalidArgument(ValueError):
    """The request is at fault. The client gets INVALID_ARG and this message."""


def _dtype(data_type: str) -> np.dtype:
    name = data_type.removeprefix("TYPE_").lower()
    if name == "string":
        return np.dtype(object)
    return np.dtype("float32" if name == "bf16" else name.replace("fp", "float"))


def _each(function: Callable[..., object], array: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, array.flat), object, array.size).reshape(array.shape)


class Input:
    """One input of a request."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        self.name = name
        self.shape = array.shape
        self._array = array

    @property
    def datatype(self) -> str:
        return "BYTES" if self._array.dtype == object else self._array.dtype.name.upper().replace("FLOAT", "FP")

    @property
    def byte_size(self) -> int:
        """Its size on the wire."""
        array = self._array
        if array.dtype == object:  # each element has a four-byte length before it
            return 4 * array.size + sum(map(len, array.flat))
        return array.nbytes

    def array(self, datatype: str | None = None) -> np.ndarray:
        """Its values, which must have `datatype` if one is named."""
        if datatype not in (None, self.datatype):
            raise InvalidArgument(f"input {self.name!r} must be {datatype}, got {self.datatype}.")
        return self._array

    def text(self) -> np.ndarray:
        """An array of `str`, in the input's shape."""
        try:
            return _each(bytes.decode, self.array("BYTES"))
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"input {self.name!r} must be UTF-8 text, got {error.object[:40]!r}.") from None

    def uint64(self) -> int:
        """The one unsigned 64-bit integer that it holds."""
        if self.array("UINT64").size != 1:
            raise InvalidArgument(f"input {self.name!r} must hold one value, got shape {list(self.shape)}.")
        return int(self._array.item())


class Request:
    """One request: `request["name"]` is an `Input`."""

    def __init__(
        self, arrays: Arrays, parameters: Mapping[str, str | int | float | bool] | None = None, id: str = ""
    ) -> None:
        self.arrays = arrays
        self.parameters = parameters or {}
        self.id = id

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    def __getitem__(self, name: str) -> Input:
        if name not in self.arrays:
            raise InvalidArgument(f"the request has no input {name!r}; it has {list(self.arrays)}.")
        return Input(name, self.arrays[name])


class Model:
    """Subclass as `TritonPythonModel`, and define `infer` or, to see each request whole, `handle`.

    Either returns one array, a tuple in the config's order, or a dict. In a decoupled model it yields them.
    """

    binary: Collection[str] = ()  # BYTES inputs that `infer` takes as bytes; the others are decoded as UTF-8
    infer: Callable[..., object]  # takes the inputs by name, or in the config's order
    handle: Callable[[Request], object]

    def setup(self) -> None:
        """Runs once per instance, before any request. `config`, `parameters`, `gpu` and `path` are ready."""

    def teardown(self) -> None:
        """Runs when the instance is unloaded."""

    def path(self, name: str) -> Path:
        """A file of the model's own, from its version folder or else its model folder."""
        # Triton may run Python with ASCII file names, in which case the UTF-8 bytes must be escaped.
        spelt = os.fsdecode(os.fspath(name).encode(errors="surrogateescape"))
        for folder in (self.folder, self.folder.parent):
            if (folder / spelt).exists():
                return folder / spelt
        raise FileNotFoundError(f"{name} is not in {self.folder}. Pass it to Repository.add in files=.")

    # The rest is the kit's own. `start`, `answer` and `replies` need no Triton, so `workbench.local` calls them too.

    def start(self, config: dict[str, Any], folder: Path, gpu: int | None = None) -> None:
        self.config = config
        self.folder = folder
        self.gpu = gpu
        self.parameters = {key: value.get("string_value", "") for key, value in config.get("parameters", {}).items()}
        self.decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
        self._batching = int(config.get("max_batch_size", 0)) > 0
        self.input_names = input_names(config)
        states = config.get("sequence_batching", {}).get("state", [])
        self.outputs = {tensor["name"]: tensor for tensor in config.get("output", [])}
        self.outputs.update({state["output_name"]: state for state in states})
        self._dtypes = {name: _dtype(tensor["data_type"]) for name, tensor in self.outputs.items()}
        # A failed batch is run again request by request, which state must not be put through.
        self._joins = self._batching and not hasattr(self, "handle") and "sequence_batching" not in config
        self.setup()
        if not hasattr(self, "handle"):
            self._arguments = self._bind()

    def _bind(self) -> dict[str, str]:
        """The argument of `infer` that takes each input."""
        if not hasattr(self, "infer"):
            raise TypeError("the model must define infer(self, ...) or handle(self, request).")
        return bind_arguments(self.input_names, inspect.signature(self.infer))

    def _run(self, request: Request) -> object:
        if hasattr(self, "handle"):
            return self.handle(request)
        arguments = {}
        for name, array in request.arrays.items():
            decode = array.dtype == object and name not in self.binary
            arguments[self._arguments[name]] = request[name].text() if decode else array
        return self.infer(**arguments)

    def _rows(self, request: Request) -> int:
        """How many rows a request has, or -1 if the model does not batch."""
        if not self._batching or not request.arrays:
            return -1
        return len(next(iter(request.arrays.values())))

    def _checked(self, answer: object, rows: int) -> Arrays:
        if len(getattr(answer, "columns", ())) > 1 and len(self.outputs) > 1:  # a DataFrame, with a column for each
            answer = dict(answer)  # type: ignore[call-overload]
        if not isinstance(answer, Mapping):
            parts = answer if isinstance(answer, tuple) else (answer,)
            if len(parts) != len(self.outputs) or answer is None or inspect.isgenerator(answer):
                raise TypeError(
                    f"the model must return {list(self.outputs)}, got {len(parts)} value(s) in a "
                    f"{type(answer).__name__}. Only a decoupled model may yield."
                )
            if hasattr(answer, "_fields"):  # a named tuple
                fields = _pair(tuple(self.outputs), answer._fields)
                if fields is None:
                    raise TypeError(f"the model must return {list(self.outputs)}, got {list(answer._fields)}.")
                parts = tuple(getattr(answer, fields[name]) for name in self.outputs)
            answer = dict(zip(self.outputs, parts, strict=True))
        if answer.keys() - self.outputs.keys() or (len(answer) < len(self.outputs) and not self.decoupled):
            raise TypeError(f"the model must return {list(self.outputs)}, got {list(answer)}.")
        return {name: self._output(name, value, rows) for name, value in answer.items()}

    def _output(self, name: str, value: object, rows: int) -> np.ndarray:
        tensor = self.outputs[name]
        dtype = self._dtypes[name]
        array = np.array(value, object) if dtype.kind == "O" else np.asarray(value)
        if dtype.kind == "O":
            for item in array.flat:
                if not isinstance(item, str | bytes):
                    raise TypeError(f"output {name!r} must hold text or bytes, got {item!r:.40}.")
            array = _each(lambda item: item.encode() if isinstance(item, str) else item, array)
        elif array.dtype != dtype:
            array = _cast(name, array, dtype)
        dims = tensor["reshape"].get("shape", []) if "reshape" in tensor else tensor.get("dims", [])
        shape = [int(dim) for dim in dims]
        if self._batching:
            shape.insert(0, rows)
        # Trailing axes of size 1 may be left out, and a lone value fills open axes too.
        missing = shape[array.ndim :]
        if missing and all(dim == 1 or (dim == -1 and array.ndim == 0) for dim in missing):
            array = array.reshape(array.shape + (1,) * len(missing))
        if array.ndim != len(shape) or any(dim not in (size, -1) for size, dim in zip(array.shape, shape, strict=True)):
            raise ValueError(f"output {name!r} must have shape {shape}, got {list(array.shape)}.")
        return np.ascontiguousarray(array)

    def answer(self, requests: Sequence[Request]) -> list[Arrays | Exception]:
        """The outputs, or the error, of each request. Those whose rows have equal shapes run as one batch.

        The outputs are copies, so the model may reuse its buffers.
        """
        groups: dict[object, list[int]] = {}
        for index, request in enumerate(requests):
            if self._joins and request.arrays:
                row_shapes = tuple((name, array.shape[1:]) for name, array in request.arrays.items())
                groups.setdefault(row_shapes, []).append(index)
            else:
                groups[index] = [index]
        answers: dict[int, Arrays | Exception] = {}
        for members in groups.values():
            answers.update(zip(members, self._answer_together([requests[index] for index in members]), strict=True))
        return [answers[index] for index in range(len(requests))]

    def _answer_together(self, requests: list[Request]) -> list[Arrays | Exception]:
        if len(requests) == 1:
            alone = self._attempt(requests[0])
            return [alone if isinstance(alone, Exception) else _copied(alone)]
        # The batch is a copy, so a model that changes it and then fails leaves the requests as they came.
        joined = {}
        for name in requests[0].arrays:
            joined[name] = np.concatenate([request.arrays[name] for request in requests])
        outputs = self._attempt(Request(joined))
        if isinstance(outputs, Exception):
            half = len(requests) // 2
            return self._answer_together(requests[:half]) + self._answer_together(requests[half:])
        answers: list[Arrays | Exception] = []
        end = 0
        for request in requests:
            start = end
            end += self._rows(request)
            answers.append({name: array[start:end].copy() for name, array in outputs.items()})
        return answers

    def _attempt(self, request: Request) -> Arrays | Exception:
        """One run of the model. Its outputs may be buffers that the next run overwrites."""
        rows = self._rows(request)
        try:
            return self._checked(self._run(request), rows)
        except Exception as error:
            return error

    def replies(self, request: Request) -> Iterator[Arrays]:
        """The streamed answers of a decoupled model."""
        answer = self._run(request)
        for part in answer if isinstance(answer, Iterator) else [answer]:
            yield _copied(self._checked(part, -1))

    # Triton calls these three.

    def initialize(self, args: dict[str, str]) -> None:
        import triton_python_backend_utils

        self._triton = triton_python_backend_utils
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8", line_buffering=True)  # type: ignore[union-attr]
        gpu = int(args["model_instance_device_id"]) if args["model_instance_kind"] == "GPU" else None
        self.start(json.loads(args["model_config"]), Path(self._triton.get_model_dir()), gpu)

    def execute(self, requests: list[InferenceRequest]) -> list[InferenceResponse] | None:
        if not self.decoupled:
            if len(requests) == 1:  # Triton copies the outputs before the model runs again
                return [self._response(self._attempt(self._request(requests[0])))]
            answers = self.answer([self._request(request) for request in requests])
            return [self._response(answer) for answer in answers]
        for request in requests:
            sender = request.get_response_sender()
            last = None
            try:
                for reply in self.replies(self._request(request)):
                    if sender.is_cancelled():
                        break
                    sender.send(self._response(reply))
            except Exception as error:
                last = self._response(error)
            sender.send(last, flags=self._triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return None

    def finalize(self) -> None:
        self.teardown()

    def _request(self, request: InferenceRequest) -> Request:
        arrays = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if len(arrays) > 1:
            arrays = {name: arrays[name] for name in self.input_names if name in arrays}
        if hasattr(self, "handle"):
            return Request(arrays, json.loads(request.parameters()), request.request_id())
        return Request(arrays)

    def _response(self, answer: Arrays | Exception) -> InferenceResponse:
        triton = self._triton
        if not isinstance(answer, Exception):
            return triton.InferenceResponse([triton.Tensor(name, array) for name, array in answer.items()])
        message = self._describe(answer)
        if isinstance(answer, InvalidArgument):
            return triton.InferenceResponse(error=triton.TritonError(message, triton.TritonError.INVALID_ARG))
        traceback.print_exception(answer)
        return triton.InferenceResponse(error=triton.TritonError(message))

    def _describe(self, error: Exception) -> str:
        """An error as the client reads it. It names the model, since Triton does not say which step failed."""
        name = self.config["name"]
        home = self.folder.parent
        text = str(error)
        if not isinstance(error, InvalidArgument):
            text = f"{type(error).__name__}: {text}"
            for frame in reversed(traceback.extract_tb(error.__traceback__)):
                file = Path(frame.filename)
                in_model = file.is_relative_to(home) or file.is_relative_to(home.resolve())
                if in_model and frame.filename != __file__:
                    text += f" ({file}, line {frame.lineno})"
                    break
        for path in (home.resolve(), home):  # where the server keeps the model means nothing to a client
            text = text.replace(f"{path}/", f"{name}/")
        return f"model {name!r}: {text}".encode(errors="backslashreplace").decode()


def input_names(config: Mapping[str, Any]) -> list[str]:
    """All that a model is given: its inputs, and a sequence's controls and states."""
    sequence = config.get("sequence_batching", {})
    names = [tensor.get("name", "") for tensor in [*config.get("input", ()), *sequence.get("control_input", ())]]
    return names + [state.get("input_name", "") for state in sequence.get("state", ())]


def bind_arguments(inputs: Sequence[str], signature: inspect.Signature) -> dict[str, str]:
    """The argument that takes each input: by name as far as the names tell, and by place if they say nothing."""
    parameters = signature.parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    arguments = [each.name for each in named]
    pairs: dict[str, str] | None
    if set(inputs) <= set(arguments):
        pairs = {name: name for name in inputs}
    elif any(each.kind is each.VAR_KEYWORD for each in parameters):
        spare = {_letters(argument): argument for argument in arguments if argument not in inputs}
        pairs = {name: name if name in arguments else spare.pop(_letters(name), name) for name in inputs}
    else:
        # A later argument is a setting with a default, unless it is named for an input.
        spellings = {_letters(name) for name in inputs}
        later = [argument for argument in arguments[len(inputs) :] if _letters(argument) in spellings]
        pairs = _pair(tuple(inputs), (*arguments[: len(inputs)], *later))
    required = {each.name for each in named if each.default is each.empty}
    if pairs is None or not required <= set(pairs.values()):
        raise TypeError(
            f"infer() takes {arguments}, which does not match the inputs {list(inputs)}. "
            "Name each argument after its input."
        )
    return pairs


@functools.lru_cache
def _pair(tensors: tuple[str, ...], names: tuple[str, ...]) -> dict[str, str] | None:
    """The Python name that stands for each tensor, or None if that is in doubt."""
    if len(names) < len(tensors):
        return None
    # Numbers tell tensors apart only if both sides count alike: x1, x2 may well stand for INPUT0, INPUT1.
    same_numbers = set(re.findall(r"\d+", " ".join(tensors))) == set(re.findall(r"\d+", " ".join(names)))
    likeness = {(tensor, name): _likeness(tensor, name, same_numbers) for tensor in tensors for name in names}

    by_name: dict[str, str] = {}
    candidates = dict(likeness)
    for (tensor, name), score in sorted(likeness.items(), key=lambda item: -item[1]):
        rivals = {pair: other for pair, other in candidates.items() if pair[0] == tensor or pair[1] == name}
        if score and rivals.pop((tensor, name), 0) and all(other < score for other in rivals.values()):
            by_name[tensor] = name
            candidates = {pair: other for pair, other in candidates.items() if pair[0] != tensor and pair[1] != name}
    if len(by_name) == len(tensors):
        return by_name

    by_place = dict(zip(tensors, names, strict=False))
    name_scores = {name: likeness[tensor, name] for tensor, name in by_place.items()}
    for (tensor, name), score in likeness.items():
        if score > likeness[tensor, by_place[tensor]] and score > name_scores.get(name, 0):
            return None
    initials = [tensor[:1].lower() for tensor in tensors]
    if list(names) != initials and sorted(names) == sorted(initials):  # such as k, q for query, key
        return None
    return by_place


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _likeness(tensor: str, name: str, with_numbers: bool) -> float:
    """3 for equal names, 2 for equal but for letter case and punctuation, else the share of words in common."""
    if tensor == name:
        return 3
    if _letters(tensor) == _letters(name):
        return 2
    pattern = r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+" if with_numbers else r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])"
    ours = [word.lower() for word in re.findall(pattern, tensor)]
    theirs = [word.lower() for word in re.findall(pattern, name)]
    shared = sum(any(_same_word(word, other) for other in theirs) for word in ours)
    return shared / max(len(ours), len(theirs), 1)


def _same_word(first: str, second: str) -> bool:
    """Whether they are equal, or one abbreviates the other, as img does image."""
    short, long = sorted((first, second), key=len)
    if len(short) < 3 or not short.isalpha():
        return short == long
    return re.match(".*".join(short), long) is not None


def _copied(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}


def _cast(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats may round to a narrower float; no other value may change."""
    if array.dtype.kind not in "biuf":
        raise TypeError(f"output {name!r} must be {dtype}, got {array.dtype}.")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if array.dtype.kind == dtype.kind == "f":
            changed = np.isinf(cast) != np.isinf(array)
        else:
            changed = (cast != array) | (cast.astype(array.dtype) != array)
    if changed.any():
        raise ValueError(f"output {name!r} must be {dtype}, which cannot hold the value {array[changed].flat[0]}.")
    return cast


def model(function: Callable[..., object], binary: Collection[str] = ()) -> type[Model]:
    """The `TritonPythonModel` class for one function from arrays to arrays.

    Args:
        function: Takes the inputs, each with the batch axis. Returns an array, a tuple of them or a dict.
        binary: The BYTES inputs that it takes as bytes. Default: none, so all are decoded as UTF-8.
    """
    return type("TritonPythonModel", (Model,), {"infer": staticmethod(function), "binary": binary})
