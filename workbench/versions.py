"""Which versions a server has ready, so that all rows of one call come from the same ones."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .answers import Answers
from .errors import ModelChanged, WorkbenchError

if TYPE_CHECKING:
    from .model import Model

_ASK_SECONDS = 5


def _ask(model: Model, method: str, **fields: Any) -> dict[str, Any]:
    """The answer, or nothing: a gateway may let only inference through, and the server may be restarting."""
    try:
        return model.transport.ask(method, _ASK_SECONDS, **fields)
    except WorkbenchError:
        return {}


def loading(model: Model) -> bool:
    """Whether the server says that the model is on its way."""
    entries = _ask(model, "RepositoryIndex").get("models", ())
    return any(entry["name"] == model.name and entry.get("state") in ("LOADING", "UNLOADING") for entry in entries)


def require_served(model: Model, version: str) -> None:
    """Raise if other versions have taken the place of this one."""
    served = _ask(model, "ModelMetadata", name=model.name).get("versions") if version else None
    if served and version not in served:
        raise replaced(version, ", ".join(served))


def replaced(old: str | None, new: str | None) -> ModelChanged:
    return ModelChanged(f"version {old} was replaced by version {new} during the call. Run it again.")


class StepWatch:
    """An ensemble's replies do not say which version of each step ran, so this asks the server once a second."""

    def __init__(self, model: Model, answers: Answers) -> None:
        self._model, self._answers = model, answers
        self._versions: dict[str, set[str]] = {}
        self._add_steps(model.signature.config)
        self._confirmed = np.zeros(len(answers.done) if self._versions else 0, bool)
        self._due = time.monotonic() + 1

    def _add_steps(self, config: Mapping[str, Any]) -> None:
        for step in config.get("ensemble_scheduling", {}).get("step", ()):
            name = step["model_name"]
            if name in self._versions:
                continue
            about = _ask(self._model, "ModelMetadata", name=name)
            if int(step.get("model_version", 0)) == -1 and about.get("versions"):  # -1 is the latest
                self._versions[name] = set(about["versions"])
            if about.get("platform") == "ensemble":
                self._add_steps(_ask(self._model, "ModelConfig", name=name).get("config", {}))

    def check(self, now: bool = False) -> None:
        """Raise if a step has a new latest version, and take back the rows that may have come from it."""
        if not self._versions or not (now or time.monotonic() > self._due):
            return
        self._due, all_known = time.monotonic() + 1, True
        for name, before in self._versions.items():
            served = _ask(self._model, "ModelMetadata", name=name).get("versions")
            all_known = all_known and bool(served)
            if served and _latest(served) != _latest(before):
                self._answers.done[:] = self._confirmed
                raise replaced(_latest(before), _latest(served)).about(f"step {name!r}")
        if all_known:
            self._confirmed[:] = self._answers.done


def _latest(versions: Any) -> str:
    latest: str = max(versions, key=int)
    return latest
