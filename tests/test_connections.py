"""Addresses, TLS and proxies, with nginx in front of the real server."""

import getpass
import pickle
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import eventually, free_port, program

import workbench as wb

TOKEN = "s3cret-t0ken"
ROW = [1, 2, 3, 4]
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log; user {user};
events {{}}
http {{
  access_log off; client_max_body_size 8m; keepalive_requests 20;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  ssl_certificate cert.pem; ssl_certificate_key key.pem; ssl_client_certificate cert.pem;
  server {{
    listen 127.0.0.1:{https} ssl;
    location /team/v1/ {{ proxy_pass {http_url}/; }}
    location /chunked/ {{ proxy_pass {http_url}/; sub_filter_types *; sub_filter "no such text" ""; }}
    location /private/ {{
      if ($http_authorization != "Bearer {token}") {{ return 401 "<b>Who is $http_authorization?</b>"; }}
      proxy_pass {http_url}/;
    }}
    location /down/ {{ return 502; }}
    location /login/ {{ return 200 "<html>Please sign in</html>"; }}
    location /moved/ {{ return 301 /team/v1/; }}
  }}
  server {{ listen 127.0.0.1:{mutual} ssl; ssl_verify_client on; location / {{ proxy_pass {http_url}; }} }}
  server {{
    listen 127.0.0.1:{grpcs} ssl http2; ssl_verify_client on; keepalive_requests 100; http2_max_concurrent_streams 8;
    location / {{ if ($http_authorization != "Bearer {token}") {{ return 401; }} grpc_pass {grpc_url}; }}
  }}
}}
"""


@pytest.fixture(scope="module")
def proxy(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    ports = {name: free_port() for name in ("https", "mutual", "grpcs")}
    urls = {"http_url": server.http_url, "grpc_url": server.grpc_url}
    (folder / "nginx.conf").write_text(NGINX.format(**ports, **urls, token=TOKEN, user=getpass.getuser()))
    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]) as nginx:
        try:
            eventually((folder / "nginx.pid").exists)
            yield SimpleNamespace(
                **{
                    name: f"{'grpcs' if name == 'grpcs' else 'https'}://127.0.0.1:{port}"
                    for name, port in ports.items()
                },
                ca={"ca_file": folder / "cert.pem"},
                identity={"cert_file": folder / "cert.pem", "key_file": folder / "key.pem"},
            )
        finally:
            nginx.terminate()


def works(url, **options):
    big = np.random.default_rng(0).random(1_300_000, np.float32)  # past gRPC's usual limit of 4 MB
    with wb.connect(url, **options) as client:
        assert client["double"].infer(ROW)["y"].tolist() == [[2, 4, 6, 8]]
        np.testing.assert_array_equal(client["echo"].infer({"FP32": big})["fp32"], big)
        np.testing.assert_array_equal(client["echo"].map({"FP32": [big] * 3})["fp32"], [big] * 3)
        assert client["double"].map(np.ones((800, 4)))["y"].sum() == 6400  # nginx closes connections on the way
        return client.live()


def test_forms_of_an_address(url):
    assert works(url + "/")
    assert works(url.partition("://")[2])
    assert works(url.upper().replace("127.0.0.1", "localhost"))


@pytest.mark.parametrize("compression", ["gzip", "deflate"])
def test_compression(url, compression):
    assert works(url, compression=compression)


def test_own_channel_options_keep_large_replies(server):
    assert works(server.grpc_url, channel_options=[("grpc.keepalive_time_ms", 60_000)])


@pytest.mark.parametrize("path", ["/team/v1", "/team/v1/", "/chunked"])
def test_https_with_a_base_path(proxy, path):
    assert works(proxy.https + path, **proxy.ca)


def test_tokens_and_client_certificates(proxy):
    assert works(proxy.https + "/private", headers={"Authorization": f"Bearer {TOKEN}"}, **proxy.ca)
    assert works(proxy.mutual, **proxy.ca, **proxy.identity)
    assert works(proxy.grpcs, token=TOKEN, **proxy.ca, **proxy.identity)
    for url in (proxy.https + "/private", proxy.grpcs):
        with wb.connect(url, token=TOKEN, **proxy.ca, **proxy.identity) as client:
            assert client.tritonclient.is_server_live()
            assert pickle.loads(pickle.dumps(client["double"])).infer(ROW)["y"].sum() == 20


def test_no_request_fails_when_the_proxy_retires_a_connection(proxy, http):
    before = http.statistics("add")["requests"].sum()
    with wb.connect(proxy.grpcs, token=TOKEN, **proxy.ca, **proxy.identity) as client:
        run = wb.bench(client["add"], concurrency=20, requests=1000, warmup=0)
    assert (len(run), run.errors) == (1000, 0)
    eventually(lambda: http.statistics("add")["requests"].sum() == before + 1000)  # and none ran twice


def test_the_name_in_a_certificate_can_be_overridden(proxy):
    options = {"grpc.ssl_target_name_override": "127.0.0.1"}
    url = proxy.grpcs.replace("127.0.0.1", "localhost")
    with wb.connect(url, token=TOKEN, channel_options=options, **proxy.ca, **proxy.identity) as client:
        assert client.live()


def test_map_keeps_to_the_size_that_the_proxy_takes(proxy):
    texts = [f"{n:03}" * 100_000 for n in range(120)]
    with wb.connect(proxy.https + "/team/v1", **proxy.ca) as client:
        with pytest.warns(wb.WorkbenchWarning, match="batch_size=16.*413") as caught:
            assert client["shout"].map(texts).text()[:, 0].tolist() == [text + "!" for text in texts]
        assert len(caught) == 1


def test_tokens_stay_out_of_sight(proxy, tmp_path):
    with wb.connect(proxy.https + "/private", token="wrong-" + TOKEN, **proxy.ca) as client:
        with pytest.raises(wb.ConnectError, match=r"denies access.*Who is Bearer \*\*\*") as caught:
            client.models()
        assert TOKEN not in f"{caught.value} {client!r}"
    with wb.connect(proxy.https.replace("://", f"://me:{TOKEN}@") + "/private", token=TOKEN, **proxy.ca) as client:
        run = wb.bench(client["double"], requests=3, warmup=0)
        assert TOKEN not in f"{client!r} {client['double']!r} {client._service.address} {run.facts}"
    for bad in ({"url": f"http://h/?key={TOKEN}"}, {"url": "http://h", "headers": {"k": TOKEN + "\r\nx: y"}}):
        with pytest.raises(wb.InputError) as caught:
            wb.connect(**bad)
        assert TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/down", "502 Bad Gateway"),
        ("/login", "not answer like Triton.*sign in"),
        ("/moved", "points to"),
        ("/none", "base path"),
    ],
)
def test_error_pages(proxy, path, message):
    with wb.connect(proxy.https + path, **proxy.ca) as client, pytest.raises(wb.WorkbenchError, match=message):
        client.models()


def test_a_login_page_is_not_a_live_server(proxy):
    with wb.connect(proxy.https + "/login", **proxy.ca) as client, pytest.raises(wb.FormatError):
        client.live()


def test_a_proxy_that_refuses_the_size_says_so(proxy):
    with wb.connect(proxy.https + "/team/v1", **proxy.ca) as client, pytest.raises(wb.ModelError, match="413"):
        client["echo"].infer({"FP32": np.ones(2**23, np.float32)})


def test_wrong_ports_and_certificates_are_named(server, proxy):
    cases = [
        (server.grpc_url.replace("grpc", "http"), {}, "speaks gRPC"),
        (server.http_url.replace("http", "grpc"), {}, "speaks HTTP"),
        (server.http_url.replace("http", "https"), {}, "use http://"),
        (server.grpc_url.replace("grpc", "grpcs"), {}, "use grpc://"),
        (proxy.https.replace("https", "http"), {}, "HTTPS port"),
        (proxy.grpcs.replace("grpcs", "grpc"), {}, "grpcs://"),
        (proxy.https, {}, "not trusted"),
        (proxy.https.replace("127.0.0.1", "localhost"), proxy.ca, "not trusted"),
        (proxy.grpcs, {}, "ca_file"),
        (proxy.grpcs, proxy.ca | proxy.identity, "denies access"),
        (proxy.mutual, proxy.ca, "certificate"),
    ]
    for url, options, message in cases:
        with wb.connect(url, timeout=5, **options) as client, pytest.raises(wb.ConnectError, match=message):
            client.models()


@pytest.mark.parametrize("scheme", ["http", "grpc", "mindspore"])
def test_a_server_that_is_not_there(scheme):
    with wb.connect(f"{scheme}://127.0.0.1:{free_port()}") as client:
        assert (client.live(), client.ready()) == (False, False)
        assert "No answer" in repr(client)
        with pytest.raises(wb.UnavailableError, match="Is the server running"):
            client.models()
