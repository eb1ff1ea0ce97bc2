"""Loading, unloading and uploading: on one server, behind a load balancer, and on servers unlike the local one."""

import getpass
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import zoo
from conftest import eventually, free_port, program

import workbench as wb
from workbench.wire.grpc import Grpc
from workbench.wire.http import Http

ROW = [1, 2, 3, 4]
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log; user {user};
events {{}}
http {{
  access_log off; proxy_http_version 1.1;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  upstream both_http {{ server 127.0.0.1:{a[0]}; server 127.0.0.1:{b[0]}; }}
  upstream both_grpc {{ server 127.0.0.1:{a[1]}; server 127.0.0.1:{b[1]}; }}
  server {{
    listen 127.0.0.1:{http};
    location /both/ {{ proxy_pass http://both_http/; }}
    location /one/ {{ proxy_pass http://127.0.0.1:{a[0]}/; }}
    location /alike/ {{ proxy_pass http://both_http/; }}
    location = /alike/v2 {{ return 200 '{{"name": "triton", "version": "2.51.0"}}'; }}
  }}
  server {{ listen 127.0.0.1:{grpc} http2; location / {{ grpc_pass grpc://both_grpc; }} }}
}}
"""


def add_scaler(repo, name, factor):
    return zoo.add_python(repo, name, f"def infer(x): return x * {factor}", zoo.X, zoo.Y, max_batch_size=2)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Two servers of one repository, behind nginx. Under /alike they have one name, as NVIDIA's containers do."""
    folder = tmp_path_factory.mktemp("replicas")
    repo = wb.Repository(folder / "models")
    add_scaler(repo, "same", 1)
    add_scaler(repo, "spare", 2)
    repo.add("outer", config=wb.Config.ensemble("outer", [repo["same"]]))
    options = {"models": ["same", "outer"], "arguments": zoo.FAST}
    ports = {"http": free_port(), "grpc": free_port()}
    with wb.serve(repo, **options) as a, wb.serve(repo, **options) as b:
        (folder / "nginx.conf").write_text(NGINX.format(a=a.ports, b=b.ports, user=getpass.getuser(), **ports))
        with (
            subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as nginx,
            wb.connect(a.http_url) as first,
            wb.connect(b.http_url) as second,
        ):
            try:
                eventually((folder / "nginx.pid").exists)
                urls = {path: f"http://127.0.0.1:{ports['http']}/{path}" for path in ("both", "one", "alike")}
                urls["grpc"] = f"grpc://127.0.0.1:{ports['grpc']}"
                yield SimpleNamespace(repo=repo, urls=urls, first=first, second=second, servers=[a, b])
            finally:
                nginx.terminate()


def test_idle_replicas_that_look_alike_keep_no_half_of_a_load(lab):
    with wb.connect(lab.urls["alike"]) as client:
        for change in (lambda: client.load("spare"), lambda: client.upload(lab.repo.path / "spare", "new")):
            with pytest.raises(wb.InputError, match="load balancer"):
                change()
            assert list(lab.first) == list(lab.second) == ["outer", "same"]


@pytest.mark.parametrize("route", ["alike", "both", "grpc"])
def test_behind_a_load_balancer_nothing_is_changed(lab, route):
    before = [server.log.count("loading: ") for server in lab.servers]
    with wb.connect(lab.urls[route]) as client:
        model = client["same"]
        changes = [
            lambda: client.load("same", model.config.replace(max_batch_size=8)),
            lambda: client.load("same"),
            lambda: client.unload("same"),
            lambda: client.upload(lab.repo.path / "spare", "new"),
            lambda: wb.tune(model, p99_ms=50, allow_reload=True),
        ]
        for change in changes:
            with pytest.raises(wb.InputError, match="load balancer"):
                change()
    assert [server.log.count("loading: ") for server in lab.servers] == before
    assert list(lab.first) == list(lab.second) == ["outer", "same"]


def test_one_busy_server_behind_a_proxy_can_be_changed(lab):
    done = threading.Event()

    def traffic():
        while not done.is_set():
            lab.first["same"].infer(ROW)

    thread = threading.Thread(target=traffic)
    thread.start()
    try:
        with wb.connect(lab.urls["one"]) as client:
            assert client.upload(lab.repo.path / "spare", "new").infer(ROW)["y"].sum() == 20
            assert client.load("new", client["new"].config.replace(max_batch_size=3)).config.max_batch_size == 3
            client.unload("new")
            assert not client.ready("new")
    finally:
        done.set()
        thread.join()


def test_a_plain_load_drops_the_config_of_another_process(lab):
    code = "import sys, workbench as wb; c = wb.connect(sys.argv[1]); "
    code += "c.load('same', c['same'].config.replace(max_batch_size=9))"
    subprocess.run([sys.executable, "-c", code, lab.first.url], check=True)
    assert lab.first["same"].config.max_batch_size == 9
    assert lab.first.load("same").config.max_batch_size == 2
    assert lab.first["outer"].infer(ROW)["y"].sum() == 10


def test_a_plain_load_of_a_broken_file_leaves_the_model_serving(lab):
    add_scaler(lab.repo, "fragile", 1)
    lab.first.load("fragile")
    (lab.repo.path / "fragile/config.pbtxt").write_text("max_batch_size: many")
    lab.first.load("fragile", lab.first["fragile"].config.replace(max_batch_size=5))
    with pytest.raises(wb.ModelError, match="did not load"):
        lab.first.load("fragile")
    assert lab.first["fragile"].config.max_batch_size == 5


def test_what_was_uploaded_last_is_what_serves(lab):
    assert lab.second.upload(lab.repo.path / "same", "twice").infer(ROW)["y"].sum() == 10
    config = lab.second["twice"].config
    assert lab.second.upload(lab.repo.path / "spare", "twice").infer(ROW)["y"].sum() == 20
    assert lab.second["twice"].config == config


@pytest.mark.parametrize("route", ["direct", "one"])
def test_an_ensemble_of_uploaded_steps(lab, route, tmp_path):
    step = f"step_{route}"
    config = wb.Config.ensemble("sent", [lab.repo["spare"].replace(name=step)])
    (tmp_path / "1").mkdir()
    config.write(tmp_path)
    with wb.connect(lab.urls.get(route, lab.servers[0].grpc_url)) as client:
        with pytest.raises(wb.ModelError, match=step):
            client.upload(tmp_path, f"sent_{route}")
        client.upload(lab.repo.path / "spare", step)
        assert client.upload(tmp_path, f"sent_{route}").infer(ROW)["y"].sum() == 20
        config.replace(max_batch_size=-1).write(tmp_path, overwrite=True)
        with pytest.raises(wb.ModelError, match="did not load"):
            client.upload(tmp_path, f"sent_{route}")


def test_a_step_too_large_for_a_proxy_leaves_nothing_behind(lab, repo):
    add_scaler(repo, "heavy", 2)
    (repo.path / "heavy/1/weights.bin").write_bytes(bytes(2**21))
    repo.add("large", config=wb.Config.ensemble("large", [repo["heavy"]]))
    with wb.connect(lab.urls["one"]) as client:
        with pytest.raises(wb.ModelError, match=r"'large' was not uploaded: model 'heavy'.*413"):
            client.upload(repo.path / "large")
        assert not {"heavy", "large"} & client.ready_models()


def test_loading_an_ensemble_keeps_a_step_that_was_uploaded_over_the_repositorys(lab, tmp_path):
    shutil.copytree(lab.repo.path / "spare", tmp_path / "same")
    lab.second.upload(tmp_path / "same")
    assert lab.second.load("outer").infer(ROW)["y"].sum() == 20


@pytest.mark.parametrize(
    ("wire", "newer", "refused"),
    [
        (Http, lambda answer: answer["config"].update(future_limit=4), True),
        (Http, lambda answer: answer["config"]["input"][0].update(format="FORMAT_FUTURE"), True),
        (Grpc, lambda answer: answer.update(unknown_fields=True), True),
        (Http, lambda answer: answer["config"]["dynamic_batching"].update(future_limit=0, future_list=[]), False),
    ],
)
def test_settings_newer_than_our_protobuf_are_never_dropped(lab, wire, newer, refused, monkeypatch):
    ask = wire.ask

    def ask_a_newer_server(transport, method, *arguments, **fields):
        answer = ask(transport, method, *arguments, **fields)
        if method == "ModelConfig":
            newer(answer)
        return answer

    monkeypatch.setattr(wire, "ask", ask_a_newer_server)
    with wb.connect(lab.servers[0].http_url if wire is Http else lab.servers[0].grpc_url) as client:
        larger = client["same"].config.replace(max_batch_size=6)
        if refused:
            for change in (lambda: client.load("same", larger), lambda: wb.tune(client["same"], p99_ms=50)):
                with pytest.raises(wb.ConfigError, match=r"'same'.*upgrade tritonclient"):
                    change()
            assert client["same"].config.max_batch_size == 2
        else:
            assert client.load("same", larger).config.max_batch_size == 6


def test_versions_that_are_not_numbers():
    versions = ["v1.10.0", "10", None, "v1.2.0", "9"]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer({"name": "mlserver", "version": "1.7"} if self.path == "/v2" else {})

        def do_POST(self):
            self.answer([{"name": "iris", "version": version, "state": "READY"} for version in versions])

        def answer(self, content):
            body = json.dumps(content).encode()
            self.send_response(200)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.02,)).start()
        try:
            with wb.connect(f"http://127.0.0.1:{other.server_port}") as client:
                assert client.models()["version"].tolist() == ["", "9", "10", "v1.2.0", "v1.10.0"]
                assert "v1.2.0" in repr(client)
        finally:
            other.shutdown()


def test_a_folder_to_upload_is_on_this_machine(lab):
    with pytest.raises(wb.FileError, match="s3:// URL"):
        lab.first.upload("s3://bucket/models/same")
