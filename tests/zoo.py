"""Small models for the tests, and helpers to make more."""

import textwrap

import numpy as np
import onnx
from onnx import TensorProto, helper

import workbench as wb
from workbench.tensors import DTYPES

FAST = ["--disable-auto-complete-config"]  # saves each Python model a second process at start-up


def onnx_file(path, nodes, inputs, outputs, weights=(), **save):
    """`inputs` and `outputs` are {name: (element type, shape)}; `nodes` are (op, inputs, outputs[, attributes])."""
    graph = helper.make_graph(
        [helper.make_node(*node[:3], **dict(*node[3:])) for node in nodes],
        "test",
        *([helper.make_tensor_value_info(name, *spec) for name, spec in side.items()] for side in (inputs, outputs)),
        [onnx.numpy_helper.from_array(array, name) for name, array in dict(weights).items()],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path, **save)
    return path


def adder(path, amount=1.0, shape=("n", 4)):
    """y = x + amount."""
    spec = (TensorProto.FLOAT, shape)
    return onnx_file(path, [("Add", ["x", "k"], ["y"])], {"x": spec}, {"y": spec}, {"k": np.array(amount, "f4")})


def add_python(repo, name, source, inputs, outputs, **options):
    """A Python model. A source that defines `infer` alone gets the kit around it."""
    source = "import os, time\nimport numpy as np\nimport triton_kit as kit\n" + textwrap.dedent(source)
    file = repo.path.parent / f"{name}.py"
    file.write_text(source if "TritonPythonModel" in source else f"{source}\nTritonPythonModel = kit.model(infer)\n")
    options.setdefault("max_batch_size", 32)  # spares the batching probe its process
    return repo.add(name, file, inputs=inputs, outputs=outputs, **options)


X, Y = {"x": ("FP32", [4])}, {"y": ("FP32", [4])}

DOUBLE = """
    def infer(x):
        if (x == 13).any():
            raise kit.InvalidArgument("13 is unlucky")
        return x * 2
"""
SLEEP = """
    def infer(seconds):
        time.sleep(float(seconds.max()))
        return seconds
"""
ECHO = """
    import triton_python_backend_utils as pb
    class TritonPythonModel:
        def execute(self, requests):
            def echo(t):  # BF16 has no numpy form
                name = t.name().lower()
                return pb.Tensor.from_dlpack(name, t.to_dlpack()) if name == "bf16" else pb.Tensor(name, t.as_numpy())
            return [pb.InferenceResponse([echo(t) for t in request.inputs()]) for request in requests]
"""
LIAR = """
    import triton_python_backend_utils as pb
    class TritonPythonModel:
        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            if x.flat[0] == 5:
                os._exit(1)
            name, y = [("y", x), ("y", x[:, :3].copy()), ("y", x.astype("f8")), ("z", x), ("y", x[:1])][int(x.flat[0])]
            return [pb.InferenceResponse([pb.Tensor(name, y)])]
"""
COUNT = """
    def infer(n):
        for value in range(abs(n.item())):
            time.sleep(0.005)
            yield np.array([value])
        if n < 0:
            raise ValueError("counted backwards")
"""
TOTAL = """
    class TritonPythonModel(kit.Model):
        totals = {}
        def handle(self, request):
            key = request["ID"].uint64()
            before = 0 if request["START"].array().item() else self.totals[key]
            self.totals[key] = before + request["x"].array("INT32")
            return self.totals[key]
"""
ABOUT = """
    import json
    class TritonPythonModel(kit.Model):
        def handle(self, request):
            x = request["x"]
            return json.dumps([request.id, request.parameters, x.name, x.datatype, x.shape, x.byte_size])
"""
SECONDS = {"seconds": ("FP32", [1])}, {"slept": ("FP32", [1])}


def build(folder):
    repo = wb.Repository(folder / "models")
    add_python(repo, "double", DOUBLE, X, Y, max_batch_size=8, labels=["a", "b", "c", "d"])
    every = {name: (name, [-1], {"optional": True}) for name in DTYPES}
    add_python(repo, "echo", ECHO, every, {name.lower(): (name, [-1]) for name in DTYPES}, max_batch_size=0)
    add_python(repo, "shout", "def infer(text): return text + '!'", {"text": (str, [1])}, {"loud": (str, [1])})
    tokens = {"ids": ("INT32", [-1]), "mask": ("INT32", [-1])}
    outputs = {"same": ("INT32", [-1]), "total": ("INT32", [1]), "rows": ("INT32", [1])}
    source = "def infer(ids, mask): return ids, (ids * mask).sum(1), np.full(len(ids), len(ids))"
    add_python(repo, "tokens", source, tokens, outputs, max_batch_size=8)
    add_python(repo, "sleep", SLEEP, *SECONDS, max_batch_size=4, dynamic_batching=False)
    add_python(repo, "liar", LIAR, X, Y, max_batch_size=8, dynamic_batching=False)
    add_python(repo, "count", COUNT, {"n": ("INT32", [1])}, {"i": ("INT32", [1])}, max_batch_size=0, decoupled=True)
    controls = [
        {"name": "START", "control": [{"kind": "CONTROL_SEQUENCE_START", "int32_false_true": [0, 1]}]},
        {"name": "ID", "control": [{"kind": "CONTROL_SEQUENCE_CORRID", "data_type": "TYPE_UINT64"}]},
    ]
    batching = {"control_input": controls, "max_sequence_idle_microseconds": 60_000_000}
    one = ("INT32", [1])
    add_python(repo, "total", TOTAL, {"x": one}, {"sum": one}, max_batch_size=2, sequence_batching=batching)
    queue = {"priority_levels": 2, "default_priority_level": 2}
    add_python(repo, "about", ABOUT, X, {"json": (str, [1])}, dynamic_batching=queue)
    for amount in (1, 2):
        repo.add("add", adder(folder / "add.onnx", amount), instances=1)

    source = "def infer(x): return x.min(1), x.sum(1), x.max(1)"
    add_python(repo, "figures", source, {"x": ("FP32", [3])}, dict.fromkeys(["lo", "total", "hi"], ("FP32", [1])))
    repo.add("extremes", config=wb.Config.ensemble("extremes", [repo["figures"]], outputs=["total", "hi", "lo"]))
    repo.add("chain", config=wb.Config.ensemble("chain", [repo["add"], repo["double"]], wires={"double.x": "y"}))
    return repo
