"""The note that each imported version keeps of where it came from, by which a second `add` knows it."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from ..._helpers import files
from ..._helpers.version import VERSION
from ...config import serving
from ...errors import WorkbenchError
from ..adding import read_config

FILE = "source.json"


@dataclass
class Record:
    source: str  # an hf:// name, or the kind of thing that was given
    digest: str  # its commit, or a digest of its files or of its code and weights
    precision: str
    workbench: str = VERSION

    def __bytes__(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()

    def write(self, folder: Path) -> Path:
        (folder / FILE).write_bytes(bytes(self))
        return folder / FILE

    def answers_in(self, model: Path) -> Path | None:
        """The folder of a model's answering version, if that was imported from this source."""
        with contextlib.suppress(WorkbenchError):
            for version in serving.served_versions(read_config(model).proto, model)[-1:]:
                if files.holds(model / str(version) / FILE, bytes(self)):
                    return model / str(version)
        return None
