"""The class names of a served classifier. Triton's config names their file, and no call returns it."""

from __future__ import annotations

from .._helpers import files
from ..errors import WorkbenchError
from ..tensors.signature import Signature
from .management.manager import Manager

_MOST_BYTES = 2**24


def class_names(manager: Manager | None, model: str, signature: Signature) -> list[str]:
    """The labels of `scores`, for a model with a `label` output to check them by, on a server of this process."""
    filename = signature.label_files.get("scores")
    if not filename or "label" not in signature.outputs or manager is None:
        return []
    server = manager.server
    if server is None or model in manager.uploads:
        return []
    try:
        return files.read_text(server.repository / model / filename, _MOST_BYTES).removesuffix("\n").split("\n")
    except WorkbenchError:
        return []
