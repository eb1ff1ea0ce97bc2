"""Making configs, and serving what is made."""

import json
import pickle
import subprocess

import frameworks
import fsspec
import numpy as np
import onnxruntime
import psutil
import pytest
import torch
import zoo
from conftest import INSTALLED, eventually, free_port, program
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto as T

import workbench as wb

DESCRIPTION = {
    "id": "a" * 32,
    "input": [{"dims": [2, 3]}] * 2,
    "output": [{"dims": [2, 3]}, {"dims": [2]}],
    "model_type": "pytorch",
}
A, B = np.arange(6, dtype="f4").reshape(2, 3), np.full((2, 3), 2, "f4")


def test_the_text_reads_as_a_person_would_write_it(tmp_path):
    config = wb.Config.from_model(
        zoo.adder(tmp_path / "add.onnx"), queue_delay_ms=0.5, instances=2, gpus=[0, 1], versions=[1]
    )
    assert str(config) == (
        'platform: "onnxruntime_onnx"\n'
        "version_policy {\n  specific { versions: [1] }\n}\nmax_batch_size: 32\n"
        'input {\n  name: "x"\n  data_type: TYPE_FP32\n  dims: [4]\n}\n'
        'output {\n  name: "y"\n  data_type: TYPE_FP32\n  dims: [4]\n}\n'
        "dynamic_batching { max_queue_delay_microseconds: 500 }\n"
        "instance_group {\n  kind: KIND_GPU\n  count: 2\n  gpus: [0, 1]\n}\n"
    )


@given(
    st.text(), st.dictionaries(st.text(), st.text(), max_size=3), st.lists(st.integers(1, 9), min_size=1, max_size=3)
)
def test_any_config_survives_its_text(name, parameters, dims):
    config = wb.Config.from_specs(name, inputs={name: (str, dims)}, outputs=zoo.Y, parameters=parameters)
    assert wb.Config.parse(str(config)) == config == pickle.loads(pickle.dumps(config))


def test_replace_diff_and_write(tmp_path):
    config = wb.Config.from_specs("m", inputs=zoo.X, outputs=zoo.Y, labels=list("abcd"))
    other = config.replace(max_batch_size=4, response_cache={"enable": True}, dynamic_batching=None)
    assert config.diff(other).values.tolist() == [
        ["max_batch_size", 32, 4],
        ["dynamic_batching", "{}", None],
        ["response_cache.enable", None, True],
    ]
    path = config.write(tmp_path / "m/config.pbtxt")
    assert wb.Config.read(config.write(path)) == config
    with pytest.raises(wb.ExistsError):
        other.write(path)
    assert wb.Config.read(other.write(path, overwrite=True)) == other
    path.write_bytes(b"\xef\xbb\xbf\r\n" + str(config).replace("\n", "\r\n\r\n").encode())
    assert wb.Config.read(path) == config
    for bad, message in [
        ({"max_batchsize": 1}, "Did you mean 'max_batch_size'"),
        ({"gpus": 1}, "list of GPU ids"),
        ({"max_batch_size": "x"}, "not valid"),
    ]:
        with pytest.raises(wb.ConfigError, match=message):
            config.replace(**bad)
    with pytest.raises(wb.ConfigError, match="replace"):
        config.max_batch_size = 4


def test_a_config_is_compared_with_the_live_one(repository, client):
    for name in repository:
        assert repository[name].diff(client[name]).empty
    assert repository["add"].replace(instances=3).diff(client["add"]).values.tolist() == [
        ["instance_group[0].count", 3, 1]
    ]


