"""Models that Triton cannot run as they are: from Hugging Face or PyTorch, or in another precision.

Each is exported to ONNX, held to its original, and then stored as any other model is.
"""
