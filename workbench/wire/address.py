"""A server's address, and the credentials that go with it."""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from .._helpers.files import StrPath, local_path
from ..errors import InputError, nearest, positive

PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 443, "mindspore": 5500}


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    base: str = ""
    timeout: float = 60
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_file: StrPath | None = None
    cert_file: StrPath | None = None
    key_file: StrPath | None = None
    compression: str | None = None
    channel_options: Sequence[tuple[str, Any]] = ()

    def __post_init__(self) -> None:
        positive(timeout=self.timeout or 0)  # every call has a deadline
        if self.compression not in (None, "gzip", "deflate"):
            raise InputError(f'compression is "gzip", "deflate" or None, got {self.compression!r}.')
        if (self.ca_file or self.cert_file or self.key_file) and not self.tls:
            raise InputError(f"certificates were given, but {self.url} is not TLS. Use https:// or grpcs://.")
        if self.base and not self.scheme.startswith("http"):
            raise InputError(f"{self.scheme}:// takes no path, got {self.base!r}. Base paths are for HTTP.")
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w.-]+", str(name), re.ASCII):
                raise InputError("a header's name is made of ASCII letters, digits and hyphens.")
            if not (isinstance(value, str) and re.fullmatch(r"[ -~]*", value)):
                raise InputError(f"the value of the header {name!r} must be one line of ASCII text.")

    @classmethod
    def parse(
        cls, url: str, headers: Mapping[str, str] | None = None, token: str | None = None, **options: Any
    ) -> Address:
        """Without a scheme, port 8001 means gRPC and any other HTTP."""
        bare = "://" not in url
        try:
            parts = urlsplit(f"//{url.strip()}" if bare else url.strip())
            scheme = parts.scheme or ("grpc" if parts.port == 8001 else "http")
            port = parts.port or (8000 if bare else PORTS.get(scheme, 0))
            if not parts.hostname or parts.query or parts.fragment:
                raise ValueError
            host = parts.hostname.encode("idna").decode()
        except ValueError:  # the URL is not repeated: it may hold a password
            raise InputError(
                "the URL must look like http://host:8000/base or grpc://host:8001, with no query."
            ) from None
        if scheme not in PORTS:
            raise InputError(f"unknown scheme {scheme!r}. {nearest(scheme, PORTS)}")
        if bare and (options.get("ca_file") or options.get("cert_file")):
            scheme += "s"
        for name in ("ca_file", "cert_file", "key_file"):
            if options.get(name):
                options[name] = local_path(options[name]).absolute()
        headers = dict(headers or {})
        if token:
            headers["Authorization"] = f"Bearer {token.strip()}"
        elif parts.username:
            pair = unquote(f"{parts.username}:{parts.password or ''}")
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        return cls(scheme, host, port, quote(parts.path.rstrip("/"), safe="/%:@"), headers=headers, **options)

    @property
    def tls(self) -> bool:
        return self.scheme in ("https", "grpcs")

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}{self.base}"

    def redact(self, text: str) -> str:
        """Text from the server without the credentials that it may echo."""
        for value in self.headers.values():
            secret = value.rpartition(" ")[2]
            text = text.replace(secret, "***") if len(secret) >= 6 else text
        return text
