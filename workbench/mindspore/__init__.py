"""MindSpore Serving: its record files, and a bridge that answers its clients with any `Model`."""

from .bridge import Bridge, serve
from .records import read_records, write_records

__all__ = ["Bridge", "read_records", "serve", "write_records"]
