"""`connect`: from a URL to a `Client`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from .._helpers import addons
from .._helpers.files import StrPath, local_path
from ..errors import InputError, WorkbenchError, WrongProtocol, names_misspelt_options
from ..wire.address import Address
from ..wire.seam import Service
from ..wire.triton import Triton
from .client import Client, given_config
from .management.manager import Manager

if TYPE_CHECKING:
    from ..config.model_config import Config
    from ..config.repository import Repository


class MindSporeAddon(Protocol):
    def service(self, address: Address, config: dict[str, Any] | None) -> Service: ...


class InProcessAddon(Protocol):
    def connect(self, root: Path, timeout: float) -> Client: ...


@names_misspelt_options
def connect(
    url: str | Repository,
    *,
    timeout: float = 60,
    headers: Mapping[str, str] | None = None,
    token: str | None = None,
    ca_file: StrPath | None = None,
    cert_file: StrPath | None = None,
    key_file: StrPath | None = None,
    compression: str | None = None,
    shared_memory: bool = False,
    channel_options: Mapping[str, object] | Sequence[tuple[str, object]] = (),
    config: Config | None = None,
) -> Client:
    """Make a client of a server. It does not fail if the server is down: `client.live()` says so.

    Args:
        url: `http(s)://host:port/base`, `grpc(s)://host:port`, `mindspore://host:port`, or `host:port` for whichever
            of HTTP and gRPC that port speaks. With a `Repository` there is no server: its models run in this process.
        timeout: Each call's deadline in seconds. Default 60.
        headers: Headers for every request. Default: none.
        token: A bearer token. Default: none.
        ca_file: A PEM file of the certificates to trust. Default: the system's.
        cert_file: A PEM file with this client's certificate. Default: none.
        key_file: A PEM file with that certificate's key. Default: it is in `cert_file`.
        compression: "gzip" or "deflate". Default: none.
        shared_memory: Whether tensors go through memory, to a server on this machine. Default False.
        channel_options: gRPC's options for message sizes, keep-alive and name overrides. Any others go only to
            `client.tritonclient`. Default: none.
        config: A model's config, which names and checks its tensors where the server does not give it. It is for the
            model of its name, and for any that states no inputs. Default: none.
    """
    if isinstance(url, os.PathLike):
        if any((headers, token, ca_file, cert_file, key_file, compression, shared_memory, channel_options, config)):
            raise InputError("a repository runs in this process, so the only option that applies is timeout=.")
        in_process: InProcessAddon = addons.load("inprocess.client")
        return in_process.connect(local_path(url), timeout)
    url = getattr(url, "http_url", url)
    if not isinstance(url, str):
        raise InputError(f"expected a URL such as http://localhost:8000 or a Repository, got {type(url).__name__}.")
    if channel_options:
        from ..wire.channel import check_channel_options

        check_channel_options(channel_options)

    def attempt(url: str) -> tuple[Client, WorkbenchError | None]:
        address = Address.parse(
            url,
            headers,
            token,
            timeout=timeout,
            ca_file=ca_file,
            cert_file=cert_file,
            key_file=key_file,
            compression=compression,
            channel_options=list(dict(channel_options).items()),
        )
        manager = Manager(_service(address, config, shared_memory))
        return Client(manager), manager.look()

    client, failure = attempt(url)
    if isinstance(failure, WrongProtocol) and "://" not in url:  # the port's number was only a guess
        client.close()
        other_scheme = "http" if client.url.startswith("grpc") else "grpc"
        client, _ = attempt(f"{other_scheme}://{url.strip()}")
    return client


def _service(address: Address, config: Config | None, shared_memory: bool) -> Service:
    if address.scheme == "mindspore":
        if shared_memory:
            raise InputError("shared_memory=True needs a Triton server.")
        mindspore: MindSporeAddon = addons.load("mindspore.endpoint")
        return mindspore.service(address, config.to_dict() if config else None)
    return Triton(address, shared_memory, None if config is None else given_config(config))
