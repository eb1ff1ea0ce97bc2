"""Core: the seam, and HTTP and gRPC behind it. Read `seam.py` first."""
