"""Plain KServe v2, against a real MLServer."""

import json
import pickle

import mlserver_setup
import numpy as np
import pytest
from tritonclient.grpc import service_pb2
from typer.testing import CliRunner

import workbench as wb
from workbench import cli
from workbench.client.model import caller_of
from workbench.tensors import DTYPES
from workbench.wire.address import Address
from workbench.wire.channel import Channel

ROWS = np.random.default_rng(0).random((400, 4), np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlserver_setup.serve(tmp_path_factory.mktemp("mlserver")) as urls:
        yield urls


def batch_sizes(client):
    """Those of the requests since the last look."""
    return client["sizes"].infer(0)["sizes"].ravel()[1:].tolist()


def extremes(datatype):
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return np.array([b"", 'é"\\\n😀'.encode(), b"a\0b"], object)
    if datatype == "BOOL":
        return np.array([True, False])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        return np.array([limits.min, limits.max, limits.smallest_subnormal, 1 / 3], dtype)
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, limits.max - 1, 1], dtype)


def test_the_signature_comes_from_the_metadata(client):
    model = client["centre"]
    assert list(model.inputs + model.outputs) == [wb.TensorSpec(name, "FP32", (-1, 4)) for name in "xy"]
    assert "batch limit unknown" in repr(model)
    assert (client.ready(), "centre" in client, "center" in client) == (True, True, False)
    with pytest.raises(wb.InputError, match=r"'x'.*\[-1, 4\].*\[3\]"):
        model.infer([1, 2, 3])
    with pytest.raises(wb.NotFoundError, match="Did you mean 'centre'"):
        client["center"]


@pytest.mark.parametrize("datatype", mlserver_setup.DATATYPES)
def test_every_datatype_comes_back_unchanged(client, datatype):
    x = extremes(datatype)
    y = client[datatype].infer(x)["y"]
    assert (y.dtype, y.tolist(), y.flags.writeable) == (x.dtype, x.tolist(), True)


@pytest.mark.parametrize("datatype", [name for name in mlserver_setup.DATATYPES if name != "FP16"])
def test_typed_contents_are_read(server, datatype):
    """MLServer answers in typed contents when it is asked in them."""
    fields = {"BOOL": "bool", "BYTES": "bytes", "FP32": "fp32", "FP64": "fp64", "INT64": "int64", "UINT64": "uint64"}
    field = fields.get(datatype, "uint" if datatype.startswith("U") else "int")
    x = extremes(datatype)
    tensor = {"name": "x", "datatype": datatype, "shape": x.shape, "contents": {f"{field}_contents": x.tolist()}}
    message = service_pb2.ModelInferRequest(model_name=datatype, inputs=[tensor]).SerializeToString()
    channel = Channel(Address.parse(server.grpc_url, None, None))
    raw = channel.send(channel.request("/inference.GRPCInferenceService/ModelInfer", [message]), 30)
    channel.close()
    assert not service_pb2.ModelInferResponse.FromString(bytes(raw)).raw_output_contents
    with wb.connect(server.grpc_url) as client:
        caller = caller_of(client[datatype])
        y = caller.decode(raw, caller.plain, None).outputs["y"]
    assert (y.dtype, y.tolist()) == (x.dtype, x.tolist())


@pytest.mark.parametrize(("datatype", "value"), [("FP32", np.nan), ("FP64", -np.inf), ("BYTES", b"\xff\xd8")])
def test_what_json_cannot_carry_is_refused_and_goes_over_grpc(server, http, datatype, value):
    with pytest.raises(wb.InputError, match=f"'{datatype}': input 'x': JSON carries only.*gRPC"):
        http[datatype].infer([value])
    with wb.connect(server.grpc_url) as client:
        np.testing.assert_array_equal(client[datatype].infer([value])["y"], np.array([value], DTYPES[datatype]))


def test_an_infinity_that_the_server_writes_as_null_is_not_taken_for_nan(http):
    with pytest.raises(wb.ModelError, match=r"output 'y'.*null.*gRPC"):
        http["inverse"].infer([1, 0, 1, 1])


def test_text_versions(client):
    old, new = client.model("double", "v1.2.0"), client.model("double", "v1.10.0")
    result = old.infer([1, 2, 3, 4], request_id="first")
    assert (result["y"].tolist(), result.version, result.request_id) == ([[2, 4, 6, 8]], "v1.2.0", "first")
    assert (new.version, new.infer([1, 2, 3, 4])["y"][0, 0]) == ("v1.10.0", 102)
    assert pickle.loads(pickle.dumps(old)).infer([1, 2, 3, 4])["y"][0, 0] == 2
    with pytest.raises(wb.NotFoundError, match=r"serves v1.2.0, v1.10.0"):
        client.model("double", "v3")
    with pytest.raises(wb.InputError, match="a version is"):
        client.model("double", "../ready")


