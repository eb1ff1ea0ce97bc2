"""Each value reaches the input that it was meant for."""

import collections
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import zoo
from onnx import TensorProto
from torch.utils import data as torch_data

import workbench as wb
from workbench.client.management.manager import Manager
from workbench.client.rows import Rows
from workbench.tensors.signature import Signature

DATA = np.arange(80, dtype=np.float32).reshape(20, 4) + 20
NUMBER = ("FP32", [1])


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """ONNX models whose configs list the inputs as NVIDIA's backend may when it fills them in."""
    folder = tmp_path_factory.mktemp("binding")
    repo, column = wb.Repository(folder / "models"), (TensorProto.FLOAT, ["n", 1])
    minus = zoo.onnx_file(
        folder / "minus.onnx", [("Sub", ["a", "b"], ["y"])], {"a": column, "b": column}, {"y": column}
    )
    repo.add("minus", minus, inputs={"b": NUMBER, "a": NUMBER}, instances=1)
    nodes = [("Cast", ["k"], ["f"], {"to": TensorProto.FLOAT}), ("Sub", ["x", "f"], ["y"])]
    mixed = zoo.onnx_file(
        folder / "mixed.onnx", nodes, {"x": column, "k": (TensorProto.INT64, ["n", 1])}, {"y": column}
    )
    repo.add("mixed", mixed, instances=1)
    inputs = {"x": NUMBER, "top_k": NUMBER, "timeout": (*NUMBER, {"optional": True})}
    zoo.add_python(repo, "clash", "def infer(x, top_k, timeout=0): return x - top_k - timeout", inputs, {"y": NUMBER})
    with wb.serve(repo, arguments=zoo.FAST) as server:
        yield server


@pytest.fixture
def stranger(pairs, monkeypatch):
    """A client that cannot see the server's files."""
    monkeypatch.setattr(Manager, "server", None)
    with wb.connect(pairs.http_url) as client:
        yield client


def test_values_that_could_be_swapped_need_their_names(stranger):
    model = stranger["minus"]
    for call in (model.infer, model.stream, pickle.loads(pickle.dumps(model)).infer):
        with pytest.raises(wb.InputError, match=r"model\.infer\(b=\.\.\., a=\.\.\.\)"):
            call(5, 3)
    for call in (lambda: model.map([5], [3]), lambda: model.map([(5, 3)]), lambda: wb.bench(model, ([5], [3]))):
        with pytest.raises(wb.InputError, match="by keyword"):
            call()
    with pytest.raises(wb.InputError, match="NAME=FILE"):
        wb.read_inputs([wb.examples.path("add.npy")] * 2, model)
    assert model.infer(a=5, b=3)["y"].item() == 2
    assert model.infer(5, b=3)["y"].item() == 2
    assert model.infer({"a": 5}, b=3)["y"].item() == 2
    assert model.map(a=[5, 6], b=iter([3, 3]))["y"].tolist() == [[2], [3]]


def test_values_that_cannot_be_swapped_go_by_place(stranger):
    assert stranger["mixed"].infer(5.5, 3)["y"].item() == 2.5
    assert stranger["mixed"].map([5.5], [3])["y"].item() == 2.5
    with pytest.raises(wb.InputError, match="by keyword"):
        stranger["mixed"].infer(5, 3)
    assert stranger["clash"].infer(5, 3)["y"].item() == 2  # a Python model's order is its author's


def test_a_reload_that_moves_the_inputs_is_not_followed_silently(pairs):
    with wb.connect(pairs.http_url) as client:
        model = client["minus"]
        assert model.infer(3, 5)["y"].item() == 2
        try:
            assert client.load("minus", model.config.replace(inputs={"a": NUMBER, "b": NUMBER})).infer(5, 3)["y"] == 2
            with pytest.raises(wb.InputError, match="by keyword"):
                model.map([3], [5])
        finally:
            client.load("minus")


