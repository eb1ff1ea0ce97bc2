"""Trying configurations on a live model, and putting its own back."""

from __future__ import annotations

import contextlib
from typing import Any

from ..client import Client
from ..config.model_config import Config
from ..errors import InputError, ModelError, WorkbenchError
from ..model import Model


class LiveModel:
    """A `with` block in which a served model may be reloaded. Leaving it restores the config, and checks that."""

    def __init__(self, model: Model, allow_reload: bool) -> None:
        if not hasattr(model.transport, "uploads"):
            raise InputError("tuning changes Triton's settings, so it needs a model on a Triton server. Try wb.serve.")
        self.model, self.client = model, Client(model.transport)
        if not (allow_reload or self.client.server):
            raise InputError(
                f"tuning reloads it many times, and {self.client.url} was not started by this process. "
                "If nobody depends on it just now, pass allow_reload=True."
            )
        self.original = self.current = model.config
        if self.original.platform == "ensemble":
            steps = [step.model_name for step in self.original.ensemble_scheduling.step]
            raise InputError(f"an ensemble has no batcher or instances of its own. Tune one of its steps: {steps}.")
        if model.signature.stateful:
            raise InputError("it is stateful, and a reload would end its sequences.")
        listed = {entry["name"] for entry in model.transport.ask("RepositoryIndex").get("models", ())}
        if model.name not in listed and model.name not in model.transport.uploads:
            raise InputError("it was uploaded by another client, so it could not be put back. Upload it with this one.")
        self._ready = self.client.ready_models()
        self._touched = False

    def smallest_batch(self) -> int:
        """The least `max_batch_size` that the live ensembles around the model allow."""
        configs = [self.client.model(name).config for name in self._ready - {self.model.name}]
        users = [c for c in configs if any(step.model_name == self.model.name for step in c.ensemble_scheduling.step)]
        return max([1, *(config.max_batch_size for config in users)])

    def use(self, config: Config) -> None:
        if config.without_defaults() != self.current.without_defaults():
            self._touched, self.current = True, Config()  # unknown, should the load fail or be interrupted
            self.client.load(self.model.name, config)
            self.current = config

    def __enter__(self) -> LiveModel:
        return self

    def __exit__(self, *_: Any) -> None:
        if not self._touched:
            return
        try:
            self._restore()
        except KeyboardInterrupt:  # an impatient second interrupt must not leave a trial's config live
            self._restore()
            raise

    def _restored(self) -> bool:
        return self.model.config.without_defaults() == self.original.without_defaults()

    def _restore(self) -> None:
        name = self.model.name
        try:
            # From its files first: a config sent with a load would go on hiding later edits to them.
            with contextlib.suppress(WorkbenchError):
                self.client.load(name)
            if not (self.client.ready(name) and self._restored()):
                self.client.load(name, self.original)
            for other in sorted(self._ready - self.client.ready_models()):  # ensembles go down with their steps
                self.client.load(other)
            if not self._restored():
                raise ModelError(f"it now differs in {list(self.original.diff(self.model.config)['field'])}")
        except WorkbenchError as error:
            raise ModelError(
                f"its config could NOT be put back: {error} It was:\n{self.original.without_defaults()}"
            ) from None
