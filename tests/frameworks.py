"""TorchScript and Paddle models for the tests."""

import os
import subprocess
import sys
import warnings

import torch

PADDLE = """
import sys, numpy as np, paddle
from paddle.static import InputSpec

class Net(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = paddle.nn.Linear(4, 3)
    def forward(self, x, k):
        return self.linear(x), k * k, x > 0

class Bare(paddle.nn.Layer):
    def forward(self, x):
        return x * x

class Running(paddle.nn.Layer):
    def forward(self, x):
        return x.cumsum(0)

paddle.seed(0)
net, x, k = Net(), np.random.default_rng(0).normal(size=(24, 4)).astype("f4"), np.arange(48).reshape(24, 2)
paddle.jit.save(net, sys.argv[1] + "/net", [InputSpec([None, 4], "float32", "x"), InputSpec([None, 2], "int64", "k")])
paddle.jit.save(Bare(), sys.argv[1] + "/bare", [InputSpec([None, 4], "float32", "x")])
if sys.argv[1].endswith("json"):  # a graph on which oneDNN fails
    grow = paddle.nn.Sequential(paddle.nn.Conv2D(3, 4, 3, padding=1), paddle.nn.Upsample(scale_factor=2))
    paddle.jit.save(grow, sys.argv[1] + "/grow", [InputSpec([None, 3, 8, 8], "float32", "x")])
    paddle.jit.save(Running(), sys.argv[1] + "/running", [InputSpec([None, 4], "float32", "x")])
    np.save(sys.argv[1] + "/grown.npy", grow(paddle.ones([1, 3, 8, 8])).numpy())
np.savez(sys.argv[1] + "/own.npz", x, k, *(y.numpy() for y in net(paddle.to_tensor(x), paddle.to_tensor(k))))
"""


def paddle_files(folder, new_format):
    """net, bare (no weights), and own.npz with the inputs and Paddle's own answers."""
    flags = {"FLAGS_enable_pir_api": str(int(new_format))}
    folder.mkdir()
    (script := folder / "make.py").write_text(PADDLE)
    subprocess.run([sys.executable, script, folder], env=os.environ | flags, check=True, capture_output=True)
    return folder


class Pair(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor):
        return a - 2 * b, (a > b).sum(1)


class AcrossRows(torch.nn.Module):
    def forward(self, x: torch.Tensor):
        return x.softmax(0)


class Keyed(torch.nn.Module):
    def forward(self, inputs: dict[str, torch.Tensor]):
        return inputs["p"] - inputs["q"]


class Words(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words]


def script(module, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(module).save(path)
    return path
