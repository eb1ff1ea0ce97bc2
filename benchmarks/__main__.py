import compileall
import importlib
import sys
from pathlib import Path

import workbench

from .common import show

PARTS = (
    "client",
    "mapping",
    "json_routes",
    "importing",
    "configs",
    "engines",
    "relay",
    "commands",
    "load",
    "streams",
    "verdicts",
    "capacity",
    "tails",
    "tuning",
    "analyzer",
    "recording",
    "soak",
)

if __name__ == "__main__":
    compileall.compile_dir(Path(workbench.__file__).parent, quiet=1)  # as pip has done for the peers
    for part in sys.argv[1:] or PARTS:
        show(part, importlib.import_module(f"{__package__}.{part}").rows())
