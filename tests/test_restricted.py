"""A Triton that keeps some of its APIs for holders of a header."""

import contextlib

import numpy as np
import pytest
import zoo
from typer.testing import CliRunner

import workbench as wb
from workbench import cli

ROWS = np.arange(20, 820, dtype=np.float32).reshape(-1, 4)
MANAGEMENT = "model-config,statistics,model-repository,shared-memory"


@contextlib.contextmanager
def serve(repository, apis, models):
    flags = [f"--http-restricted-api={apis}:key=open", f"--grpc-restricted-protocol={apis}:key=open"]
    with wb.serve(repository, models=models, arguments=[*zoo.FAST, *flags]) as running:
        yield running


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """One of its own, since serving a repository again would replace the server of the other tests."""
    return zoo.build(tmp_path_factory.mktemp("restricted"))


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository, MANAGEMENT, ["double", "count", "total", "tokens"]) as running:
        yield running


@pytest.fixture(scope="module")
def closed_server(repository):
    with serve(repository, f"{MANAGEMENT},health,metadata", ["double", "count"]) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def closed_url(request, closed_server):
    return getattr(closed_server, f"{request.param}_url")


def header(url):
    return {"key" if url.startswith("http") else "triton-grpc-protocol-key": "open"}


def test_a_model_works_from_its_metadata(client):
    model = client["double"]
    assert model.infer([1, 2, np.nan, np.inf])["y"].tobytes() == np.float32([2, 4, np.nan, np.inf]).tobytes()
    assert model.infer([1, 2, 4, 3], top_k=1)["y"].item().endswith(b":2:c")
    np.testing.assert_array_equal(model.map(ROWS)["y"], ROWS * 2)
    assert wb.verify(model, ROWS).ok
    run = wb.bench(model, ROWS, requests=10, warmup=0)
    assert (len(run.requests), run.errors, run.server) == (10, 0, {})
    with pytest.raises(wb.ModelError, match="batch-size must be <= 8"):
        model.infer(ROWS)


def test_rows_of_different_lengths(client):
    ids = [[n] * (1 + n % 3) for n in range(60)]
    result = client["tokens"].map(ids=ids, mask=[[1] * len(row) for row in ids], outputs="total")
    assert result["total"].ravel().tolist() == [sum(row) for row in ids]


def test_streams_and_sequences_need_no_config(client):
    assert [reply["i"].item() for reply in client["count"].stream(3)] == [0, 1, 2]
    with client["total"].sequence() as seq:
        assert [seq.infer(n)["sum"].item() for n in (1, 2, 3)] == [1, 3, 6]


def test_what_is_restricted_names_the_header(client):
    (name,) = header(client.url)
    for call in (client.models, client.statistics, lambda: client.load("add"), lambda: client["double"].config):
        with pytest.raises(wb.WorkbenchError, match=f"restricts this call.*headers=.*'{name}'") as caught:
            call()
        assert not isinstance(caught.value, wb.UnavailableError)
    with pytest.raises(wb.NotFoundError, match="dubble"):
        client["dubble"]


def test_status_shows_what_it_may(url):
    result = CliRunner().invoke(cli.app, ["status", url], catch_exceptions=False)
    assert (result.exit_code, "is ready" in result.stdout, "models are not listed" in result.stdout) == (0, True, True)


def test_with_metadata_and_health_restricted_a_config_is_enough(closed_url, repository):
    with wb.connect(closed_url, config=repository["double"]) as client:
        assert "restricted" in repr(client)
        for call in (client.live, client.ready, client.metadata):
            with pytest.raises(wb.ConnectError, match="restricts this call"):
                call()
        np.testing.assert_array_equal(client["double"].map(ROWS)["y"], ROWS * 2)
        run = wb.bench(client.model("count", config=repository["count"]), [[2]], requests=3, warmup=0)
        assert run.requests["replies"].tolist() == [2, 2, 2]
    with wb.connect(closed_url) as client, pytest.raises(wb.ConnectError, match=r"'double'.*headers=.*config="):
        client["double"]


def test_the_header_opens_everything(closed_url):
    with wb.connect(closed_url, headers=header(closed_url)) as client:
        assert (client.live(), client.ready_models()) == (True, {"double", "count"})
        assert client["double"].config.max_batch_size == 8
        assert wb.bench(client["double"], ROWS, requests=10, warmup=0).server["batch_size"] == 1
