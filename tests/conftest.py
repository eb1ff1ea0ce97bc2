import contextlib
import os
import shutil
import signal
import socket
import sysconfig
import threading
import time

import hypothesis
import matplotlib
import pytest
import zoo

import workbench as wb

matplotlib.use("agg")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job started in the background inherits "ignore"
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")
for variable in ("WORKBENCH_URL", "WORKBENCH_TOKEN"):
    os.environ.pop(variable, None)

INSTALLED = bool(os.environ.get("WORKBENCH_TRITON"))  # whether the tests run on a Triton with NVIDIA's own backends


def pytest_collection_modifyitems(config, items):
    if INSTALLED:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("own_triton")])
        items[:] = [item for item in items if not item.get_closest_marker("own_triton")]


@pytest.fixture
def own_triton(monkeypatch):
    """Makes `wb.serve` start the workbench's own Triton, in this process and its children."""
    monkeypatch.delenv("WORKBENCH_TRITON", raising=False)


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    return zoo.build(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def server(repository):
    with wb.serve(repository, arguments=zoo.FAST) as running:
        yield running


@pytest.fixture(params=["http", "grpc"])
def url(request, server):
    return getattr(server, f"{request.param}_url")


@pytest.fixture
def client(url):
    with wb.connect(url) as connected:
        yield connected


@pytest.fixture
def http(server):
    with wb.connect(server.http_url) as connected:
        yield connected


@pytest.fixture(scope="session")
def examples():
    with wb.examples.connect() as connected:
        yield connected


@pytest.fixture
def repo(tmp_path):
    return wb.Repository(tmp_path / "models")


def program(name):
    """A program that `make test` installs where it can. In CI, a missing one is a failure."""
    found = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/sbin"]))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def after(seconds, action):
    """Run `action` on a timer while the block runs."""
    timer = threading.Timer(seconds, action)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def interrupt():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.fixture(scope="session")
def paddles(tmp_path_factory):
    import frameworks

    folder = tmp_path_factory.mktemp("paddle")
    return {suffix: frameworks.paddle_files(folder / suffix, suffix == "json") for suffix in ("json", "pdmodel")}
