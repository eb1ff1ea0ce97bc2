"""The version of the workbench."""

VERSION = "0.1.0"