def test_onnx_batches_only_where_the_first_axis_counts_rows(tmp_path):
    assert wb.Config.from_model(zoo.adder(tmp_path / "a.onnx", shape=(2, 4))).inputs["x"].shape == (2, 4)
    with pytest.raises(wb.ConfigError, match="open first axis"):
        wb.Config.from_model(tmp_path / "a.onnx", max_batch_size=8)
    boxes = zoo.onnx_file(
        tmp_path / "b.onnx", [("Relu", ["x"], ["y"])], {"x": (T.FLOAT, ["images", 4])}, {"y": (T.FLOAT, ["boxes", 4])}
    )
    with pytest.warns(wb.WorkbenchWarning, match="different names"):
        assert wb.Config.from_model(boxes).max_batch_size == 0
    (tmp_path / "c.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(wb.FormatError, match="not an ONNX model"):
        wb.Config.from_model(tmp_path / "c.onnx")


def test_torchscript_is_probed_with_its_example(tmp_path):
    pair = frameworks.script(frameworks.Pair(), tmp_path / "pair.pt")
    config = wb.Config.from_model(pair, example={"b": B, "a": A}, dynamic_axes={"a": [1], "b": [1]})
    assert (
        repr(config.inputs + config.outputs)
        == "(a: FP32 [-1, -1], b: FP32 [-1, -1], OUTPUT__0: FP32 [-1, -1], OUTPUT__1: INT64 [-1, 1])"
    )
    across = frameworks.script(frameworks.AcrossRows(), tmp_path / "x.pt")
    with pytest.warns(wb.WorkbenchWarning, match="batching is off"):
        assert wb.Config.from_model(across, example=A).max_batch_size == 0
    torch.save({"weight": torch.ones(1)}, tmp_path / "weights.pt")
    for path, example, message in [
        (pair, None, "example="),
        (pair, (A, B.T), "fails on the example"),
        (tmp_path / "weights.pt", A, "torch.jit"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.Config.from_model(path, example=example)


def test_every_generator_serves_the_frameworks_own_answers(repo, tmp_path, paddles):
    weights = {"w": np.random.default_rng(0).random((3, 400), "f4")}
    external = zoo.onnx_file(
        tmp_path / "big/net.onnx",
        [("MatMul", ["x", "w"], ["y"])],
        {"x": (T.FLOAT, ["n", 3]), "w": (T.FLOAT, [3, 400])},  # an initializer that is listed as an input
        {"y": (T.FLOAT, None)},
        weights,
        save_as_external_data=True,
        location="weights.data",
    )
    text = zoo.onnx_file(
        tmp_path / "text.onnx", [("Identity", ["s"], ["t"])], {"s": (T.STRING, ["n"])}, {"t": (T.STRING, ["n"])}
    )
    scalar = zoo.adder(tmp_path / "scalar.onnx", shape=())
    cases = {
        "external": (
            external,
            {"warmup": True, "instances": 1},
            [A],
            onnxruntime.InferenceSession(external).run(None, {"x": A}),
        ),
        "text": (text, {"instances": 1}, [["é", ""]], [[["é".encode()], [b""]]]),
        "scalar": (scalar, {"instances": 1}, [2], [[3]]),
        "pair": (
            frameworks.script(frameworks.Pair(), tmp_path / "pair.pt"),
            {"example": (A, B)},
            [A, B],
            [A - 2 * B, [[0], [3]]],
        ),
        "keyed": (
            frameworks.script(frameworks.Keyed(), tmp_path / "k.pt"),
            {"example": {"q": A, "p": B}},
            [A, B],
            [B - A],
        ),
        "words": (
            frameworks.script(frameworks.Words(), tmp_path / "w.pt"),
            {"example": (["a"],), "dynamic_axes": {"words": [0]}},
            [["é", "b"]],
            [["é!".encode(), b"b!"]],
        ),
        "submarine": (
            tmp_path / "pair.pt",
            {"config": wb.Config.from_description(DESCRIPTION | {"output": [{"dims": [2, 3]}]})},
            [A, B],
            [A - 2 * B],
        ),
    }
    for suffix, folder in paddles.items():
        with np.load(folder / "own.npz") as own:
            x, k, *answers = own.values()
        cases[f"paddle_{suffix}"] = folder / f"net.{suffix}", {}, [x, k], answers
    for name, (path, options, *_) in cases.items():
        repo.add(name, path, **options)
    (external.parent / "weights.data").unlink()
    with pytest.warns(wb.WorkbenchWarning, match="could not be run.*weights.data"):
        assert wb.Config.from_model(external).outputs["y"].shape == (-1, 400)
    assert not wb.lint(repo).errors
    served = [name for name in cases if not (INSTALLED and "paddle" in name)]  # NVIDIA has no backend for Paddle
    with wb.serve(repo, models=served, arguments=zoo.FAST) as server, wb.connect(server.grpc_url) as client:
        for name, (*_, inputs, expected) in cases.items():
            with wb.local(repo.path / name, workers=1) as local:
                for model in (client[name], local) if name in served else (local,):
                    result = model.infer(*inputs)
                    for output, answer in zip(model.outputs.names, expected, strict=True):
                        exact = result[output].dtype.kind != "f"
                        assert result[output].tolist() == (
                            np.array(answer, object).tolist() if exact else pytest.approx(np.array(answer), abs=1e-5)
                        ), name


def test_ensembles_are_wired_by_name(repository):
    add, double = repository["add"], repository["double"]
    twice = wb.Config.ensemble("twice", [add, double], wires={"double.x": "y"}, outputs=["add.y", "double.y"])
    assert (twice.max_batch_size, twice.inputs.names, twice.outputs.names) == (8, ["x"], ["y", "double_y"])
    assert wb.Config.ensemble(
        "mixed", [add, add.replace(name="z", max_batch_size=0, inputs={"y": ("FP32", [-1, 4])})]
    ).inputs["x"].shape == (-1, 4)
    for steps, wires, message in [
        ([add, repository["shout"]], {}, "wires="),
        ([add, repository["shout"]], {"shout.text": "y"}, "inconsistent data types"),
        ([add, double], {"double.z": "y"}, "Did you mean 'double.x'"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.Config.ensemble("e", steps, wires=wires)


def test_a_submarine_description_gives_exactly_its_config(tmp_path):
    (path := tmp_path / "description.json").write_text(
        "\ufeff" + json.dumps(DESCRIPTION | {"input": [{"dims": [2]}], "output": [{"dims": [1]}]})
    )
    assert str(wb.Config.from_description(path)) == (
        'platform: "pytorch_libtorch"\ninput {\n  name: "INPUT__0"\n  data_type: TYPE_FP32\n  dims: [2]\n}\n'
        'output {\n  name: "OUTPUT__0"\n  data_type: TYPE_FP32\n  dims: [1]\n}\n'
    )
    for change, message in [
        ({"model_type": "tensorflow"}, "'model_type' is 'tensorflow'"),
        ({"input": [{"dims": [1]}, {}]}, r"'input\[1\].dims' is missing"),
        ({"output": [{"dims": [1.5]}]}, r"'output\[0\].dims' must"),
        ({"output": []}, "'output' must"),
    ]:
        with pytest.raises(wb.ConfigError, match=message):
            wb.Config.from_description(DESCRIPTION | change)


@pytest.fixture
def s3(tmp_path):
    """A real S3 server: SeaweedFS."""
    port, keys = free_port(), {"accessKey": "key", "secretKey": "secret"}
    (tmp_path / "s3.json").write_text(
        json.dumps({"identities": [{"name": "test", "credentials": [keys], "actions": ["Admin"]}]})
    )
    flags = [f"-{part}.port{kind}={free_port()}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    flags += [
        f"-s3.port={port}",
        f"-s3.port.grpc={free_port()}",
        "-s3.port.iceberg=0",
        f"-s3.config={tmp_path}/s3.json",
        "-master.raftHashicorp",
    ]
    command = [
        program("weed"),
        "server",
        "-s3",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={tmp_path}",
        "-master.volumeSizeLimitMB=8",
        "-master.telemetry=false",
        *flags,
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as weed:
        try:
            eventually(lambda: any(c.laddr.port == port for c in psutil.Process(weed.pid).net_connections()), 60)
            storage = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "key", "secret": "secret"}
            fsspec.filesystem("s3", **storage).mkdir("submarine")
            yield "s3://submarine", storage
        finally:
            weed.kill()


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path), {}


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_config_is_written_into_submarines_registry(request, place):
    root, storage = request.getfixturevalue(place)
    disk = fsspec.filesystem("s3", **storage) if storage else fsspec.filesystem("file", auto_mkdir=True)
    for name, version in [("my-net", 1), ("my-net", 12), ("my-net-1", 2)]:
        content = DESCRIPTION | {"input": [{"dims": [version]}]}
        disk.pipe_file(
            f"{root}/registry/{name}-{version}-{'a' * 32}/{name}/{version}/description.json",
            json.dumps(content).encode(),
        )
    target = f"{root}/registry/my-net-1-{'a' * 32}/my-net/config.pbtxt"
    for registry in (root, f"{root}/registry"):
        config = wb.Config.from_registry(registry, "my-net", 1, **storage)
        assert (disk.cat_file(target).decode(), config.inputs[0].shape) == (str(config), (1,))
    disk.pipe_file(target, b"# mine")
    with pytest.raises(wb.ExistsError):
        wb.Config.from_registry(root, "my-net", 1, **storage)
    with pytest.raises(wb.NotFoundError, match="my-net-12"):
        wb.Config.from_registry(root, "my-net", 3, **storage)
    with pytest.raises(wb.FileError):
        wb.Config.from_registry(root + "-none", "my-net", 1, **storage)
