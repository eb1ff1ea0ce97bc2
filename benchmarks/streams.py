"""The first reply and the gaps between replies, against the model's own clock."""

import json
import time
from pathlib import Path

import numpy as np

import workbench as wb
from workbench._helpers.display import number

from .common import Rows, add_python, scratch

# One thread serves all streams, as an engine that batches them does, and notes when it sends each reply.
WRITER = """
import heapq, itertools, json, queue, random, threading, time
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.log = json.loads(args["model_config"])["parameters"]["log"]["string_value"]
        self.arrived = queue.SimpleQueue()
        self.thread = threading.Thread(target=self.serve)
        self.thread.start()

    def execute(self, requests):
        for request in requests:
            first, gap, count = request.inputs()[0].as_numpy().tolist()
            self.arrived.put((request.get_response_sender(), first, gap, count, [time.perf_counter()]))

    def serve(self):
        due, order, ended = [], itertools.count(), []
        while True:
            try:
                stream = self.arrived.get(timeout=max(due[0][0] - time.perf_counter(), 0) if due else None)
                if stream is None:
                    return
                heapq.heappush(due, (stream[4][0] + stream[1] * random.uniform(0.8, 1.2), next(order), stream))
                continue
            except queue.Empty:
                stream = heapq.heappop(due)[2]
            sender, _, gap, count, times = stream
            times.append(time.perf_counter())
            last = len(times) > count
            flags = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0
            sender.send(pb.InferenceResponse([pb.Tensor("y", np.zeros(3, np.float32))]), flags)
            if last:
                ended.append(times)
            else:
                heapq.heappush(due, (times[-1] + gap * random.uniform(0.8, 1.2), next(order), stream))
            if not due:
                with open(self.log, "a") as log:
                    log.writelines(json.dumps(times) + "\\n" for times in ended)
                ended.clear()
            del sender, stream

    def finalize(self):
        self.arrived.put(None)
        self.thread.join()
"""
# For each number of streams: seconds to the first reply, seconds between replies, and replies in a stream.
PACES = {1: (0.05, 0.01, 20), 32: (0.2, 0.04, 20), 256: (1.0, 0.2, 10)}
SECONDS = 7


def rows() -> Rows:
    with scratch() as folder:
        log = folder / "sent.jsonl"
        add_python(folder, "writer", WRITER, [3], max_batch_size=0, decoupled=True, parameters={"log": str(log)})
        with wb.serve(folder / "models") as server:
            for protocol, url in (("gRPC", server.grpc_url), ("HTTP", server.http_url)):
                with wb.connect(url) as client:
                    for streams in PACES:
                        yield from _agreement(protocol, client["writer"], streams, log)


def _agreement(protocol: str, model: wb.Model, streams: int, log: Path) -> Rows:
    log.write_text("")
    run = wb.bench(model, [PACES[streams]], concurrency=streams, duration=SECONDS, warmup=0, progress=False)
    time.sleep(0.2)  # for the model to write its times
    sent = 1e3 * np.array([json.loads(line) for line in log.read_text().splitlines()])
    if run.errors or len(sent) != len(run):
        raise RuntimeError(f"the model finished {len(sent)} of {len(run)} streams. {run.explain()}")
    at_once = max(np.count_nonzero((sent[:, 1] <= moment) & (moment <= sent[:, -1])) for moment in sent[:, 1])
    yield f"{protocol}, {streams} in flight: most streams replying at once", str(at_once)
    own = {"first_reply": sent[:, 1] - sent[:, 0], "between_replies": np.diff(sent[:, 1:])}
    for name, samples in own.items():
        for percent in (50, 99):
            ours, theirs = run.value(f"{name}_p{percent}"), float(np.percentile(samples, percent))
            yield (
                f"{protocol}, {streams} in flight: {name}_p{percent}",
                f"{number(ours)} ms",
                f"the model's clock {number(theirs)} ms",
                f"{ours / theirs:.3f}",
                "within 5% or 1 ms",
            )
