# Every target installs what it needs into $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
PORT ?= 8000
# The peers' current releases need Python 3.12 or later.
BENCH_PYTHON ?= $(firstword $(shell for p in python3.12 python3.13 python3.14; do $$p -V >/dev/null 2>&1 && echo $$p; done) $(PYTHON))
BENCHMARKS ?= trees service replicas growth records enumeration own_code pairs estimates probability coverage jobs recourse incidents features
# The model servers that `make soak` tests against. Their pins conflict, so each gets a venv.
# NVIDIA builds Triton only for Linux.
SERVERS := kserve mlserver mlflow $(if $(filter Linux,$(shell uname -s)),triton)

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --constraint constraints.txt

.PHONY: install demo test soak lint bench openapi

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/whyphi demo --port $(PORT)

test: $(VENV)/.installed-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

soak: $(VENV)/.installed-test $(SERVERS:%=.venv-servers/%/.installed)
	$(BIN)/python $(INSTALL) interpret-core optbinning
	$(BIN)/pytest -m soak --timeout 1800

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv-bench/.installed
	status=0; export BENCHMARK_PEER_TIMINGS=$$(mktemp -d); for name in $(BENCHMARKS); do \
		OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 .venv-bench/bin/python -m benchmarks.$$name || status=1; \
	done; rm -r "$$BENCHMARK_PEER_TIMINGS"; exit $$status

openapi: $(VENV)/.installed
	$(BIN)/python -c "from pathlib import Path; from whyphi.api import app, openapi; \
		Path('openapi/openapi.json').write_text(openapi.as_text(app.create_app()))"

$(BIN)/python:
ifeq ($(shell uname -s),Darwin)
	@$(PYTHON) -c "import platform, sys; sys.exit(platform.machine() != 'arm64' and \
		'numba has no wheels for Intel Macs or an Intel Python. Use an arm64 Python, or Docker.')"
	@test -e /opt/homebrew/opt/libomp/lib/libomp.dylib || \
		echo "XGBoost and LightGBM need OpenMP. If they fail to load, run: brew install libomp"
endif
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing whyphi into $(VENV). The first time takes a minute or two."
	$(BIN)/python $(INSTALL) --editable '.[xgboost,lightgbm]'
	@touch $@

$(VENV)/.installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable '.[all,test]'
	@touch $@ $(VENV)/.installed

.venv-servers/%/.installed: tests/models/adapters/servers/%.txt | $(VENV)/.installed
	$(BIN)/uv venv --quiet --clear --python 3.11 $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --requirements $<
	@touch $@

.venv-bench/.installed: pyproject.toml
	$(BENCH_PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --editable '.[all,bench]'
	@touch $@
