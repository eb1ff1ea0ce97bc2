"""The token and the CA file that the environment holds, and the servers that may have them."""

from __future__ import annotations

import ipaddress
import os
import sys
from typing import Any

from .._helpers import files
from ..errors import InputError, names_misspelt_options
from ..wire.address import Address


@names_misspelt_options
def credentials(url: str) -> dict[str, Any]:
    """The `token` and `ca_file` options of `wb.connect`, from `WORKBENCH_TOKEN` and `WORKBENCH_CA_FILE`.

    If `WORKBENCH_URL` is set, they are for its host alone. Without TLS, the token goes only to loopback or to that
    very URL, and the CA file is not used. A token that is held back is reported on standard error.

    Args:
        url: The server that is to be called.
    """
    token = os.environ.get("WORKBENCH_TOKEN") or None
    ca_file = os.environ.get("WORKBENCH_CA_FILE") or None
    target = Address.parse(url)
    home = _home(ca_file) if token or ca_file else None
    if home and home.host != target.host:
        if token:
            _report(target, f"it belongs to {home.url}, which WORKBENCH_URL names.")
        return {}
    if "://" not in url and ca_file and home and home.tls and home.port == target.port:
        target = Address.parse(url, ca_file=ca_file)  # with no scheme, a CA file selects TLS
    if target.tls:
        return {"token": token, "ca_file": files.local_path(ca_file) if ca_file else None}
    named = home is not None and home.url == target.url
    if token and not named and not _is_loopback(target.host):
        _report(target, "it would travel unencrypted. Use https:// or grpcs://, or set WORKBENCH_URL to this URL.")
        token = None
    return {"token": token, "ca_file": None}


def _home(ca_file: str | None) -> Address | None:
    url = os.environ.get("WORKBENCH_URL")
    if not url:
        return None
    try:
        return Address.parse(url, ca_file=None if "://" in url else ca_file)
    except InputError as error:
        raise error.about("WORKBENCH_URL") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _report(target: Address, reason: str) -> None:
    print(f"warning: WORKBENCH_TOKEN is not sent to {target.url}: {reason}", file=sys.stderr)
