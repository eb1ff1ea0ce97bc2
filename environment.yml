name: triton-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # From conda, so that conda's PyTorch, which `make test` adds, finds it in place.
  - numpy>=2
  - pip:
      - --constraint requirements.lock
      - --editable .
