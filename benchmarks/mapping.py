"""Whole data sets through the examples, beside tritony and ONNX Runtime in this process."""

import functools
import time
from typing import Any

import numpy as np
import onnxruntime

import workbench as wb

from . import peers
from .common import Row, Rows, duration, interleaved


def mixed_texts(count: int) -> list[str]:
    """Mostly one or two sentences, and now and then a paragraph."""
    random, sentences = np.random.default_rng(1), wb.examples.sentences()[0]
    return [" ".join(random.choice(sentences, min(size, 10))) for size in random.geometric(0.45, count)]


def padded(tokens: dict[str, list[list[int]]], rows: Any) -> dict[str, np.ndarray]:
    width = max(len(tokens["input_ids"][row]) for row in rows)
    return {
        name: np.array([column[row] + [0] * (width - len(column[row])) for row in rows])
        for name, column in tokens.items()
    }


def three_ways(measure: str, calls: list[Any], targets: tuple[str, str], rounds: int) -> list[Row]:
    ours, *others = interleaved(*calls, rounds=rounds)
    pairs = zip(("tritony", "in process"), others, targets, strict=True)
    return [
        (measure, duration(ours), f"{peer} {duration(other)}", f"{other / ours:.2f}", target)
        for peer, other, target in pairs
    ]


def rows() -> Rows:
    wb.examples.repository()
    started = time.perf_counter()
    wb.examples.connect().close()
    yield (
        "`wb.examples.connect()`, with everything cached",
        duration(time.perf_counter() - started),
        "",
        "",
        "under 8 s",
    )
    tokens = wb.examples.tokenize(texts := mixed_texts(1000))
    order = np.argsort([len(row) for row in tokens["input_ids"]])
    bert, lenet = (
        onnxruntime.InferenceSession(file) for file in (wb.examples.minilm(), wb.examples.path("lenet.onnx"))
    )

    def bert_here() -> list[Any]:
        return [bert.run(None, padded(tokens, order[at : at + 32])) for at in range(0, len(order), 32)]

    def lenet_here(images: np.ndarray) -> list[Any]:
        return [lenet.run(None, {"image": images[at : at + 256]}) for at in range(0, len(images), 256)]

    with wb.examples.connect("grpc") as client:  # tritony's default protocol, and the one that it does fully
        peer = functools.partial(peers.tritony().InferenceClient.create_with, url=client.url.partition("://")[2])
    for protocol in ("http", "grpc"):
        with wb.examples.connect(protocol) as client:
            calls = [
                functools.partial(client["bert"].map, tokens, pad=0),
                functools.partial(peer("bert"), padded(tokens, range(1000))),
                bert_here,
            ]
            yield from three_ways(f"`map`, BERT, 1,000 rows of mixed length, {protocol}", calls, ("3", "0.91"), 3)
            for count in (300, 10_000, 100_000):
                images = np.resize(wb.examples.digits()[0], (count, 1, 28, 28))
                calls = [functools.partial(call, images) for call in (client["lenet"].map, peer("lenet"), lenet_here)]
                targets = ("1", "0.67") if count == 10_000 else ("", "")
                yield from three_ways(
                    f"`map`, LeNet, {count:,} images, {protocol}", calls, targets, 3 if count > 10_000 else 9
                )
            (seconds,) = interleaved(functools.partial(client["embed"].map, texts), rounds=1)
            yield f"`map`, the same 1,000 rows as text through `embed`, {protocol}", duration(seconds)
