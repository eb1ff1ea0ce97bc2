"""A real Triton on this machine: its runtime, its process and its backends."""
