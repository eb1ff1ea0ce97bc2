"""The notebooks, the demo and `make lab` on a machine where Triton cannot run."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

pytestmark = pytest.mark.usefixtures("own_triton")

ROOT = Path(__file__).parents[1]
# Libraries that load compiled code by the platform's name are imported first.
AS_MACOS = """
import subprocess, sys, sysconfig
import huggingface_hub.file_download, matplotlib.pyplot, onnxruntime, platformdirs, urllib.request
{imports}
sysconfig.get_config_vars()
sys.platform = "darwin"
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize("file", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_runs_to_its_end_on_macos(file, tmp_path, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")
    notebook = nbformat.read(file, 4)
    source = "\n".join(cell.source for cell in notebook.cells)
    imports = "import torch, transformers.pipelines" if "hf://" in source or "lenet.pt" in source else ""
    no_server = "import psutil\nassert not any('triton' in p.name() for p in psutil.Process().children(recursive=True))"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(AS_MACOS.format(imports=imports)))
    notebook.cells.append(nbformat.v4.new_code_cell(f"sys.platform = 'linux'\n{no_server}"))
    nbclient.execute(notebook, cwd=tmp_path)

    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        kinds = [output.output_type for output in cell.outputs]
        assert ("error" in kinds) == ("raises-exception" in cell.metadata.get("tags", ())), cell.source
        if cell.source.startswith("%%needs_triton"):
            assert "needs a Triton server" in cell.outputs[0].text


def test_the_demo_runs_to_its_end_on_macos(tmp_path):
    script = AS_MACOS.format(imports="from workbench.cli import main") + "main()"
    done = subprocess.run([sys.executable, "-c", script, "demo", "--out", tmp_path, "--json"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    figures = json.loads(done.stdout)
    assert (figures["accuracy"], figures["sentences"]) == (0.992, 40)
    assert len(list(tmp_path.glob("*.png"))) == 7


@pytest.mark.parametrize("has_uv", [True, False])
def test_make_asks_uv_for_a_python_where_there_is_no_conda_and_no_recent_one(tmp_path, has_uv):
    for name in ("python3", "uv") if has_uv else ("python3",):
        (tmp_path / name).write_text("#!/bin/sh\nexit 1\n")  # as an old Python answers when asked for its version
        (tmp_path / name).chmod(0o755)
    command = [shutil.which("make"), "--dry-run", "--always-make", "env"]
    planned = subprocess.run(
        command, cwd=ROOT, env={"PATH": os.fspath(tmp_path)}, capture_output=True, text=True
    ).stdout
    assert "venv --seed --python 3.12 .venv" in planned
    assert ("install --quiet uv" in planned) != has_uv
