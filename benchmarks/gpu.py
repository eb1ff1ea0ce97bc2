"""The local Triton with GPU instances: `python -m benchmarks.gpu [FOLDER]`. It needs a CUDA build of torch.

The TorchScript LeNet and a model of BERT-base's shape with random weights are held to their answers on the CPU,
swept, and tuned. Plots go to FOLDER.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import workbench as wb

from .common import scratch


class Layer(nn.Module):
    """Not TransformerEncoderLayer, whose fused kernel makes the GPU's answers differ from the CPU's by 6e-4."""

    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.MultiheadAttention(768, 12, batch_first=True)
        self.feed = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
        self.first, self.second = nn.LayerNorm(768), nn.LayerNorm(768)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x + self.attend(x, x, x, need_weights=False)[0])
        return self.second(x + self.feed(x))


class BertShaped(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(30522, 768), *(Layer() for _ in range(12)))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.layers(input_ids)[:, 0]


def main(out: Path) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    torch.manual_seed(0)
    data = {"lenet": wb.examples.digits()[0], "bert": np.random.default_rng(0).integers(0, 30522, (64, 128))}
    out.mkdir(exist_ok=True)
    with scratch() as folder:
        torch.jit.script(BertShaped().eval()).save(folder / "bert.pt")
        repo = wb.Repository(folder / "models")
        for name, file in (("lenet", wb.examples.path("lenet.pt")), ("bert", folder / "bert.pt")):
            repo.add(name, file, example=data[name][:1], max_batch_size=8, gpus=True, warmup=True)
        with wb.serve(repo) as server, wb.connect(server.http_url) as client:
            for name, rows in data.items():
                model = client[name]
                with wb.local(repo.path / name, workers=1) as cpu:
                    print(model, check := wb.verify(model, cpu, rows), sep="\n")
                    assert check.ok
                    print(f"On the CPU: {wb.bench(cpu, rows, batch_size=8).throughput:.0f} rows/s", flush=True)
                for kind, found in (
                    ("sweep", wb.sweep(model, rows, concurrency=[1, 4, 16, 64])),
                    ("tune", wb.tune(model, rows, p99_ms=50, instances=(1, 2, 4))),
                ):
                    print(found, found.table.to_string() * (kind == "tune"), sep="\n", flush=True)
                    wb.plot.save(found.plot(), out / f"{name}-{kind}.png", overwrite=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "gpu-plots"))
