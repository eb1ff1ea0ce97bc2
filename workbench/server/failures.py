"""Why a model did not load, read from Triton's log."""

from __future__ import annotations

import re

_START_OF_ENTRY = re.compile(r"^(?=[IWE]\d{4} |\[libprotobuf )", re.MULTILINE)
_FRAME_OF_OURS = re.compile(r"\n  (<frozen|\S*/workbench/).*")
# What the stub puts around a worker's error: the name of the exception that carries it, and a list with no frames left.
_RELAYED = re.compile(r"\bRelayedError: |\n+At:$(?!\n  )", re.MULTILINE)


def cause(log: str, name: str) -> str:
    text = _last_error(log, name).replace("\\n", "\n").replace('\\"', '"')
    # At start-up, one entry lists every model that failed.
    own_part = rf"load failed for model '{re.escape(name)}': (.*?)(;\nload failed for|;?\s*\Z)"
    found = re.search(own_part, text, re.DOTALL)
    if found:
        text = re.sub(r"version (\d+) is at UNAVAILABLE state: (Internal: )?", r"version \1: ", found[1])
    text = _FRAME_OF_OURS.sub("", text)
    return _RELAYED.sub("", text).strip() or "the log gives no cause."


def _last_error(log: str, name: str) -> str:
    """The last error that names the model, or else the last of all."""
    entries = [entry for entry in _START_OF_ENTRY.split(log) if entry.startswith(("E", "[libprotobuf E"))]
    errors = [entry.partition("] ")[2].strip().strip('"') for entry in entries]
    if not errors:
        return ""
    own = [error for error in errors if re.search(rf"['/ ]{re.escape(name)}['/ :]", error)] or errors
    # Of a config that does not parse, protobuf gives the line in an entry of its own.
    parsing = [error for error in errors if "Error parsing text-format" in error]
    if parsing and "text proto" in own[-1]:
        return f"{parsing[-1]} {own[-1]}"
    return own[-1]
