"""`Management`: Triton's calls other than inference, with typed answers."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypedDict

from ..errors import InputError, ModelError, WorkbenchError
from ..tensors.description import Description, Step
from .refusals import Restricted, Withheld

LoadParameters = dict[str, str | bytes]  # "config": its JSON, and "file:1/model.onnx": that file's bytes
TraceSettings = dict[str, list[str]]  # such as "trace_rate": ["1000"]

# Our name for each stage of a request inside the server, and Triton's.
STAGES = {"queue": "queue", "input": "compute_input", "compute": "compute_infer", "output": "compute_output"}


class Asker(Protocol):
    def ask(self, method: str, timeout: float | None = None, **fields: Any) -> dict[str, Any]:
        """One call, by its name in Triton's gRPC service. The answer is in JSON form."""


class IndexEntry(TypedDict):
    """One version of a model, or a model that has none loaded."""

    name: str
    version: str
    state: str  # such as "READY", "LOADING" or "NOT LOADED"
    reason: str


class Statistics(NamedTuple):
    """One version's counters since it was loaded.

    `counts` has `requests` (with `cache_hits` among them), `failed`, `inferences` and `executions`, and sums in
    nanoseconds for each of `STAGES`, for `total` and for `failed_total`.
    """

    name: str
    version: str
    counts: Counter[str]


class Management:
    """Each `timeout` is in seconds, and None stands for the connection's."""

    def __init__(self, wire: Asker) -> None:
        self._wire = wire
        self._about: dict[str, Any] | None = None  # the server's metadata, once it has been read

    def live(self) -> bool:
        return bool(self._wire.ask("ServerLive").get("live"))

    def ready(self, model: str | None = None) -> bool:
        answer = self._wire.ask("ServerReady") if model is None else self._wire.ask("ModelReady", name=model)
        return bool(answer.get("ready"))

    def server_metadata(self, timeout: float | None = None) -> dict[str, Any]:
        self._about = self._wire.ask("ServerMetadata", timeout)
        return dict(self._about)

    def offers(self, extension: str) -> bool | None:
        """Whether the server has one of Triton's extensions to KServe v2. None if it does not say."""
        try:
            about = self.server_metadata() if self._about is None else self._about
        except Restricted:  # only Triton refuses in this way
            return True
        except (Withheld, ModelError):
            return None
        return extension in (about["extensions"] or ()) if "extensions" in about else None

    def require(self, extension: str, what: str) -> None:
        if self.offers(extension) is False:
            raise InputError(f"{what} needs Triton's {extension} extension, which this server does not offer.")

    def model_metadata(self, name: str, version: str = "", timeout: float | None = None) -> dict[str, Any]:
        answer = self._wire.ask("ModelMetadata", timeout, name=name, version=version)
        for tensor in (*(answer.get("inputs") or ()), *(answer.get("outputs") or ())):
            tensor["shape"] = [int(size) for size in tensor.get("shape") or ()]  # gRPC's JSON form has them as text
        return answer

    def versions(self, name: str, timeout: float | None = None) -> list[str]:
        """The versions of a model that are ready."""
        return list(self.model_metadata(name, timeout=timeout).get("versions") or ())

    def describe(self, name: str, version: str = "", timeout: float | None = None) -> Description:
        answer = self._wire.ask("ModelConfig", timeout, name=name, version=version)
        return Description(answer.get("config", {}), newer_fields=bool(answer.get("unknown_fields")))

    def all_steps(self, ensemble: Description, timeout: float | None = None) -> Iterator[tuple[Step, Description]]:
        """The steps of an ensemble at any depth. The description of one whose config cannot be had is empty."""
        for step in ensemble.steps:
            description = Description({})
            with contextlib.suppress(WorkbenchError):
                description = self.describe(step.model, step.version, timeout)
            yield step, description
            yield from self.all_steps(description, timeout)

    def repository_index(self, timeout: float | None = None) -> list[IndexEntry]:
        """The models that the server has a folder for. Uploaded ones are not among them."""
        try:
            entries = self._wire.ask("RepositoryIndex", timeout).get("models", ())
        except Withheld:
            if self._about is not None:  # otherwise the address or the token may be wrong
                self.require("model_repository", "a list of the models")
            raise
        return [
            IndexEntry(
                name=str(entry.get("name", "")),
                version=str(entry.get("version") or ""),
                state=str(entry.get("state") or "NOT LOADED").removeprefix("State."),  # as MLServer has it over gRPC
                reason=str(entry.get("reason") or ""),
            )
            for entry in entries
        ]

    def statistics(self, name: str = "", version: str = "", timeout: float | None = None) -> list[Statistics]:
        """Of one version, of all versions of a model or, with no name, of all models."""
        entries = self._wire.ask("ModelStatistics", timeout, name=name, version=version).get("model_stats", ())
        return [Statistics(entry["name"], str(entry.get("version", "")), _counts(entry)) for entry in entries]

    def load(self, name: str, parameters: LoadParameters, timeout: float) -> None:
        fields = {"parameters": parameters} if parameters else {}
        self._wire.ask("RepositoryModelLoad", timeout, model_name=name, **fields)

    def unload(self, name: str, timeout: float) -> None:
        """The model takes no requests after this, but may not be gone yet."""
        self._wire.ask("RepositoryModelUnload", timeout, model_name=name)

    def trace_settings(
        self, name: str, changes: TraceSettings | None = None, timeout: float | None = None
    ) -> TraceSettings:
        """A model's trace settings, after any changes. An empty list makes one follow the server's own again."""
        answer = self._wire.ask("TraceSetting", timeout, model_name=name, settings=changes or {})
        return {key: value if isinstance(value, list) else [value] for key, value in answer.items()}

    def regions(self, timeout: float | None = None) -> list[str]:
        """The names of the regions of system shared memory that are registered."""
        found = self._wire.ask("SystemSharedMemoryStatus", timeout).get("regions", ())
        return [region if isinstance(region, str) else region["name"] for region in found]

    def register_region(self, name: str, size: int) -> None:
        """`name` is also that of its file in /dev/shm."""
        self._wire.ask("SystemSharedMemoryRegister", name=name, key=f"/{name}", offset=0, byte_size=size)

    def unregister_region(self, name: str, timeout: float | None = None) -> None:
        self._wire.ask("SystemSharedMemoryUnregister", timeout, name=name)


def _counts(entry: Mapping[str, Any]) -> Counter[str]:
    by_outcome = entry.get("inference_stats", {})

    def read(key: str, field: str) -> int:
        return int(by_outcome.get(key, {}).get(field, 0))

    counts = Counter({stage: read(key, "ns") for stage, key in STAGES.items()})
    counts["total"] = read("success", "ns")
    counts["requests"] = read("success", "count")
    counts["failed_total"] = read("fail", "ns")
    counts["failed"] = read("fail", "count")
    counts["cache_hits"] = read("cache_hit", "count")
    counts["inferences"] = int(entry.get("inference_count", 0))
    counts["executions"] = int(entry.get("execution_count", 0))
    return counts
