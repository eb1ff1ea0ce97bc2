"""Python models written with Triton's own API, on the local Triton."""

import multiprocessing
import os
import textwrap

import pytest
import zoo
from conftest import eventually

import workbench as wb

TENSORS = 'input { name: "x" data_type: TYPE_INT32 dims: [1] } output { name: "y" data_type: TYPE_INT32 dims: [1] }'
PYTHON = f'backend: "python" {TENSORS}'
TALKS = """
    class TritonPythonModel:
        def execute(self, requests):
            with open(os.path.join(os.path.dirname(__file__), "word.txt")) as file:
                word = file.read()
            print("heard", word)
            length = np.array([len(word) // int(requests[0].inputs()[0].as_numpy()[0])], "i4")
            return [pb.InferenceResponse([pb.Tensor("y", length)])]
"""
MANY = """
    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            reply = pb.InferenceResponse([pb.Tensor("y", requests[0].inputs()[0].as_numpy())])
            for _ in range(3):
                sender.send(pb.InferenceResponse(reply.output_tensors()))
            sender.send(reply, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
CALLS = """
    class TritonPythonModel:
        async def execute(self, requests):
            call = pb.InferenceRequest(model_name="many", inputs=requests[0].inputs(), requested_output_names=["y"])
            way = requests[0].inputs()[0].as_numpy()[0]
            replies = await call.async_exec(decoupled=True) if way == 1 else call.exec(decoupled=True)
            if way == 2:  # to the last reply, and no further
                replies = [next(replies) for _ in range(4)]
            total = sum(tensor.as_numpy() for reply in replies for tensor in reply.output_tensors())
            return [pb.InferenceResponse([pb.Tensor("y", total)])]
"""


def write(folder, config, sources):
    """A model folder. `sources` are by version; None leaves the version without its file."""
    for version, source in sources.items():
        (folder / str(version)).mkdir(parents=True)
        if source is not None:
            imports = "import os\nimport numpy as np\nimport triton_python_backend_utils as pb\n"
            (folder / str(version) / "model.py").write_text(imports + textwrap.dedent(source))
    (folder / "config.pbtxt").write_text(config)


def ensemble(step):
    maps = 'input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    steps = f"step {{ model_name: '{step}' model_version: -1 {maps} }}"
    return f"{TENSORS} platform: 'ensemble' ensemble_scheduling {{ {steps} }}"


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    root = tmp_path_factory.mktemp("own")
    write(root / "talks", PYTHON, {1: TALKS})
    (root / "talks/1/word.txt").write_text("naïve", "utf-8")
    write(root / "two words", ensemble("talks"), {1: None})
    write(root / "many", PYTHON + " model_transaction_policy { decoupled: true }", {1: MANY})
    write(root / "calls", PYTHON, {1: CALLS})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LANG", "C")
        patch.setenv("LC_ALL", "C")
        server = wb.serve(root, arguments=zoo.FAST)
    with server, wb.connect(server.grpc_url, timeout=20) as client:
        yield client


def test_a_model_reads_utf8_and_its_prints_reach_the_live_log(own):
    assert own["talks"].infer([1])["y"].item() == 5
    assert "heard naïve\n" in own.server.log


@pytest.mark.parametrize("name", ["talks", "two words"])
def test_an_exception_names_the_step_and_the_authors_file_and_line(own, name):
    with pytest.raises(wb.ModelError, match=r"'talks.*ZeroDivisionError") as caught:
        own[name].infer([0])
    assert f"{own.server.repository}/talks/1/model.py(10)" in str(caught.value)
    assert str(own.server._home) not in str(caught.value)


@pytest.mark.own_triton("a stock stub hangs on this, and only ours is patched")
def test_a_model_can_call_a_decoupled_one_and_be_unloaded(own):
    model = own["calls"]
    for way in [1, 2, 3] * 100:
        assert model.infer([way])["y"].item() == 4 * way
    own.unload("calls", timeout=20)
    own.unload("many", timeout=20)
    assert not own.ready("calls")


@pytest.mark.parametrize(
    ("name", "config", "sources", "lacking"),
    [
        ("line", f'{TENSORS} backend: "python"', {1: None}, "line/1/model.py"),
        ("quotes", f"backend : 'python' {TENSORS}", {1: None}, "quotes/1/model.py"),
        ("guessed", TENSORS, {1: TALKS, 2: None}, "guessed/2/model.py"),
        ("suffix.python", TENSORS, {1: None}, "suffix.python/1/model.py"),
        ("all", PYTHON + " version_policy { all {} }", {1: None, 2: TALKS}, "all/1/model.py"),
        ("named", PYTHON + " default_model_filename: 'main.py'", {1: TALKS}, "named/1/main.py"),
    ],
)
def test_a_missing_python_file_is_named_however_the_config_is_spelt(own, name, config, sources, lacking):
    write(own.server.repository / name, config, sources)
    write(own.server.repository / f"around_{name}", ensemble(name), {1: None})
    for model in (name, f"around_{name}"):
        with pytest.raises(wb.ModelError, match=f"there is no .*/{lacking}"):
            own.load(model, timeout=10)


def test_a_version_that_is_not_served_needs_no_file(own):
    config = f'backend: "python"\n{TENSORS} version_policy {{ specific {{ versions: 1 }} }}'
    write(own.server.repository / "first", config, {1: TALKS, 2: None})
    own.load("first")
    assert own.ready("first")


def test_the_server_knows_which_models_have_crashed(own):
    write(own.server.repository / "dies", PYTHON, {1: "class TritonPythonModel:\n def execute(self, _): os._exit(1)"})
    for name, model in {"sent": own.upload(own.server.repository / "dies", "sent"), "dies": own.load("dies")}.items():
        assert not own.server.has_crashed(name)
        with pytest.raises(wb.ModelError):
            model.infer([1])
        assert own.server.has_crashed(name)
        own.unload(name, timeout=20)
        assert not own.ready(name)
    assert not own.server.has_crashed("talks")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_sees_its_parents_server_and_never_stops_it(tmp_path):
    def child():
        with server:
            seen = server.running and wb.connect(server.http_url).server is server
        pipe.send(seen and server.running)
        eventually(lambda: not server.running)
        os._exit(0)

    context = multiprocessing.get_context("fork")
    answers, pipe = context.Pipe()
    with wb.serve(tmp_path) as server:
        process = context.Process(target=child, daemon=True)
        process.start()
        assert answers.poll(30)
        assert answers.recv()
        with wb.connect(server.http_url) as client:
            assert client.live()
    process.join(30)
    assert process.exitcode == 0
