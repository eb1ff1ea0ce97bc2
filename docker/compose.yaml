# docker compose -f docker/compose.yaml up --build
services:
  triton:
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        TRITON_VERSION: ${TRITON_VERSION:-26.12}
    # TRITON_ARGS="--model-control-mode=explicit --load-model=*" allows load, upload and tune.
    command: tritonserver --model-repository=/models ${TRITON_ARGS:-}
    ports:
      - ${TRITON_BIND:-127.0.0.1}:8000:8000
      - ${TRITON_BIND:-127.0.0.1}:8001:8001
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
