"""Lint and the engines give the verdicts and answers of NVIDIA's ONNX Runtime and PyTorch backends.

Each case was run on Triton 2.70. With WORKBENCH_TRITON set, the last test runs them on that server.
"""

import re
from typing import Optional

import numpy as np
import pytest
import torch
import zoo
from conftest import INSTALLED
from onnx import TensorProto as T

import workbench as wb

ROWS = (T.FLOAT, ("n", 4))
NEGATE = [("Neg", ["x"], ["y"])]
X = np.arange(4, dtype="f4").reshape(1, 4)


class Difference(torch.nn.Module):
    def forward(self, a, b):
        return a - b


class Maybe(torch.nn.Module):
    def forward(self, x) -> Optional[torch.Tensor]:  # noqa: UP045
        return -x


def onnx(x=ROWS, y=ROWS, nodes=NEGATE):
    return lambda folder: zoo.onnx_file(folder / "model.onnx", nodes, {"x": x}, {"y": y})


def with_default(folder):
    inputs = {"x": ROWS, "k": (T.FLOAT, (4,))}
    zoo.onnx_file(folder / "model.onnx", [("Sub", ["k", "x"], ["y"])], inputs, {"y": ROWS}, {"k": np.zeros(4, "f4")})


def scripted(module):
    return lambda folder: torch.jit.script(module().eval()).save(str(folder / "model.pt"))


def tensor(side, name, dims="-1, 4", more="", datatype="FP32"):
    return f'{side} {{ name: "{name}" data_type: TYPE_{datatype} dims: [{dims}] {more} }} '


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


IN = tensor("input", "x")
OUT = tensor("output", "y")
OPTIONAL = "optional: true"
ONE_ROW = (T.FLOAT, (1, 4))

# By name: what writes the file, the config, and what the refusal says.
REFUSED = {
    "optional_without_default": (onnx(), tensor("input", "x", more=OPTIONAL) + OUT, "no default value"),
    "default_not_optional": (with_default, IN + tensor("input", "k", "4") + OUT, "Add optional: true"),
    "default_of_other_type": (with_default, IN + tensor("input", "k", "4", OPTIONAL, "FP64") + OUT, "TYPE_FP32"),
    "input_twice": (onnx(), IN + IN + OUT, "listed twice"),
    "input_without_shape": (onnx(x=(T.FLOAT, None)), IN + OUT, "takes it for a scalar"),
    "output_that_the_graph_fixes": (onnx(x=ONE_ROW), tensor("input", "x", "1, 4") + OUT, r"Use dims: \[1, 4\]"),
    "output_of_other_shape": (onnx(y=(T.FLOAT, ("n", 5))), IN + tensor("output", "y", "-1, 5"), r"dims: \[-1, -1\]"),
    "output_of_other_type": (onnx(y=(T.INT64, ("n", 4))), IN + tensor("output", "y", datatype="INT64"), "gives FLOAT"),
    "completion_adds_a_batch_axis": (onnx(), IN, r"Use dims: \[4\]"),
    "completion_without_batch_axis": (onnx(ONE_ROW, ONE_ROW), "max_batch_size: 4", "open first axis"),
    "reshape": (onnx(), tensor("input", "x", "-1, 5", "reshape { shape: [-1, 4] }") + OUT, "cannot reshape"),
    "arena": (onnx(), IN + OUT + parameter("enable_mem_arena", "yes"), "'true' or 'false'"),
    "mode": (onnx(), IN + OUT + parameter("execution_mode", "2"), "'0' or '1'"),
    "torch_switch": (scripted(Maybe), IN + OUT + parameter("INFERENCE_MODE", "yes"), "'true' or 'false'"),
    "torch_threads": (scripted(Maybe), IN + OUT + parameter("INTRA_OP_THREAD_COUNT", "x"), "whole number"),
    "torch_optional": (scripted(Maybe), tensor("input", "x", more=OPTIONAL) + OUT, "Remove optional"),
    "torch_uint16": (scripted(Maybe), tensor("input", "x", datatype="UINT16") + OUT, "backend lacks"),
}
# By name: what writes the file, the config, and the inputs for which y is -X.
SERVED = {
    "completed_rows": (onnx(), tensor("input", "x", "4"), {"x": X}),
    "completed_wrong_shape": (onnx(y=(T.FLOAT, ("n", 5))), "", {"x": X}),
    "default": (with_default, IN + tensor("input", "k", "4", OPTIONAL) + OUT, {"x": X}),
    "fraction_of_threads": (onnx(), IN + OUT + parameter("intra_op_thread_count", "1.5"), {"x": X}),
    "torch_optional_result": (scripted(Maybe), IN + OUT + parameter("INFERENCE_MODE", "On"), {"x": X}),
    "torch_empty_index": (
        scripted(Difference),
        tensor("input", "p__1") + tensor("input", "q__") + OUT,
        {"p__1": 2 * X, "q__": X},
    ),
}


def write(folder, make, config):
    (folder / "1").mkdir(parents=True)
    make(folder / "1")
    backend = "pytorch" if (folder / "1/model.pt").exists() else "onnxruntime"
    (folder / "config.pbtxt").write_text(f'backend: "{backend}" instance_group {{ count: 1 kind: KIND_CPU }} {config}')


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreement")
    for name, (make, config, _) in (REFUSED | SERVED).items():
        write(folder / name, make, config)
    return folder


@pytest.mark.parametrize("name", REFUSED)
def test_what_nvidias_backends_refuse_is_refused(root, name):
    message = REFUSED[name][2]
    assert any(re.search(message, finding.message) for finding in wb.lint(root / name).errors)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.local(root / name, workers=1)


@pytest.mark.parametrize("name", SERVED)
def test_what_they_serve_gets_their_answer(root, name):
    assert not wb.lint(root / name).errors
    with wb.local(root / name, workers=1) as model:
        np.testing.assert_array_equal(model.infer(SERVED[name][2])["y"], -X)


def test_a_generated_config_has_the_sizes_that_the_graph_fixes(tmp_path):
    config = wb.Config.from_model(onnx(x=ONE_ROW)(tmp_path), max_batch_size=0)
    assert config.outputs["y"].shape == (1, 4)


def test_lint_warns_of_an_operator_that_does_not_exist(tmp_path):
    write(tmp_path / "m", onnx(nodes=[("Negative", ["x"], ["y"])]), IN + OUT)
    (finding,) = wb.lint(tmp_path / "m")
    assert "uses Negative, which ONNX does not define" in finding.message


def test_the_server_agrees(root):
    """The workbench's own backends start a process for each load, so they get only what `wb.local` does not cover."""
    refused = list(REFUSED) if INSTALLED else ["arena", "completion_adds_a_batch_axis"]
    served = list(SERVED) if INSTALLED else ["completed_rows", "fraction_of_threads"]
    with wb.serve(root, models=served) as server, wb.connect(server.http_url) as client:
        for name in served:
            np.testing.assert_array_equal(client[name].infer(SERVED[name][2])["y"], -X)
        for name in refused:
            with pytest.raises(wb.ModelError, match="did not load"):
                client.load(name)
