"""Torch modules, exported programs and other precisions in `Repository.add`."""

import numpy as np
import onnx
import pytest
import torch
import zoo
from torch import nn

import workbench as wb


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 64)
        self.layer = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)
        self.head = nn.Linear(64, 3)

    def forward(self, ids, mask):
        hidden = self.layer(self.embedding(ids), src_key_padding_mask=mask == 0)
        return {"tags": self.head(hidden), "embedding": hidden[:, 0], "nothing": None}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, batch_first=True)

    def forward(self, series):
        return self.lstm(series)[0][:, -1]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def seeded(make):
    torch.manual_seed(0)
    return make()


def dense():
    return seeded(
        lambda: nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.ReLU(), nn.Linear(64, 3))
    )


def answer(module, *arrays):
    with torch.no_grad():
        return module.eval()(*map(torch.as_tensor, arrays))


def rows(*shape):
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def test_a_module_serves_at_other_sizes_than_its_examples(repo):
    tagger = seeded(Tagger)
    repo.add(
        "tagger", tagger, example={"ids": torch.tensor([[3, 7, 9, 1]]), "mask": torch.ones(1, 4, dtype=torch.long)}
    )
    assert tagger.training
    assert [(spec.name, spec.shape) for spec in repo["tagger"].outputs] == [
        ("tags", (-1, -1, 3)),
        ("embedding", (-1, 64)),
    ]
    assert repo["tagger"].max_batch_size == 32
    ids = np.random.default_rng(0).integers(50, size=(5, 23))
    mask = (np.arange(23) < np.array([[23], [2], [9], [23], [15]])).astype(np.int64)
    with wb.serve(repo, arguments=zoo.FAST) as server, wb.connect(server.http_url) as client:
        result = client["tagger"].infer(ids=ids, mask=mask)
        with pytest.raises(wb.ModelError, match="out of data bounds"):
            client["tagger"].infer(ids=[3, -1], mask=[1, 1])
    np.testing.assert_allclose(result["embedding"], answer(tagger, ids, mask)["embedding"], atol=1e-5)
    assert str(repo.path.parent).encode() not in (repo.path / "tagger/1/model.onnx").read_bytes()
    assert b"test_torch_import" not in (repo.path / "tagger/1/model.onnx").read_bytes()


def test_an_lstm_takes_any_length(repo):
    recurrent = seeded(Recurrent)
    with wb.local(repo.add("lstm", recurrent, example=rows(1, 5, 4).astype(float)).parent) as model:
        assert model.inputs[0].shape == (-1, -1, 4)
        np.testing.assert_allclose(model.infer(rows(3, 17, 4))["output"], answer(recurrent, rows(3, 17, 4)), atol=1e-5)


def test_adding_again_changes_nothing_unless_the_weights_or_the_code_did(repo):
    module = dense()
    first = repo.add("net", module, example=rows(2, 64))
    assert repo["net"].inputs[0].shape == (-1, 64)
    stamp = (first / "model.onnx").stat().st_mtime_ns
    assert repo.add("net", module, example=rows(2, 64)) == first
    assert (first / "model.onnx").stat().st_mtime_ns == stamp
    module[3] = nn.Tanh()
    assert repo.add("net", module, example=rows(2, 64)).name == "2"
    module[4].bias.data += 1
    assert repo.add("net", module, example=rows(2, 64)).name == "3"
    with wb.local(repo.path / "net") as model:
        np.testing.assert_allclose(model.map(rows(70, 64))["output"], answer(module, rows(70, 64)), atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[1] < 300 else x * 3,
        lambda x: x + 1 if x.shape[0] % 2 == 0 else x - 1,
        lambda x: x + torch.rand_like(x),
    ],
    ids=["long", "odd", "random"],
)
def test_an_export_that_differs_is_refused(repo, function):
    with pytest.raises(wb.ConfigError, match=r"differs from the original .* output 'output' holds"):
        repo.add("net", Function(function), example=rows(4, 6))
    assert "net" not in repo


def test_rows_that_mix_are_not_batched(repo):
    with pytest.warns(wb.WorkbenchWarning, match="batching is off"):
        repo.add("centre", Function(lambda x: x - x.mean(0)), example=rows(4, 6))
    assert repo["centre"].max_batch_size == 0


@pytest.mark.parametrize("dynamic", [True, False])
def test_an_exported_program_takes_any_number_of_rows(repo, tmp_path, dynamic):
    module = dense().eval()
    shapes = ({0: torch.export.Dim("rows")},) if dynamic else None
    torch.export.save(torch.export.export(module, (torch.ones(2, 64),), dynamic_shapes=shapes), tmp_path / "net.pt2")
    with wb.local(repo.add("net", tmp_path / "net.pt2").parent) as model:
        np.testing.assert_allclose(model.infer(rows(7, 64))["output"], answer(module, rows(7, 64)), atol=1e-5)


def test_a_program_in_training_mode_is_refused(repo):
    with pytest.raises(wb.ConfigError, match=r"Call module\.eval\(\)"):
        repo.add("net", torch.export.export(dense(), (torch.ones(2, 64),)))


def test_a_program_that_holds_its_batch_size_keeps_it(repo):
    program = torch.export.export(Function(lambda x: x - x.sum(0) / x.shape[0]), (torch.ones(2, 3),))
    with pytest.warns(wb.WorkbenchWarning, match="only the shapes that it was exported with"):
        repo.add("centre", program)
    assert repo["centre"].inputs[0].shape == (2, 3)


@pytest.mark.parametrize(("precision", "error"), [("fp16", 0.005), ("int8", 0.05)])
def test_a_variant_is_smaller_and_close_and_a_row_does_not_depend_on_its_batch(repo, precision, error):
    original = repo.add("net", dense(), example=rows(2, 64)) / "model.onnx"
    variant = repo.add("variant", original, precision=precision) / "model.onnx"
    assert repo.add("variant", original, precision=precision) == variant.parent
    onnx.checker.check_model(variant)
    assert variant.stat().st_size < 0.7 * original.stat().st_size
    data = rows(8, 64)
    with wb.local(variant.parents[1]) as model:
        assert model.config.max_batch_size == 32
        alone = model.map(data, batch_size=1)["output"]
        beside_large = model.infer(np.concatenate([data, 1000 * data]))["output"][:8]
    np.testing.assert_allclose(beside_large, alone, atol=1e-6 if precision == "int8" else 1e-3)
    assert 0 < np.abs(alone - answer(dense(), data).numpy()).max() < error


def test_a_variant_that_overflows_is_refused(repo):
    module = dense()
    module[0].weight.data *= 1e6
    with pytest.raises(wb.ConfigError, match="in fp16, its output 'output'"):
        repo.add("net", module, example=rows(2, 64), precision="fp16")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (dense(), {}, "needs example="),
        (dense(), {"example": np.ones((2, 5))}, "cannot run it on example="),
        (dense(), {"example": np.ones((2, 64)), "precision": "int4"}, "Did you mean 'int8'"),
        (Function(lambda x: x if x.sum() > 0 else -x), {"example": np.ones((2, 5))}, "torch.jit.script"),
        (wb.examples.path("lenet.pt"), {"precision": "int8"}, "needs a model to convert"),
        ("absent.pt2", {}, "no model file"),
        (object(), {}, "a torch module, got object"),
    ],
)
def test_what_cannot_be_imported_says_what_to_do(repo, model, options, message, capfd):
    with pytest.raises(wb.WorkbenchError, match=message):
        repo.add("net", model, **options)
    assert "net" not in repo
    assert capfd.readouterr() == ("", "")
