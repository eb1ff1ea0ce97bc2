"""Add-on: running ONNX, TorchScript, Paddle and Python models on this machine."""
