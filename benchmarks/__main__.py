import importlib
import sys

from .common import show

PARTS = ("client", "mapping", "configs", "engines", "commands", "load", "verdicts", "tuning", "soak")

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        show(part, importlib.import_module(f"{__package__}.{part}").rows())
