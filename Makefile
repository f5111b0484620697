PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RESULTS ?= runs/gpu-check
WORKERS ?= auto

.PHONY: run test test-benchmarks lint gpu-check

run: $(VENV)/.installed
	$(BIN)/g2n2 train --out runs/cycles-$$(date +%Y%m%d-%H%M%S)
	$(BIN)/g2n2 bench --quick

test: $(VENV)/.installed
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n $(WORKERS) --maxprocesses 8

# Each benchmark once, on its smallest workloads and without timing.
test-benchmarks: $(VENV)/.installed
	$(BIN)/python -m pytest -q benchmarks --benchmark-disable -k '(mutag or x10x10 or graph8c or 3-200) and not compiled'

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml setup.py $(wildcard csrc/*.* csrc/*/*.* csrc/*/*/*.*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[test,lint]'
	touch $@

# This uses $(PYTHON) as it is, and downloads nothing. See docs/gpu-check.md.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(STAGES) --out $(RESULTS) $(OPTIONS)
