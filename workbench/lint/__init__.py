"""Add-on: the rules that find what Triton would refuse, with no server."""
