"""The local Triton with GPU instances: `python -m benchmarks.gpu [FOLDER]`. Plots go to FOLDER.

It needs a CUDA build of torch, onnxruntime-gpu and the hf extra, and downloads no model. The TorchScript LeNet, and
BERT-base with random weights, imported in FP32 and FP16, are held to their answers on the CPU, swept and tuned.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import workbench as wb

from .common import scratch

FIGURES = ["concurrency", "throughput", "p99_ms", "gpu_percent", "gpu_memory_gb", "gpu_watts", "rows_per_joule"]


def bert_with_texts() -> tuple[Any, list[str]]:
    """A pipeline, and texts of 128 tokens."""
    words = [f"w{number}" for number in range(30_000)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    tokenizer = transformers.BertTokenizer({token: number for number, token in enumerate(tokens)})
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(transformers.BertConfig()).eval()
    texts = [" ".join(row) for row in np.random.default_rng(0).choice(words, (64, 126))]
    return transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu"), texts


def main(out: Path) -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    out.mkdir(exist_ok=True)
    images = wb.examples.digits()[0]
    pipeline, texts = bert_with_texts()
    with scratch() as folder:
        repo = wb.Repository(folder)
        repo.add("lenet", wb.examples.path("lenet.pt"), example=images[:1], max_batch_size=8, gpus=True, warmup=True)
        for precision in ("fp32", "fp16"):
            repo.add(precision, pipeline, precision=precision, max_batch_size=8, gpus=True)
        answers = pipeline(texts)
        cases = {"lenet": (images, wb.local(folder / "lenet")), "fp32": (texts, answers), "fp16": (texts, answers)}
        with wb.serve(repo) as server, wb.connect(server.http_url) as client:
            for name, (rows, on_the_cpu) in cases.items():
                print(wb.verify(client[name], on_the_cpu, rows, atol=2e-3))
                sweep = wb.sweep(client[name], rows, concurrency=[1, 4, 16, 64], duration=3)
                print(
                    sweep,
                    sweep.table.reindex(columns=FIGURES).to_string(),
                    sweep.runs[0].explain(),
                    sep="\n",
                    flush=True,
                )
                wb.plot.save(sweep.plot(), out / f"{name}-sweep.png", overwrite=True)
            for name, (rows, _) in cases.items():
                tuning = wb.tune(client[name], rows, p99_ms=50, instances=(1, 2, 4))
                print(tuning, flush=True)
                wb.plot.save(tuning.plot(), out / f"{name}-tune.png", overwrite=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "gpu-plots"))
