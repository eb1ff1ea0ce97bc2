"""The manual's examples run, and the notebooks notice a wrong model."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import onnx
import pytest

import workbench as wb

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code(page):
    """Python blocks, but for those after a `<!-- needs ... -->` comment, which need someone's own server."""
    return re.findall(r"(?<!-->\n)^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "data", "data")
    names = {}
    for block in code(page):
        if file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        else:
            exec(compile(block, page.name, "exec"), names)
    plt.close("all")
    assert names["wb"] is wb


def test_links_lead_somewhere_and_the_reference_is_whole():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    reference = (ROOT / "docs/api.md").read_text()
    names = [*wb._HOMES, *wb.plot.__all__, *(name for name in dir(wb) if name.endswith("Error"))]
    assert [name for name in names if not re.search(rf"\b{name}\b", reference)] == []


def test_notebooks_hold_no_paths_of_the_machine_that_ran_them():
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        assert not re.search(r"[ '\"](/tmp|/home|/root|/Users|\S*site-packages)/", notebook.read_text()), notebook.name


def test_a_wrong_answer_fails_a_notebook(tmp_path):
    shutil.copytree(wb.examples.repository(), tmp_path / "models")
    graph = onnx.load(file := tmp_path / "models/lenet/1/model.onnx")
    bias = next(tensor for tensor in graph.graph.initializer if tensor.name == "fc3.bias")
    bias.raw_data = np.float32(50).tobytes() + bias.raw_data[4:]  # everything is now a 0
    onnx.save(graph, file)
    with wb.serve(tmp_path / "models") as server:
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--nbval",
            "--nbval-current-env",
            "-x",
            "--nbval-sanitize-with",
            "tests/nbval.cfg",
            "notebooks/04_lenet.ipynb",
        ]
        done = subprocess.run(
            command, cwd=ROOT, env=os.environ | {"WORKBENCH_URL": server.http_url}, capture_output=True, text=True
        )
    assert "AssertionError" in done.stdout
    assert re.search(r"1 failed, \d+ passed", done.stdout)
