"""JupyterLab in headless Chromium."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
from conftest import eventually, free_port, program
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def jupyterlab(folder):
    """A page, a function that opens a notebook of `folder` in it, and the server's process."""
    port, token = free_port(), secrets.token_hex(16)
    flags = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--IdentityProvider.token={token}",
        "--expose-app-in-browser",
    ]
    flags += [
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    private = {f"JUPYTER_{name}_DIR": str(folder / f".{name}") for name in ("CONFIG", "DATA", "RUNTIME")}
    lab = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *flags], cwd=folder, env=os.environ | private, stderr=subprocess.DEVNULL
    )
    try:
        eventually(lambda: any(c.status == "LISTEN" for c in psutil.Process(lab.pid).net_connections()), 60)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=program("chromium")).new_page(
                viewport={"width": 1300, "height": 6000}
            )
            page.set_default_timeout(90_000)

            def visit(name):
                page.goto(f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}&reset")
                page.wait_for_function(
                    "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
                )

            yield page, visit, psutil.Process(lab.pid)
    finally:
        lab.terminate()
        lab.wait()


def command(page, name):
    page.evaluate(f"() => {{ window.jupyterapp.commands.execute('{name}') }}")


def test_run_the_tour_interrupt_a_benchmark_and_restart(tmp_path):
    shutil.copy(ROOT / "notebooks/01_tour.ipynb", tmp_path)
    with jupyterlab(tmp_path) as (page, visit, lab):
        outputs = page.locator(".jp-OutputArea-output")

        def shows(text):
            expect(outputs.filter(has_text=text).last).to_be_visible(timeout=90_000)

        def run_new_cell(source):
            page.evaluate(
                """source => {
                    const notebook = window.jupyterapp.shell.currentWidget.content
                    notebook.model.sharedModel.addCell({cell_type: "code", source})
                    notebook.activeCellIndex = notebook.widgets.length - 1
                }""",
                source,
            )
            command(page, "notebook:run-cell")

        def servers():
            return [child for child in lab.children(recursive=True) if child.name() == "tritonserver"]

        visit("01_tour.ipynb")
        command(page, "notebook:clear-all-cell-outputs")
        expect(outputs).to_have_count(0)
        command(page, "notebook:run-all-cells")
        shows("Run of lenet")
        run_new_cell("wb.bench(lenet, images, concurrency=2, duration=600)")
        shows("requests/s")  # the progress bar
        command(page, "notebook:interrupt-kernel")
        shows("The run was interrupted")
        run_new_cell("f'still {lenet.infer(images[0])[\"logits\"].argmax()}'")
        shows("still 4")
        assert page.locator(".jp-OutputArea-output img").count() >= 3
        assert "Traceback" not in " ".join(outputs.all_inner_texts())

        (server,) = servers()
        page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        eventually(lambda: not server.is_running())
        command(page, "notebook:run-cell")
        shows("NameError")