def test_an_input_may_have_the_name_of_an_option(stranger):
    model = stranger["clash"]
    assert model.infer(x=9, top_k=3, timeout=2)["y"].item() == 4
    assert model.map(x=[9], top_k=[3], timeout=[2])["y"].item() == 4
    assert model.infer({"x": 9, "top_k": 3}, timeout=20)["y"].item() == 6


class Refilled(torch_data.Dataset):
    """Every row is the same buffer."""

    buffer = np.empty(4, np.float32)

    def __len__(self):
        return len(DATA)

    def __getitem__(self, place):
        self.buffer[:] = DATA[place]
        return {"x": self.buffer, "label": place}


class Streamed(torch_data.IterableDataset):
    def __len__(self):
        return len(DATA)

    def __iter__(self):
        return iter(torch.from_numpy(DATA))


def refill(buffer):
    for row in DATA:
        buffer[:] = torch.tensor(row) if torch.is_tensor(buffer) else row.tolist()
        yield buffer


@pytest.mark.parametrize(
    "make",
    [
        lambda: refill(np.empty(4)),
        lambda: refill([]),
        lambda: refill(torch.empty(4)),
        lambda: ({"x": row} for row in refill(np.empty(4))),
        lambda: {"x": refill(np.empty(4))},
        Refilled,
        Streamed,
        lambda: torch_data.TensorDataset(torch.from_numpy(DATA)),
        lambda: torch_data.TensorDataset(torch.from_numpy(DATA), torch.arange(20)),
        lambda: torch_data.Subset(Refilled(), range(20)),
        lambda: collections.deque(DATA),
        lambda: [{"id": place, "x": row} for place, row in enumerate(DATA)],
        lambda: pa.table({"id": range(20), "x": DATA.tolist()}),
    ],
)
def test_every_form_of_data_set_gives_its_own_rows(http, make):
    np.testing.assert_array_equal(http["double"].map(make())["y"], DATA * 2)


def test_the_fields_of_a_row_come_from_one_fetch(http):
    class Random(torch_data.Dataset):
        def __len__(self):
            return 50

        def __getitem__(self, place):
            length = np.random.default_rng().integers(1, 9)
            return np.ones(length, int), np.ones(length, int)

    result = http["tokens"].map(Random())
    assert result["total"][:, 0].tolist() == [len(row) for row in result["same"]]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("echo", [{"FP32": [1]}, {"FP32": [1], "INT8": [1]}], "row 1 has the input 'INT8'"),
        ("tokens", [{"ids": [1], "mask": [1]}, {"ids": [1]}], "row 1 lacks the input 'mask'"),
        ("tokens", [{"ids": [1], "maskk": [1]}], "Did you mean 'mask'"),
        ("echo", pd.DataFrame({"FP32": [1], "int8": [1]}), "Did you mean 'INT8'"),
        ("double", torch_data.TensorDataset(torch.ones(3, 4), torch.ones(3, 4)), "not clear which"),
        ("double", object(), "expected rows"),
    ],
)
def test_rows_that_cannot_be_told_are_refused(http, name, data, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        http[name].map(data)


def test_only_a_shape_input_lacks_the_batch_axis():
    """Shape tensors need TensorRT, so the requests are looked at and not sent."""
    size = {"data_type": "TYPE_INT32", "dims": [2], "is_shape_tensor": True}
    x = {"name": "x", "data_type": "TYPE_FP32", "dims": [4]}
    signature = Signature(
        {"max_batch_size": 8, "input": [x, {"name": "size", **size}], "output": [{"name": "y", **size}]}
    )
    signature.check({"y": np.ones((3, 2), np.int32)}, (), 3)

    for sizes, sent in (
        ([5, 6], [([20, 24, 28], [5, 6])]),
        ([[5, 6], [7, 8], [5, 6]], [([20, 28], [5, 6]), ([24], [7, 8])]),
    ):
        rows = Rows(signature, [DATA[:3], sizes])
        requests = [rows.request_arrays(batch) for batch in rows.batches(8)]
        assert [(arrays["x"][:, 0].tolist(), arrays["size"].tolist()) for arrays in requests] == sent
