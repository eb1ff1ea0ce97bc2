"""The local backends give what NVIDIA's give, and refuse what those refuse or what they themselves lack."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import frameworks
import numpy as np
import pytest
import torch
import zoo
from conftest import INSTALLED
from test_batching import graph
from torch import Tensor

import workbench as wb

X = np.ones((2, 4), "f4")


class Masked(torch.nn.Module):
    def forward(self, x, mask: Tensor | None = None):
        return x


class Heated(torch.nn.Module):
    def forward(self, x, t: float = 1.0):
        return x / t


class Listed(torch.nn.Module):
    def forward(self, x: list[Tensor]):
        return x[0]


class Levels(torch.nn.Module):
    def forward(self, x):
        return [x, x]


class Parts(NamedTuple):
    first: Tensor
    rest: dict[str, Tensor]


class Named(torch.nn.Module):
    def forward(self, x):
        return Parts(x, {"a": x})


class Maybe(torch.nn.Module):
    def forward(self, x):
        return x, None


class Total(torch.nn.Module):
    def forward(self, x):
        return x.sum() * 2


class Corner(torch.nn.Module):
    def forward(self, x):
        return x[0, 0]


class Defaulted(torch.nn.Module):
    def forward(self, x, y: Tensor = torch.ones(1)):  # noqa: B008
        return x + y


def torch_folder(folder, net):
    file = frameworks.script(net, folder / "1/model.pt")
    tensors = {"inputs": {"x": ("FP32", [2, 4])}, "outputs": {"OUTPUT__0": ("FP32", [2, 4])}}
    config = wb.Config.from_specs(backend="pytorch", max_batch_size=0, **tensors)
    config.write(folder)
    return file, config


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (Masked, r"takes mask as Optional\[Tensor\].*wrapper"),
        (Heated, "takes t as float"),
        (Listed, r"takes x as List\[Tensor\]"),
        (Defaulted, "with a default or not"),
        (Levels, r"returns a List\[Tensor\].*flat tuple"),
        (Named, r"returns a Dict\[str, Tensor\]"),
        (Maybe, "returns a None"),
        (Total, r"0-d tensor.*reshape\(1\)"),
    ],
)
def test_torchscript_that_nvidias_backend_refuses(repo, tmp_path, net, message):
    file, config = torch_folder(tmp_path / "m", net())
    for attempt in (
        lambda: wb.Config.from_model(file, example=X),
        lambda: repo.add("m", file, config=config),
        lambda: wb.local(tmp_path / "m", 1),
    ):
        with pytest.raises(wb.ConfigError, match=message):
            attempt()
    assert len(wb.lint(tmp_path / "m").errors) == 1


def test_a_scalar_that_only_a_run_shows(tmp_path):
    file, config = torch_folder(tmp_path / "m", Corner())
    with wb.local(tmp_path / "m", 1) as model:
        for attempt in (
            lambda: wb.Config.from_model(file, example=X),
            lambda: wb.Repository(tmp_path / "models").add("m", file, config=config),
            lambda: model.infer(X),
        ):
            with pytest.raises(wb.ConfigError, match="0-d tensor"):
                attempt()


def test_a_module_saved_in_training_mode_is_named(tmp_path):
    net = torch.nn.Sequential(torch.nn.BatchNorm1d(4))
    torch_folder(tmp_path / "m", net)
    assert ["model.eval()" in finding.message for finding in wb.lint(tmp_path / "m")].count(True) == 1
    with pytest.warns(wb.WorkbenchWarning, match="training mode"), wb.local(tmp_path / "m", 1) as model:
        np.testing.assert_allclose(model.infer(X)["OUTPUT__0"], net(torch.from_numpy(X)).detach(), atol=1e-4)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("limits")
    with wb.serve(root, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        yield root, client


ONNX = 'backend: "onnxruntime" instance_group { count: 1 kind: KIND_CPU } '
LACKING = {
    "ragged": (
        "(float[L] x, float[N] ends) => (float[N,1] y)",
        "y = Unsqueeze(ends, axis1)",
        """max_batch_size: 8 input { name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
        output { name: "y" data_type: TYPE_FP32 dims: [1] }
        batch_input { kind: BATCH_ELEMENT_COUNT target_name: "ends" data_type: TYPE_FP32 source_input: "x" }""",
    ),
    "batch_output": (
        "(float[N,L] x) => (float[?] y)",
        "y = Reshape(x, back)",
        """max_batch_size: 8 input { name: "x" data_type: TYPE_FP32 dims: [-1] }
        output { name: "y" data_type: TYPE_FP32 dims: [-1] }
        batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }""",
    ),
    "BF16": (
        "(bfloat16[L] x) => (bfloat16[L] y)",
        "y = Identity(x)",
        'input { name: "x" data_type: TYPE_BF16 dims: [-1] } output { name: "y" data_type: TYPE_BF16 dims: [-1] }',
    ),
}


@pytest.mark.parametrize("feature", LACKING)
def test_a_missing_feature_is_named_at_load(served, feature):
    root, client = served
    *model, text = LACKING[feature]
    file = graph(root / feature / "1/model.onnx", *model)
    (root / feature / "config.pbtxt").write_text(ONNX + text)
    attempts = [lambda: wb.local(root / feature, 1)]
    if not INSTALLED:  # NVIDIA's backend has them
        attempts.append(lambda: client.load(feature))
    if feature == "BF16":
        attempts.append(lambda: wb.local(file, 1))
    for attempt in attempts:
        with pytest.raises(wb.WorkbenchError, match=f"lack .*{feature}"):
            attempt()


class Running(torch.nn.Module):
    def forward(self, x, before):
        return x + before, x + before


@pytest.mark.parametrize(
    ("backend", "strategy"), [("onnxruntime", "direct {}"), ("pytorch", "oldest { max_candidate_sequences: 3 }")]
)
def test_each_sequence_carries_its_own_state(served, backend, strategy):
    root, client = served
    if backend == "pytorch":
        frameworks.script(Running(), root / backend / "1/model.pt")
    else:
        signature = "(float[N,1] x__0, float[N,1] before__1) => (float[N,1] y__0, float[N,1] after__1)"
        graph(root / backend / "1/model.onnx", signature, "y__0 = Add(x__0, before__1) after__1 = Identity(y__0)")
    (root / backend / "config.pbtxt").write_text(f"""backend: "{backend}" max_batch_size: 3
        instance_group {{ count: 1 kind: KIND_CPU }}
        input {{ name: "x__0" data_type: TYPE_FP32 dims: [1] }} output {{ name: "y__0" data_type: TYPE_FP32 dims: [1] }}
        sequence_batching {{ {strategy} max_sequence_idle_microseconds: 60000000
          state {{ input_name: "before__1" output_name: "after__1" data_type: TYPE_FP32 dims: [1]
            initial_state {{ name: "zero" data_type: TYPE_FP32 dims: [1] zero_data: true }} }} }}""")
    model = client.load(backend)

    def totals(step, id=None):
        with model.sequence(id) as sequence:
            return [sequence.infer([step])["y__0"].item() for _ in range(2 + step % 3)]

    with ThreadPoolExecutor(5) as pool:
        for step, got in enumerate(pool.map(totals, range(12))):
            assert got == [step * (index + 1) for index in range(2 + step % 3)]
    assert totals(1, "again") == totals(1, "again") == [1, 2, 3]
