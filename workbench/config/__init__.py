"""Core: `Config`, its generators, and `Repository`."""
