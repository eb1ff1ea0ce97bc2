"""A pytest plugin for testing a model repository on the local Triton.

In `conftest.py`, write `pytest_plugins = ["workbench.testing"]`.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest

from .client.client import Client
from .client.connecting import connect
from .server.process import serve


@pytest.fixture(scope="session")
def triton_repository(pytestconfig: pytest.Config) -> Path:
    """The repository to serve: `models` in pytest's root folder. Define a fixture of this name to change it."""
    return pytestconfig.rootpath / "models"


@pytest.fixture(scope="session")
def triton(triton_repository: Path) -> Iterator[Client]:
    """A client of one local Triton on that repository, for the whole test run."""
    with serve(triton_repository) as server, connect(server.http_url) as client:
        yield client
