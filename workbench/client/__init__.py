"""Core: `Client`, `Model`, `Result` and `map`."""
