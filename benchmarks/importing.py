"""An imported sentiment model, beside the transformers pipeline that it came from."""

import functools
import time

import transformers

import workbench as wb

from .common import Rows, duration, interleaved, scratch
from .mapping import mixed_texts

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def rows() -> Rows:
    pipeline = transformers.pipeline("text-classification", NAME)
    with scratch() as folder:
        repo = wb.Repository(folder)
        for name, precision in [("fp32", "fp32"), ("int8", "int8"), ("fp32", "fp32")]:
            measure = "`add` of the same again" if name in repo else f"`add` of DistilBERT as {name}, once downloaded"
            started = time.perf_counter()
            repo.add(name, f"hf://{NAME}", precision=precision)
            yield measure, duration(time.perf_counter() - started)

        with wb.serve(repo) as server:
            for protocol, count in [("http", 320), ("grpc", 320), ("grpc", 16)]:
                texts = mixed_texts(count)
                by_length = sorted(texts, key=lambda text: len(pipeline.tokenizer(text)["input_ids"]))
                with wb.connect(getattr(server, f"{protocol}_url")) as client:
                    fp32, int8, theirs = interleaved(
                        functools.partial(client["fp32"].map, texts),
                        functools.partial(client["int8"].map, texts),
                        functools.partial(pipeline, by_length, batch_size=32),
                        rounds=3,
                    )
                measure = f"`map`, {count} texts of mixed length, {protocol}"
                targets = ("1.8", "1.5") if count == 320 else ("", "")
                yield measure, duration(fp32), f"pipeline {duration(theirs)}", f"{theirs / fp32:.2f}", targets[0]
                yield "The same in INT8", duration(int8), f"FP32 {duration(fp32)}", f"{fp32 / int8:.2f}", targets[1]

            with wb.connect(server.http_url) as client:
                calls = [functools.partial(call, texts[0]) for call in (client["fp32"].infer, pipeline)]
                ours, theirs = interleaved(*calls)
            yield "`infer`, one text, http", duration(ours), f"pipeline {duration(theirs)}", f"{theirs / ours:.2f}"
