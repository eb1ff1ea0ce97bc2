"""`Client`: a server, and the management of its models."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from .._helpers import files
from .._helpers.display import Part, Shown, Table
from .._helpers.files import StrPath
from ..errors import DeadlineError, InputError, NotFoundError, UnavailableError, names_misspelt_options
from ..wire.management import STAGES, IndexEntry
from ..wire.seam import Endpoint
from ..wire.triton import Triton
from .local_servers import LocalServer
from .management import uploading
from .management.manager import LOAD_SECONDS, UNLOAD_SECONDS, Manager
from .model import Model, caller_of

if TYPE_CHECKING:
    import pandas as pd

    from ..config.model_config import Config

_COUNTS = ("requests", "failed", "cache_hits", "inferences", "executions")


def given_config(config: Config) -> dict[str, Any]:
    """A user's `config=` in JSON form."""
    from ..config.model_config import Config

    if not isinstance(config, Config):
        raise InputError(f"config= takes a Config, such as wb.Config.read(path), got {type(config).__name__}.")
    return config.to_dict()


class Client(Shown):
    """A connection to one server. It can be shared by threads. `wb.connect` makes one."""

    def __init__(self, manager: Manager) -> None:
        self.url = manager.url
        self._manager = manager
        self._service = manager.service
        self._stock: Any = None

    @property
    def server(self) -> LocalServer | None:
        """The local server behind this client, if this process started it."""
        return self._manager.server

    def live(self) -> bool:
        """Whether the server answers. A wrong protocol, certificate or token is an error, not a no."""
        try:
            return self._service.live()
        except (UnavailableError, DeadlineError):
            return False

    @names_misspelt_options
    def ready(self, model: str | None = None) -> bool:
        """Whether the server, or one model, takes requests.

        Args:
            model: The model's name. Default: ask about the whole server.
        """
        try:
            return self._service.ready(model)
        except (UnavailableError, DeadlineError, NotFoundError):
            return False

    def metadata(self) -> dict[str, Any]:
        """The server's name, version and extensions."""
        return self._service.metadata()

    @names_misspelt_options
    def index(self, timeout: float | None = None) -> list[IndexEntry]:
        """What `models` shows, as plain dicts.

        Args:
            timeout: Seconds to wait. Default: the client's.
        """
        return self._manager.index(timeout)

    def models(self) -> pd.DataFrame:
        """One row for each model version: its name, version, state and, if it is not ready, the reason."""
        import pandas as pd

        return pd.DataFrame(self.index(), columns=["name", "version", "state", "reason"])

    def ready_models(self) -> set[str]:
        """The names of the models that take requests."""
        return self._manager.ready_models()

    @names_misspelt_options
    def statistics(self, name: str = "") -> pd.DataFrame:
        """Counts and mean times since each model version was loaded, from everybody's requests.

        Args:
            name: One model's name. Default: all models.
        """
        import pandas as pd

        self._manager.management.require("statistics", "statistics()")
        rows = []
        for model, version, counts in self._manager.management.statistics(name):
            row: dict[str, object] = {"name": model, "version": version}
            row |= {key: counts[key] for key in _COUNTS}
            row["batch_size"] = counts["inferences"] / (counts["executions"] or math.nan)
            row |= {
                f"{stage}_ms": counts[stage] / 1e6 / (counts["requests"] or math.nan) for stage in (*STAGES, "total")
            }
            rows.append(row)
        return pd.DataFrame(rows)

    @names_misspelt_options
    def model(self, name: str | None = None, version: int | str | None = None, config: Config | None = None) -> Model:
        """One of the server's models. `client[name]` is short for `client.model(name)`.

        Args:
            name: The model's name. Default: the only model of a server that has one.
            version: The version to call: a number or, on other servers than Triton, text such as "v1.2.0". Default:
                the latest at the time of each call.
            config: The model's config, for a server that does not give it. Default: the model's metadata is used.
        """
        if name is None:
            ready = self.ready_models()
            if len(ready) != 1:
                raise InputError(f"name one of the models of {self.url}: {sorted(ready)}.")
            name = ready.pop()
        if not isinstance(name, str) or not name:
            raise InputError(f"a model's name is text, got {name!r}.")
        try:
            model = Model(self._endpoint(name, version, config), self._manager)
        except NotFoundError as error:
            raise (self._manager.why_missing(name, version) or error).about(self.url) from None
        caller = caller_of(model)
        if len(model.inputs) > 1 and not caller.signature.ordered and self._manager.keeps_input_order(name):
            caller.trust_order()
        return model

    def _endpoint(self, name: str, version: int | str | None, config: Config | None) -> Endpoint[Any]:
        text = "" if version is None else str(version)
        management = self._service.management
        if version is not None and not text.isdecimal():
            is_text = isinstance(version, str) and re.fullmatch(r"\w[\w.+-]*", version)
            if not is_text or management is None or management.offers("model_configuration"):
                kinds = "a whole number or, on other servers than Triton, text such as 'v1.2.0'"
                raise InputError(f"model {name!r}: a version is {kinds}, got {version!r}.")
        if config is None:
            return self._service.endpoint(name, text)
        if not isinstance(self._service, Triton):
            raise InputError(f"model {name!r}: config= is for an HTTP or gRPC server that does not give its own.")
        return self._service.endpoint(name, text, given_config(config))

    def __getitem__(self, name: str) -> Model:
        return self.model(name)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.ready_models()))

    def __contains__(self, name: str) -> bool:
        return self.ready(name)

    def _ipython_key_completions_(self) -> list[str]:
        return list(dict.fromkeys(entry["name"] for entry in self._manager.last_index))

    @names_misspelt_options
    def load(self, name: str, config: Config | None = None, timeout: float = LOAD_SECONDS) -> Model:
        """Load or reload a model, and return it. Refused behind a load balancer.

        Args:
            name: A model of the server's repository, or one that this client has uploaded.
            config: It serves in place of the model's own until a plain `load`. Default: the model's own.
            timeout: Seconds that the load may take. Default 600.
        """
        self._manager.management.require("model_repository", "load()")
        self._manager.load(name, config, timeout)
        self._manager.relist()
        return self.model(name)

    @names_misspelt_options
    def unload(self, name: str, timeout: float = UNLOAD_SECONDS) -> None:
        """Unload a model and the ensembles that use it. Refused behind a load balancer.

        An uploaded ensemble takes with it the steps that it brought, unless another ensemble uses them.

        Args:
            name: The model's name.
            timeout: Seconds to wait for the model to finish its requests and go. Default 60.
        """
        self._manager.management.require("model_repository", "unload()")
        self._manager.unload(name, timeout)
        self._manager.relist()

    @names_misspelt_options
    def upload(
        self,
        folder: StrPath,
        name: str | None = None,
        overwrite: bool = False,
        timeout: float = LOAD_SECONDS,
        steps: bool = True,
    ) -> Model:
        """Send a model to the server and load it. It stays until it is unloaded, or the server restarts.

        An ensemble brings along the steps whose folders lie beside its own. If one fails, the others are taken back.

        Args:
            folder: The model's folder, with its `config.pbtxt` and versions, under 2 GiB in all.
            name: Its name on the server. Default: the folder's. Under another, an ensemble's steps are NAME.STEP.
            overwrite: Whether to replace a model that is live on someone else's server, and steps that the server
                has already. Default False.
            timeout: Seconds that each model's load may take. Default 600.
            steps: Whether an ensemble's steps are sent too. With False it uses the server's. Default True.
        """
        self._manager.management.require("model_repository", "upload()")
        path = files.local_path(folder).resolve()
        name = name or path.name
        uploading.upload(self._manager, path, name, overwrite, steps, timeout)
        self._manager.relist()
        return self.model(name)

    @property
    def tritonclient(self) -> Any:
        """A stock `InferenceServerClient` for the same server, with the same certificates and headers."""
        if self._stock is None:
            from ..wire.stock import stock_client

            self._stock = stock_client(self._service.address)
        return self._stock

    def close(self) -> None:
        """Close the connections, and release any shared memory."""
        self._service.close()
        stock = self._stock
        self._stock = None
        if stock is not None:
            stock.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Client], tuple[Manager]]:
        return Client, (self._manager,)

    def _view(self) -> tuple[Part, ...]:
        rows = []
        for entry in self._manager.last_index:
            state = f"{entry['state']} ({entry['reason']})" if entry["reason"] else entry["state"]
            rows.append((entry["name"], entry["version"], state))
        return f"Client of {self.url}", self._manager.about, Table(["model", "version", "state"], rows)
