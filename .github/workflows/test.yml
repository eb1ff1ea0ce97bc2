name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Install nginx and Chromium
        run: sudo sh tests/system-packages.sh
      - run: make test
  # Triton does not run on these, so the models run in process. These jobs have not been run yet.
  without-triton:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-14, windows-2022]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --constraint requirements.lock '.[hf]'
      - run: workbench demo --out plots
      - run: jupyter execute notebooks/*.ipynb
