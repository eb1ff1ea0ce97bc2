"""How the core reaches an add-on: by name, and only when a user's call needs it.

Each caller states what it needs as a protocol. `workbench/__init__.py` has mypy hold the add-on to that.
"""

from __future__ import annotations

import importlib
from typing import Any


def load(module: str) -> Any:
    return importlib.import_module(f"workbench.{module}")
