# `make lab` opens the notebooks, and `make test` runs every check. Both first build ./.venv.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
PYTHON ?= $(firstword $(foreach name,python3.12 python3.11 python3,$(shell $(name) -c 'print("$(name)")' 2>/dev/null)))
VENV := $(CURDIR)/.venv
PIP := .venv/bin/python -m pip install --quiet --constraint requirements.lock
TORCH := 2.13.0
ACTIVE := PATH="$(VENV)/bin:$$PATH"
QUIET := TQDM_DISABLE=1

.PHONY: lab env test check nbval notebooks benchmarks lock

lab: env
	$(ACTIVE) jupyter lab notebooks/01_tour.ipynb --ServerApp.root_dir=. $$([ "$$(id -u)" = 0 ] && echo --allow-root) $(ARGS)

env: .venv/.base

.venv/.base: environment.yml pyproject.toml requirements.lock
	test -x .venv/bin/python || $(if $(CONDA),"$(CONDA)" env create --yes --quiet --prefix "$(VENV)" --file environment.yml,$(PYTHON) -m venv .venv)
	$(PIP) --editable .
	touch $@

.venv/.test: .venv/.base
	test ! -d .venv/conda-meta || "$(CONDA)" install --yes --quiet --prefix "$(VENV)" --override-channels --channel conda-forge pytorch-cpu=$(TORCH) seaweedfs
	$(PIP) --editable '.[test]' torch==$(TORCH)
	touch $@

test: check
	sh tests/system-packages.sh
	$(ACTIVE) pytest -q
	$(MAKE) nbval

check: .venv/.test
	$(ACTIVE) ruff check .
	$(ACTIVE) ruff format --check .
	$(ACTIVE) mypy
	$(ACTIVE) lint-imports

nbval: .venv/.test
	$(ACTIVE) $(QUIET) pytest -q -W default --nbval --nbval-current-env --nbval-cell-timeout 170 --nbval-sanitize-with tests/nbval.cfg notebooks

# Run the notebooks again, and keep their new outputs.
notebooks: .venv/.test
	$(ACTIVE) $(QUIET) jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False notebooks/*.ipynb

benchmarks: .venv/.test
	$(ACTIVE) python -m benchmarks $(ARGS)

# Left out: PyTorch, whose pins would force the CUDA build, and perf-analyzer, whose version depends on glibc.
lock:
	.venv/bin/uv pip compile --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command 'make lock' \
		--no-emit-package perf-analyzer $(foreach extra,paddle dask s3 checks,--extra $(extra)) pyproject.toml --output-file requirements.lock
