# The examples on NVIDIA's Triton image, with GPU instances. See docs/gpu-server.md.
ARG TRITON_VERSION=26.12

FROM python:3.12-slim AS examples
WORKDIR /src
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY workbench workbench
COPY data data
COPY notebooks notebooks
RUN pip install --no-cache-dir --constraint requirements.lock . \
    && python -c "import workbench as wb; wb.examples.build('/models', gpus=True)" \
    && workbench lint --strict /models

FROM nvcr.io/nvidia/tritonserver:${TRITON_VERSION}-py3
# The tokenize step needs it, and the image has only numpy.
RUN python3 -m pip install --no-cache-dir --no-deps "tokenizers>=1,<2"
COPY --from=examples /models /models
HEALTHCHECK --start-period=120s CMD ["python3", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/v2/health/live')"]
CMD ["tritonserver", "--model-repository=/models"]
