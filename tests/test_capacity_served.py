"""`capacity` and its command on a real Triton. The limits are loose, so that a busy machine keeps them."""

import json
import math

import pytest
import zoo
from typer.testing import CliRunner

import workbench as wb
from workbench.cli import app


def test_an_ensemble_is_measured_and_keeps_its_config(http):
    model = http["chain"]
    before = model.config
    need = wb.capacity(model, [[1, 2, 3, 4]], p99_ms=20_000, rate=1e6, budget=6)
    assert need.runs[-1].server["steps"].keys() == {"add", "double"}
    assert not any(run.errors for run in need.runs)
    assert 0 < need.estimate <= max(run.throughput for run in need.runs)
    model.refresh()
    assert model.config == before


def test_a_response_cache_gives_no_figure(repo):
    zoo.add_python(repo, "cached", zoo.DOUBLE, zoo.X, zoo.Y, response_cache={"enable": True})
    arguments = [*zoo.FAST, "--cache-config=local,size=1048576"]
    with wb.serve(repo, arguments=arguments) as server, wb.connect(server.http_url) as client:
        need = wb.capacity(client["cached"], [[1, 2, 3, 4]], p99_ms=5000, rate=100)
    assert (math.isnan(need.rate), need.replicas) == (True, None)
    assert "turn response_cache off" in repr(need)


def test_the_command_fails_if_no_rate_will_do(server):
    arguments = ["capacity", "double", "--url", server.http_url, "--p99-ms=0.001", "--rate=100", "--json"]
    result = CliRunner().invoke(app, arguments)
    answer = json.loads(result.stdout)
    assert (result.exit_code, answer["rate"], answer["replicas"], answer["runs"][0]["step"]) == (1, 0, None, "alone")
    with pytest.raises(wb.InputError, match="--p99-ms 100"):
        CliRunner().invoke(app, ["capacity", "double"], catch_exceptions=False)
