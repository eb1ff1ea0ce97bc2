"""The files that Docker reads. No name or path of the user's goes into them."""

from __future__ import annotations

from collections.abc import Iterable

IMAGE = "nvcr.io/nvidia/tritonserver:{release}-py3"
BACKENDS = (
    "dali",
    "ensemble",
    "fil",
    "identity",
    "onnxruntime",
    "openvino",
    "python",
    "pytorch",
    "repeat",
    "square",
    "tensorrt",
)

_BASE = """\
ARG TRITON_VERSION={release}
FROM {image}
"""
_ENVIRONMENT = """
# Python models take their packages from the first python3 on PATH. The image's own packages stay as they are.
COPY requirements.txt /opt/requirements.txt
RUN python3 -m venv --without-pip /opt/environment \\
    && python3 -m pip --python /opt/environment/bin/python install --no-cache-dir -r /opt/requirements.txt
ENV PATH=/opt/environment/bin:$PATH
"""
_SERVER = """
COPY models /models
HEALTHCHECK --start-period=120s CMD ["python3", "-c", \\
    "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/ready')"]
CMD ["tritonserver", "--model-repository=/models"]
"""
_COMPOSE = """\
# docker compose up --build
services:
  triton:
    build:
      context: .
      args:
        TRITON_VERSION: "${{TRITON_VERSION:-{release}}}"
    # TRITON_ARGS="--model-control-mode=explicit --load-model=*" allows load, upload and tune.
    command: tritonserver --model-repository=/models ${{TRITON_ARGS:-}}
    # Triton has no authentication. Keep it on loopback, and reach it through SSH or a proxy.
    restart: unless-stopped
    ports:
      - ${{TRITON_BIND:-127.0.0.1}}:8000:8000
      - ${{TRITON_BIND:-127.0.0.1}}:8001:8001
      - ${{TRITON_BIND:-127.0.0.1}}:8002:8002
    shm_size: 1gb
"""
_GPUS = """\
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
"""


def files(release: str, gpus: bool, requirements: Iterable[str]) -> dict[str, bytes]:
    lines = "".join(f"{line}\n" for line in requirements)
    base = _BASE.format(release=release, image=IMAGE.format(release="${TRITON_VERSION}"))
    texts = {
        "Dockerfile": base + (_ENVIRONMENT if lines else "") + _SERVER,
        "compose.yaml": _COMPOSE.format(release=release) + (_GPUS if gpus else ""),
        "requirements.txt": lines,
    }
    return {name: text.encode() for name, text in texts.items()}