def test_map_finds_a_batch_size_that_the_server_takes(client):
    model = client.model("double", "v1.2.0")
    batch_sizes(client)
    np.testing.assert_array_equal(model.map(ROWS)["y"], ROWS * 2)
    sizes = batch_sizes(client)
    assert (max(sizes) in (8, 16), len(sizes) < 70) == (True, True)


def test_map_sends_rows_alone_if_batches_change_the_answers(client):
    assert not client["centre"].map(ROWS[:40])["y"].any()
    assert (client["rows"].map(np.ones((20, 4)))["y"] == 1).all()
    assert (client["rows"].map(ROWS[:40], batch_size=10)["y"] == 10).all()


def test_map_names_the_row_that_is_refused(client):
    rows = ROWS[:40].copy()
    rows[31] = -13
    with pytest.raises(wb.ModelError, match=r"row 31.*unlucky"):
        client["double"].map(rows)


def test_an_open_axis_need_not_count_rows(client):
    model = client["positive"]
    assert model.infer([1, -2, 3])["y"].ravel().tolist() == [1, 3]
    answers = model.map([[1, -2, 3], [4, 5, 6, 7]])["y"]
    assert [row.ravel().tolist() for row in answers] == [[1, 3], [4, 5, 6, 7]]


def test_a_model_that_states_no_tensors(client, url):
    sums = ROWS.sum(1, keepdims=True)
    np.testing.assert_allclose(client["bare"].infer(ROWS[:3])["y"], sums[:3], rtol=1e-6)
    np.testing.assert_allclose(client["bare"].map(ROWS)["y"], sums, rtol=1e-6)
    config = wb.Config.parse(
        'name: "sum" max_batch_size: 50 input {name: "x" data_type: TYPE_FP32 dims: 4}'
        'output {name: "y" data_type: TYPE_FP32 dims: 1}'
    )
    with wb.connect(url, config=config) as configured:
        assert configured["FP64"].inputs[0].datatype == "FP64"
        for model in (client.model("bare", config=config), configured["bare"]):
            batch_sizes(client)
            np.testing.assert_allclose(pickle.loads(pickle.dumps(model)).map(x=ROWS)["y"], sums, rtol=1e-6)
            assert batch_sizes(client) == [50] * 8


def test_verify(client):
    old, new = client.model("double", "v1.2.0"), client.model("double", "v1.10.0")
    assert wb.verify(old, ROWS[:40]).ok
    assert wb.verify(old, lambda x: x * 2, ROWS[:40]).ok
    assert not wb.verify(old, new, ROWS[:40]).ok
    assert not wb.verify(client["centre"], ROWS[:40]).ok


def test_bench(client):
    run = wb.bench(client.model("double", "v1.2.0"), requests=20, batch_size=4, concurrency=2, warmup=0)
    assert (len(run.requests), run.errors, run.server, run.settings["version"]) == (20, 0, {}, "v1.2.0")
    assert "max_batch_size" not in run.settings


def test_compare(server, http):
    with wb.connect(server.grpc_url) as grpc:
        comparison = wb.compare(http["double"], grpc["double"], ROWS[:1], duration=0.2)
    assert (comparison.data, "failed" in comparison.doubt) == ("1 row of your data", False)


def test_what_needs_triton_says_so(client, url, tmp_path):
    model = client["centre"]
    for call in (
        client.statistics,
        lambda: client.load("centre"),
        lambda: client.unload("centre"),
        lambda: client.upload(tmp_path),
        lambda: wb.tune(model, p99_ms=50),
        lambda: model.config,
        lambda: model.infer(ROWS, top_k=1),
        lambda: model.infer(ROWS, priority=1),
        lambda: model.stream(ROWS),
        model.sequence,
    ):
        with pytest.raises(wb.InputError, match=r"needs (a Triton|Triton's \w+) extension"):
            call()
    with wb.connect(url, shared_memory=True) as sharing, pytest.raises(wb.InputError, match="needs a Triton"):
        sharing["centre"]


def test_the_command_line(url):
    def run(*arguments):
        result = CliRunner().invoke(cli.app, [*arguments, "--url", url, "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    assert run("status")["server"]["name"] == "mlserver"
    assert "[[0.5, 0.25, 1.0, 1.0]]" in json.dumps(run("infer", "inverse", "--values", "[[2, 4, 1, 1]]"))
    assert "102.0" in json.dumps(run("infer", "double", "--version", "v1.10.0", "--values", "[[1, 1, 1, 1]]"))
    assert run("bench", "centre", "--requests", "5")
