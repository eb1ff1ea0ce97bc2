"""MindSpore Serving: its record files, and a bridge that answers its clients with any `Model`."""

from ..tensors.inputs.records import read_records, write_records
from .bridge import Bridge, serve

__all__ = ["Bridge", "read_records", "serve", "write_records"]
