"""Add-on: the local Triton."""
