"""NVIDIA's own client for an address, for whatever the workbench does not wrap."""

from __future__ import annotations

import importlib
from typing import Any

from ..errors import InputError
from .address import Address


def stock_client(address: Address) -> Any:
    if address.scheme == "mindspore":
        raise InputError("tritonclient cannot talk to a MindSpore server.")
    protocol = importlib.import_module(f"tritonclient.{address.scheme.removesuffix('s')}")
    ca, cert, key = (path and str(path) for path in (address.ca_file, address.cert_file, address.key_file))
    options: dict[str, Any]
    if address.scheme.startswith("grpc"):
        options = {"root_certificates": ca, "certificate_chain": cert, "private_key": key or cert}
        if address.channel_options:  # they take the place of tritonclient's own, which lift the limit of 4 MB
            unlimited = {"grpc.max_send_message_length": -1, "grpc.max_receive_message_length": -1}
            options["channel_args"] = list((unlimited | dict(address.channel_options)).items())
    else:
        options = {"connection_timeout": address.timeout, "network_timeout": address.timeout}
        if address.tls:
            from gevent import ssl

            def context(**_: object) -> Any:
                made = ssl.create_default_context(cafile=ca)
                if cert:
                    made.load_cert_chain(cert, key)
                return made

            options["ssl_context_factory"] = context
    client = protocol.InferenceServerClient(address.authority + address.base, ssl=address.tls, **options)
    if address.headers:
        client.register_plugin(
            lambda request: request.headers.update({k.lower(): v for k, v in address.headers.items()})
        )
    return client
