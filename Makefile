# `make lab` opens the notebooks, and `make test` runs every check. Both first build ./.venv.
# CONDA and PYTHON choose what builds it; an empty CONDA means venv and pip. Other software sets these names too (on
# GitHub's runners CONDA is a folder), so a value from the environment counts only if it leads to a program that fits.
program = $(shell for path in $(1); do found=$$(command -v "$$path") && test -f "$$found" && test -x "$$found" \
	&& $(or $(2),true) >/dev/null 2>&1 && echo "$$found" && break; done)
given = $(if $($(1)),"$($(1))" $(foreach name,$(2),"$($(1))/bin/$(name)"))
on_command_line = $(filter command,$(origin $(1)))
CONDAS := micromamba mamba conda
PYTHONS := python3.12 python3.11 python3
RECENT := "$$found" -c 'import sys; sys.exit(sys.version_info < (3, 11))'
ifeq ($(origin CONDA),undefined)
CONDA_PROGRAM := $(call program,$(CONDAS))
else ifneq ($(CONDA),)
CONDA_PROGRAM := $(or $(call program,$(call given,CONDA,$(CONDAS))),$(if $(call on_command_line,CONDA),$(CONDA),$(call program,$(CONDAS))))
else
CONDA_PROGRAM :=
endif
PYTHON_PROGRAM := $(or $(call program,$(call given,PYTHON,$(PYTHONS)),$(RECENT)),$(if $(call on_command_line,PYTHON),$(PYTHON)),$(call program,$(PYTHONS),$(RECENT)))
# With no conda and no recent Python, uv fetches one. Any older Python will do to fetch uv itself.
UV_PROGRAM := $(call program,uv)
FETCH_UV := tools=$$(mktemp -d) && trap 'rm -rf "$$tools"' EXIT && python3 -m venv "$$tools" && "$$tools/bin/pip" install --quiet uv
WITH_UV := ($(if $(UV_PROGRAM),"$(UV_PROGRAM)",$(FETCH_UV) && "$$tools/bin/uv") venv --seed --python 3.12 .venv)
WITHOUT_CONDA := $(if $(PYTHON_PROGRAM),"$(PYTHON_PROGRAM)" -m venv .venv,$(WITH_UV))
OPTIONS := $(if $(call on_command_line,ARGS),$(ARGS))
# These would send packages, or Python itself, somewhere other than ./.venv.
unexport PYTHONHOME PIP_PREFIX PIP_TARGET PIP_USER
VENV := $(CURDIR)/.venv
PIP := .venv/bin/python -m pip install --quiet --constraint requirements.lock
TORCH := 2.13.0
ACTIVE := PATH="$(VENV)/bin:$$PATH"
QUIET := TQDM_DISABLE=1
# Notebooks write beside themselves, so they are run as copies, in $$copy.
COPY_NOTEBOOKS := copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp notebooks/*.ipynb "$$copy"
NBVAL := $(ACTIVE) $(QUIET) pytest -q -c pyproject.toml -W default --nbval --nbval-current-env --nbval-cell-timeout 170 --nbval-sanitize-with tests/nbval.cfg

.PHONY: lab env test check nbval notebooks benchmarks lock

lab: env
	$(ACTIVE) jupyter lab notebooks/01_tour.ipynb --ServerApp.root_dir=. $$([ "$$(id -u)" = 0 ] && echo --allow-root) $(OPTIONS)

env: .venv/.base

.venv/.base: environment.yml pyproject.toml requirements.lock
	test -x .venv/bin/python || $(if $(CONDA_PROGRAM),"$(CONDA_PROGRAM)" env create --yes --quiet --prefix "$(VENV)" --file environment.yml,$(WITHOUT_CONDA))
	$(PIP) --editable .
	touch $@

.venv/.test: .venv/.base
	test ! -d .venv/conda-meta || "$(CONDA_PROGRAM)" install --yes --quiet --prefix "$(VENV)" --override-channels --channel conda-forge pytorch-cpu=$(TORCH) seaweedfs
	$(PIP) --editable '.[test]' torch==$(TORCH)
	touch $@

# The checks load and unload models, which is not for the server that WORKBENCH_URL names.
test: check
	sh tests/system-packages.sh
	$(ACTIVE) pytest -q
	WORKBENCH_URL= $(MAKE) nbval

check: .venv/.test
	$(ACTIVE) ruff check .
	$(ACTIVE) ruff format --check .
	$(ACTIVE) mypy
	$(ACTIVE) lint-imports

# Those that write files run a second time, on what they kept.
nbval: .venv/.test
	$(COPY_NOTEBOOKS) && $(NBVAL) "$$copy" && $(NBVAL) $$(grep -l 'examples.scratch(' "$$copy"/*.ipynb)

# Run the notebooks again, and keep their new outputs.
notebooks: .venv/.test
	$(COPY_NOTEBOOKS) && $(ACTIVE) $(QUIET) jupyter nbconvert --execute --inplace --ExecutePreprocessor.record_timing=False "$$copy"/*.ipynb \
		&& cp "$$copy"/*.ipynb notebooks

benchmarks: .venv/.test
	$(ACTIVE) python -m benchmarks $(OPTIONS)

# Left out: PyTorch, whose pins would force the CUDA build, and perf-analyzer, whose version depends on glibc.
lock:
	echo torch | .venv/bin/uv pip compile --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command 'make lock' \
		--excludes - --no-emit-package perf-analyzer $(foreach extra,hf paddle dask s3 checks,--extra $(extra)) pyproject.toml --output-file requirements.lock
