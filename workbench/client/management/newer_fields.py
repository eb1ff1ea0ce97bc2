"""Noticing that a server's config has settings which the installed tritonclient cannot hold."""

from __future__ import annotations

from typing import Any

from google.protobuf import json_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from ...errors import ConfigError
from ...tensors.description import Description

_UNSET: tuple[object, ...] = (0, "0", "", [], {})  # 64-bit numbers may come as text


def _without_unset(value: object) -> Any:
    """Triton's JSON lists every field that it knows, set or not."""
    if isinstance(value, dict):
        return {key: _without_unset(item) for key, item in value.items() if item not in _UNSET}
    if isinstance(value, list):
        return [_without_unset(item) for item in value]
    return value


def refuse_newer_fields(live: Description) -> None:
    """Refuse a live model if a `Config` made from it would lack some of its settings."""
    newer = live.newer_fields
    detail = ""
    try:
        json_format.ParseDict(_without_unset(live.config), ModelConfig())
    except json_format.ParseError as error:
        newer = True
        detail = f" ({str(error).splitlines()[0].strip().rstrip('.')})"
    if newer:
        raise ConfigError(
            f"its live config has a setting that the installed tritonclient does not know{detail}, "
            "and a config made here would drop it. Run: pip install --upgrade tritonclient"
        )
