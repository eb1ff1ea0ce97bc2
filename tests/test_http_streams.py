"""Streams over HTTP, through Triton's generate_stream."""

import contextlib
import getpass
import json
import socketserver
import subprocess
import threading

import numpy as np
import pytest
import zoo
from conftest import after, eventually, free_port, interrupt, program

import workbench as wb
from workbench.tensors import DTYPES

CARRIED = [name for name in DTYPES if name not in ("FP16", "BF16")]
ECHO = """
    import triton_python_backend_utils as pb
    class TritonPythonModel:
        def execute(self, requests):
            for request in requests:
                tensors = [pb.Tensor(tensor.name().lower(), tensor.as_numpy()) for tensor in request.inputs()]
                sender = request.get_response_sender()
                sender.send(pb.InferenceResponse(tensors), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
GATED = """
    def infer(path):
        if not path.item():
            raise ValueError("no path")
        yield np.array([0])
        deadline = time.monotonic() + 60
        while not os.path.exists(path.item()) and time.monotonic() < deadline:
            time.sleep(0.01)
        yield np.array([1])
"""
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log; user {user};
events {{}}
http {{
  access_log off; gzip on; gzip_types *; gzip_min_length 0;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{
    listen 127.0.0.1:{port};
    location /direct/ {{ proxy_pass {url}/; proxy_http_version 1.1; proxy_buffering off; }}
    location /buffered/ {{ proxy_pass {url}/; proxy_http_version 1.1; }}
    location /old/ {{ proxy_pass {url}/; proxy_http_version 1.0; }}
    location /inference/ {{ return 403; }}
    location ~ ^/inference(/v2/models/\\w+/(infer|generate_stream))$ {{ proxy_pass {url}$1; proxy_http_version 1.1; }}
  }}
}}
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repo = wb.Repository(tmp_path_factory.mktemp("streams") / "models")
    streaming = {"max_batch_size": 0, "decoupled": True}
    one = ("INT32", [1])
    inputs = {name: (name, [-1], {"optional": True}) for name in CARRIED}
    inputs |= {"GRID": ("INT32", [-1, -1], {"optional": True}), "PAIRS": ("INT32", [-1, 2], {"optional": True})}
    outputs = {name.lower(): (name, [-1]) for name in CARRIED} | {"pairs": ("INT32", [-1, 2])}
    zoo.add_python(repo, "echo", ECHO, inputs, outputs, **streaming)
    zoo.add_python(repo, "tokens", ECHO, {"IDS": ("INT32", [-1])}, {"ids": ("INT32", [-1])}, decoupled=True)
    zoo.add_python(repo, "count", zoo.COUNT, {"n": one}, {"i": one}, **streaming)
    zoo.add_python(repo, "gated", GATED, {"path": (str, [1])}, {"i": one}, instances=1, **streaming)
    zoo.add_python(repo, "about", zoo.ABOUT, zoo.X, {"json": (str, [1])})
    return repo


@pytest.fixture(scope="module")
def server(repository):
    with wb.serve(repository, arguments=zoo.FAST) as running:
        yield running


@pytest.fixture(scope="module")
def proxy(server, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    (folder / "nginx.conf").write_text(NGINX.format(port=port, url=server.http_url, user=getpass.getuser()))
    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as nginx:
        try:
            eventually((folder / "nginx.pid").exists)
            yield f"http://127.0.0.1:{port}"
        finally:
            nginx.terminate()


def counted(replies):
    return [reply["i"].item() for reply in replies]


def test_values_come_back_unchanged(http):
    random = np.random.default_rng(0)
    sent = {
        name: np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        for name, dtype in DTYPES.items()
        if dtype.kind in "iu"
    }
    floats = np.frombuffer(random.bytes(40_000), np.float32)
    sent["FP32"] = np.array([*floats[np.isfinite(floats)], np.nan, np.inf, -np.inf, -0.0, 1e-45], np.float32)
    sent["FP64"] = np.array([0.1, -2.5e-7, 1e22, 0.123456789012345])
    sent["BOOL"] = np.array([True])
    sent["BYTES"] = np.array([b"", "é\n\ndata: 😀".encode(), b"a\0b", b"\xf0\x9f", bytes(range(256))], object)
    sent["PAIRS"] = np.arange(6, dtype=np.int32).reshape(3, 2)
    (reply,) = http["echo"].stream(sent)
    for name, array in sent.items():
        np.testing.assert_array_equal(reply[name.lower()], array, strict=True)
    assert np.signbit(reply["fp32"][-2])


def test_the_batch_axis_and_options(http):
    (reply,) = http["tokens"].stream([5, 6, 7])
    assert (reply["ids"].tolist(), reply.version) == ([[5, 6, 7]], "1")
    (reply,) = http["echo"].stream({"INT8": [1], "BOOL": [True]}, outputs="bool")
    assert (list(reply), reply.parameters) == (["bool"], {})
    parameters = {"temperature": 0.7, "stop": "é", "n": 2, "greedy": False}
    (reply,) = http["about"].stream([1, 2, 3, 4], parameters=parameters, request_id="first")
    assert reply.request_id == "first"
    assert parameters.items() <= json.loads(reply["json"].item())[1].items()


@pytest.mark.parametrize(
    ("name", "inputs", "options", "message"),
    [
        ("echo", {"GRID": [[1, 2], [3, 4]]}, {}, r"shape \[2, 2\] of input 'GRID'.*\[1, 4\]"),
        ("echo", {"FP64": [0.1 + 0.2]}, {}, "all digits of 0.30000000000000004 in input 'FP64'"),
        ("echo", {"INT8": np.zeros(0, np.int8)}, {}, "empty"),
        ("echo", {"INT8": [1]}, {"parameters": {"BOOL": True}}, "parameter 'BOOL'"),
        ("echo", {"INT8": [1]}, {"parameters": {"seed": 2**63}}, "parameter 'seed'"),
        ("echo", {"INT8": [1]}, {"parameters": {"sequence_id": 1}}, "a sequence"),
        ("echo", {"INT8": [1]}, {"priority": 1}, "priority"),
        ("echo", {"INT8": [1]}, {"top_k": 1}, "top_k"),
    ],
)
def test_what_the_route_cannot_carry_is_refused(http, name, inputs, options, message):
    with pytest.raises(wb.InputError, match=f"'{name}'.*{message}.*grpc://"):
        http[name].stream(inputs, **options)


@pytest.mark.parametrize("output", ["TYPE_FP16 dims: 1", "TYPE_INT32 dims: [-1, -1]"])
def test_an_output_that_it_cannot_carry_is_refused(proxy, output):
    config = wb.Config.parse(
        f'input {{name: "n" data_type: TYPE_INT32 dims: 1}} output {{name: "i" data_type: {output}}}'
        "model_transaction_policy {decoupled: true}"
    )
    with wb.connect(f"{proxy}/inference") as client, pytest.raises(wb.InputError, match=r"output 'i'.*grpc://"):
        client.model("count", config=config).stream(1)


@pytest.mark.parametrize("path", ["", "/direct"])
def test_a_reply_arrives_before_the_next_is_made(server, proxy, path, tmp_path):
    with wb.connect(proxy + path if path else server.http_url, compression="gzip") as client:
        replies = client["gated"].stream(str(tmp_path / "go"), timeout=30)
        assert next(replies)["i"].item() == 0
        (tmp_path / "go").touch()
        assert counted(replies) == [1]


@pytest.mark.parametrize("path", ["/direct", "/buffered", "/old", "/inference"])
def test_behind_nginx(proxy, repository, path):
    with wb.connect(proxy + path, config=repository["count"]) as client:
        model = client["count"]
        assert (counted(model.stream(5)), counted(model.stream(0))) == ([0, 1, 2, 3, 4], [])
        with pytest.raises(wb.ModelError, match="counted backwards"):
            list(model.stream(-2))
        run = wb.bench(model, [[3]], requests=8, concurrency=4, warmup=0)
        assert (run.errors, run.requests["replies"].tolist()) == (0, [3] * 8)


def test_a_gateway_that_passes_only_inference_gets_json_tensors(proxy, repository):
    with wb.connect(f"{proxy}/inference") as client:
        model = client.model("about", config=repository["about"])
        assert json.loads(model.infer([1, 2, 3, 4])["json"].item())[2:5] == ["x", "FP32", [1, 4]]


def test_an_error_before_the_first_reply(http):
    with pytest.raises(wb.ModelError, match=r"'gated'.*no path"):
        list(http["gated"].stream(""))


@pytest.mark.parametrize("ending", ["deadline", "interrupt", "close"])
def test_a_stream_that_is_given_up_leaves_the_client_usable(http, tmp_path, ending):
    replies = http["gated"].stream(str(tmp_path / "go"), timeout=0.3 if ending == "deadline" else 60)
    if ending == "deadline":
        with pytest.raises(wb.DeadlineError):
            list(replies)
    elif ending == "interrupt":
        next(replies)
        with pytest.raises(KeyboardInterrupt), after(0.05, interrupt):
            list(replies)
    else:
        next(replies)
        replies.close()
    (tmp_path / "go").touch()
    assert counted(http["gated"].stream(str(tmp_path / "go"))) == [0, 1]


EVENT = b'data: {"model_name":"count","model_version":"1","i":7}\n\n'
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"


def chunked(*chunks):
    return HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(b"%x\r\n%b\r\n" % (len(c), c) for c in chunks)


@contextlib.contextmanager
def answering(answer):
    """A server that has only the streaming route, and hangs up after each answer."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            line = self.rfile.readline()
            fields = dict(field.lower().split(b":", 1) for field in iter(self.rfile.readline, b"\r\n"))
            self.rfile.read(int(fields[b"content-length"]))
            absent = b"HTTP/1.1 404 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
            self.wfile.write(answer if b"generate_stream" in line else absent)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            with wb.connect(f"http://127.0.0.1:{listener.server_address[1]}") as client:
                yield client
        finally:
            listener.shutdown()


@pytest.mark.parametrize(
    ("answer", "before", "kind", "message"),
    [
        (chunked(EVENT), [7], wb.UnavailableError, "cut"),
        (HEAD + b"\r\n" + EVENT, [7], wb.UnavailableError, "cut"),
        (HEAD + b"Content-Length: 999\r\n\r\n" + EVENT, [7], wb.UnavailableError, "cut"),
        (chunked(EVENT, EVENT[:20], b""), [7], wb.FormatError, "middle of a reply"),
        (chunked(EVENT, b"data: [1\n\n", b""), [7], wb.FormatError, "not a reply"),
        (chunked(EVENT.replace(b"7", b"7.5"), b""), [], wb.FormatError, "output 'i'.*INT32"),
        (chunked(EVENT.replace(b"7", b"[7,8]"), b""), [], wb.ModelError, "output 'i'.*2 value"),
        (b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 0\r\n\r\n", [], wb.FormatError, "text/html"),
    ],
)
def test_a_damaged_stream_never_ends_well(repository, answer, before, kind, message):
    values = []
    with answering(answer) as client, pytest.raises(kind, match=message):
        for reply in client.model("count", config=repository["count"]).stream(1):
            values.append(reply["i"].item())
    assert values == before
