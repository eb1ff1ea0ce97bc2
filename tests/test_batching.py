"""Batching is on by default only for models whose rows are seen to be independent."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import frameworks
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.engines.frameworks import onnx as onnx_runtime

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "axis0": np.array([0]),
    "axis1": np.array([1]),
    "back": np.array([-1]),
    "start": np.array([-(2**62)]),
    "small": np.float32(1e-9),
    "slight": np.float32(1e-4),
    "large": np.float32(1e4),
    "w": RANDOM.normal(size=(4, 4)).astype("f4"),
    "w16": RANDOM.normal(size=(4, 4)).astype("f2"),
    "w12": RANDOM.normal(size=(12, 4)).astype("f4"),
    "pair": RANDOM.normal(size=(2, 4)).astype("f4"),
    "gates": RANDOM.normal(size=(1, 16, 4)).astype("f4"),
    "kernel": RANDOM.normal(size=(4, 3, 9, 9)).astype("f4"),
}
ROWS = "(float[N,4] x) => (float[N,4] y)"
CENTRED = "m = ReduceMean<axes=[0]>(x) c = Sub(x, m)"

MIXING = {
    "cumsum": (ROWS, "y = CumSum(x, zero)"),
    "cumsum backwards": (ROWS, "y = CumSum<reverse=1>(x, zero)"),
    "mean": (ROWS, f"{CENTRED} y = Identity(c)"),
    "max": (ROWS, "m = ReduceMax<axes=[0]>(x) y = Sub(x, m)"),
    "softmax": (ROWS, "y = Softmax<axis=0>(x)"),
    "reverse": (ROWS, "y = Slice(x, back, start, axis0, back)"),
    "sort": (ROWS, "n = Shape<end=1>(x) y, i = TopK<axis=0>(x, n)"),
    "row count": (ROWS, "n = Shape<end=1>(x) f = Cast<to=1>(n) y = Div(x, f)"),
    "tiny output": (ROWS, f"{CENTRED} y = Mul(c, small)"),
    "slight mixing": (ROWS, f"{CENTRED} s = Mul(m, slight) y = Add(x, s)"),
    "tiny column": ("(float[N,4] x) => (float[N,8] y)", f"{CENTRED} s = Mul(c, small) y = Concat<axis=1>(x, s)"),
    "saturated": (ROWS, "c = CumSum(x, zero) s = Add(c, large) y = Tanh(s)"),
    "not a number": (ROWS, "l = Log(x) m = ReduceMean<axes=[0]>(l) y = Add(x, m)"),
    "quantized": (ROWS, "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"),
    "argmax": ("(float[N,4] x) => (int64[N,1] y)", f"{CENTRED} y = ArgMax<axis=1>(c)"),
    "flag": ("(float[N,4] x) => (bool[N,4] y)", "c = CumSum(x, zero) y = Greater(c, large)"),
    "integers": ("(int32[N] x) => (int32[N] y)", "y = CumSum(x, zero)"),
    "half": ("(float16[N,4] x) => (float16[N,4] y)", "y = Softmax<axis=0>(x)"),
    "texts": ("(string[N] x) => (string[N] y)", "y = Slice(x, back, start, axis0, back)"),
    "lstm": ("(float[T,B,4] x) => (float[T,1,B,4] y)", "y = LSTM<hidden_size=4>(x, gates, gates)"),
    "attention": (ROWS, "t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)"),
    "transposed": ("(float[?,?] x) => (float[?,?] y)", "y = Transpose(x)"),
    "table input": ("(float[?,4] x, float[?,4] t) => (float[?,?] y)", "u = Transpose(t) y = MatMul(x, u)"),
    "hits": ("(float[?] x) => (int64[?,1] y)", "n = NonZero(x) y = Transpose(n)"),
    "unique": ("(float[?,4] x) => (float[?,4] y)", "y = Unique<axis=0, sorted=0>(x)"),
}
UNPROVEN = {
    "random": (ROWS, "r = RandomUniformLike(x) y = Add(x, r)", "run to run"),
    "constant": (ROWS, "y = Sub(x, x)", "the same"),
    "unknown width": ("(float[N,F] x) => (float[N,4] y)", "y = MatMul(x, w12)", "fails on made-up rows"),
    "named axes": ("(float[images,4] x) => (float[boxes,4] y)", "y = Relu(x)", "different names"),
    "one row out": ("(float[N,4] x) => (float[1,4] y)", "y = ReduceMean<axes=[0]>(x)", "open first axis"),
}
SAFE = {
    "dense": (ROWS, "h = MatMul(x, w) y = Softmax(h)"),
    "half": ("(float16[N,4] x) => (float16[N,4] y)", "h = MatMul(x, w16) y = Tanh(h)"),
    "logarithm": (ROWS, "y = Log(x)"),
    "argmax": ("(float[N,4] x) => (int64[N,1] y)", "y = ArgMax<axis=1>(x)"),
    "far threshold": ("(float[N,4] x) => (bool[N,4] y)", "y = Greater(x, large)"),
    "flags": ("(bool[N,4] x) => (bool[N,4] y)", "y = Not(x)"),
    "small table": ("(int64[N,L] x) => (float[N,L,4] y)", "y = Gather(pair, x)"),
    "divisor": ("(int64[N] a, int64[N] b) => (int64[N] y)", "y = Div(a, b)"),
    "masked mean": (
        "(float[N,L] x, int64[N,L] mask) => (float[N,1] y)",
        "f = Cast<to=1>(mask) p = Mul(x, f) s = ReduceSum(p, axis1) n = ReduceSum(f, axis1) y = Div(s, n)",
    ),
    "open image": ("(float[N,C,H,W] x) => (float[N,4,1,1] y)", "c = Conv(x, kernel) y = GlobalAveragePool(c)"),
    "categories": (
        "(string[N] x) => (int64[N] y)",
        'y = ai.onnx.ml.LabelEncoder<keys_strings=["red", "blue"], values_int64s=[1, 2]>(x)',
    ),
    "tree": (
        "(float[N,4] x) => (float[N,1] y)",
        """y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2],
        nodes_featureids=[2, 0, 0], nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[50000.0, 0.0, 0.0],
        nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], target_treeids=[0, 0], target_nodeids=[1, 2],
        target_ids=[0, 0], target_weights=[1.0, 2.0]>(x)""",
    ),
}


def graph(path, signature, body):
    head = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 3]>'
    model = onnx.parser.parse_model(f"{head} g {signature} {{ {body} }}")
    used = {name for node in model.graph.node for name in node.input} & WEIGHTS.keys()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(WEIGHTS[n]), n) for n in sorted(used))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("name", MIXING)
def test_a_model_that_mixes_rows_batches_only_on_request(tmp_path, name):
    file = graph(tmp_path / "m.onnx", *MIXING[name])
    with pytest.warns(wb.WorkbenchWarning, match="batching is off, because"):
        config = wb.Config.from_model(file)
    assert (config.max_batch_size, config.proto.HasField("dynamic_batching")) == (0, False)
    with pytest.warns(wb.WorkbenchWarning, match="depend on one another"):
        assert wb.Config.from_model(file, max_batch_size=8).max_batch_size == 8
    assert wb.Config.from_model(file, max_batch_size=0) == config


@pytest.mark.parametrize("name", UNPROVEN)
def test_without_evidence_batching_is_off(tmp_path, name):
    *model, reason = UNPROVEN[name]
    with pytest.warns(wb.WorkbenchWarning, match=reason):
        assert wb.Config.from_model(graph(tmp_path / "m.onnx", *model)).max_batch_size == 0


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_model_batches(tmp_path, name):
    assert wb.Config.from_model(graph(tmp_path / "m.onnx", *SAFE[name])).max_batch_size == 32


def test_bert_batches_unless_it_is_dynamically_quantized():
    assert wb.Config.from_model(wb.examples.minilm()).max_batch_size == 32
    with pytest.warns(wb.WorkbenchWarning, match="changes with the other rows"):
        assert wb.Config.from_model(wb.examples.minilm("onnx/model_quantized.onnx")).max_batch_size == 0


def test_an_example_serves_as_the_probes_data(tmp_path):
    file = graph(tmp_path / "m.onnx", *UNPROVEN["unknown width"][:2])
    assert wb.Config.from_model(file, example=np.zeros((1, 12))).max_batch_size == 32
    assert wb.Config.from_model(file, max_batch_size=8).max_batch_size == 8
    with pytest.raises(wb.ConfigError, match=r"example= has the shape \[1, 2, 3\]"):
        wb.Config.from_model(file, example=np.zeros((1, 2, 3)))


def test_a_verdict_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    file = graph(tmp_path / "m.onnx", ROWS, "y = CumSum(x, one)")
    wb.Config.from_model(file)
    with monkeypatch.context() as patch:
        patch.delattr(onnx_runtime, "load")
        assert wb.Config.from_model(file).max_batch_size == 32
    with pytest.warns(wb.WorkbenchWarning):
        assert wb.Config.from_model(graph(file, *MIXING["cumsum"])).max_batch_size == 0


def test_new_weights_are_held_to_a_config_that_batches(repo, tmp_path):
    safe, mixing = graph(tmp_path / "a.onnx", *SAFE["dense"]), graph(tmp_path / "b.onnx", *MIXING["mean"])
    repo.add("m", safe)
    with pytest.raises(wb.ConfigError, match="max_batch_size=0"):
        repo.add("m", mixing)
    assert repo.versions("m") == [1]
    for options in ({"config": repo["m"]}, {"max_batch_size": 32}, {}):  # the last finds that it is there already
        with pytest.warns(wb.WorkbenchWarning, match="depend on one another"):
            repo.add("m", mixing, **options)
    repo.add("m", mixing, max_batch_size=0, overwrite=True)
    assert (repo["m"].max_batch_size, repo.versions("m")) == (0, [1, 2])


class Recurrent(torch.nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.gru = torch.nn.GRU(4, 4, batch_first=batch_first)

    def forward(self, x):
        return self.gru(x)[0]


def test_torchscript_goes_through_the_same_probe(tmp_path):
    torch.manual_seed(0)
    x = RANDOM.normal(size=(5, 1, 4)).astype("f4")
    norm = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    for net, example in ((Recurrent(True), x), (norm.eval(), np.zeros((1, 4), "f4"))):
        assert wb.Config.from_model(frameworks.script(net, tmp_path / "m.pt"), example=example).max_batch_size == 32
    with pytest.warns(wb.WorkbenchWarning, match=r"model\.eval\(\)"):
        config = wb.Config.from_model(frameworks.script(norm.train(), tmp_path / "m.pt"), example=x[:, 0])
    assert config.max_batch_size == 0

    file = frameworks.script(net := Recurrent(False), tmp_path / "time.pt")
    with pytest.warns(wb.WorkbenchWarning, match="batching is off"), wb.local(file, example=x[:2]) as model:
        answers = model.map(np.stack([x, -x]))["OUTPUT__0"]
    np.testing.assert_allclose(answers[1], net(torch.from_numpy(-x)).detach(), atol=1e-5)


class Trims(torch.nn.Module):
    def forward(self, x):
        return x[:, : int((x != 0).sum(1).max())].float().mean(1, keepdim=True)


class Fills(torch.nn.Module):
    def forward(self, x):
        return torch.where(x.isnan(), x.nanmean(0, keepdim=True), x)


@pytest.mark.parametrize(
    ("net", "rows"),
    [(Trims(), np.array([[1, 2, 0, 0], [3, 4, 5, 6]])), (Fills(), np.array([[np.nan, 1], [5, 1]], "f4"))],
)
def test_rows_with_padding_or_missing_values_get_their_lone_answers(tmp_path, net, rows):
    file = frameworks.script(net, tmp_path / "m.pt")
    with pytest.warns(wb.WorkbenchWarning, match="batching is off"):
        model = wb.local(file, 1, example=np.ones_like(rows[:1]))
    with model:
        answers = model.map(rows[:, None])["OUTPUT__0"]
    np.testing.assert_array_equal(answers, [net(torch.from_numpy(row[None])) for row in rows])


def test_paddle_is_probed_in_a_child_process(paddles):
    script = (
        "import sys, workbench as wb; print(wb.Config.from_model(sys.argv[1]).max_batch_size, 'paddle' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, paddles["json"] / "running.json"], capture_output=True, text=True
    )
    assert done.stdout.split() == ["0", "False"]
    assert "changes with the other rows" in done.stderr


@pytest.mark.own_triton("NVIDIA's backend completes a config without running the model")
def test_a_bare_model_that_mixes_rows_is_not_batched(tmp_path):
    graph(tmp_path / "bare/1/model.onnx", *MIXING["cumsum"])
    (tmp_path / "bare/config.pbtxt").write_text("instance_group { count: 1 kind: KIND_CPU }")
    with pytest.warns(wb.WorkbenchWarning, match="'bare'.*batching is off"):
        server = wb.serve(tmp_path)
    with server, wb.connect(server.grpc_url) as client:
        assert client["bare"].config.max_batch_size == 0


WITHIN_ROWS = ["Tanh({})", "MatMul({}, w)", "Softmax<axis=1>({})", "CumSum({}, one)", "Neg({})", "Add({}, x)"]
ACROSS_ROWS = [
    "CumSum({}, zero)",
    "CumSum<reverse=1>({}, zero)",
    "Softmax<axis=0>({})",
    "Slice({}, back, start, axis0, back)",
    "MeanVarianceNormalization<axes=[0, 1]>({})",
]


@st.composite
def chains(draw):
    steps = draw(st.lists(st.sampled_from(WITHIN_ROWS), min_size=1, max_size=4))
    mixes = draw(st.booleans())
    if mixes:
        steps.insert(draw(st.integers(0, len(steps))), draw(st.sampled_from(ACROSS_ROWS)))
    names = ["x", *(f"t{index}" for index in range(len(steps) - 1)), "y"]
    return " ".join(f"{names[i + 1]} = {step.format(names[i])}" for i, step in enumerate(steps)), mixes


def test_served_answers_under_load_equal_lone_answers(repo, tmp_path):
    repo.path.mkdir()
    requests = [RANDOM.normal(size=(1 + index % 3, 4)).astype("f4") for index in range(64)]
    seen = []

    @settings(max_examples=8)
    @given(chains())
    def holds(chain):
        body, mixes = chain
        name = f"m{len(seen)}"
        seen.append(mixes)
        file = graph(tmp_path / f"{name}.onnx", ROWS, body)
        with warnings.catch_warnings(action="ignore", category=wb.WorkbenchWarning):
            repo.add(name, file, instances=1)
        assert repo[name].proto.HasField("dynamic_batching") is not mixes
        model, alone = client.load(name), onnxruntime.InferenceSession(file)
        for x, result in zip(requests, pool.map(model.infer, requests), strict=True):
            np.testing.assert_allclose(result["y"], alone.run(None, {"x": x})[0], rtol=1e-4, atol=1e-4)

    with (
        wb.serve(repo, arguments=zoo.FAST) as server,
        wb.connect(server.grpc_url) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        holds()
    assert set(seen) == {True, False}
