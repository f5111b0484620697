PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
RESULTS ?= runs/gpu-check
WORKERS ?= auto

.PHONY: run test lint gpu-check gpu-build gpu-test gpu-sanitize gpu-bench

run: $(VENV)/.installed
	$(BIN)/g2n2 train --out runs/cycles-$$(date +%Y%m%d-%H%M%S)
	$(BIN)/g2n2 bench --quick

test: $(VENV)/.installed
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n $(WORKERS) --maxprocesses 8

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.installed: pyproject.toml setup.py $(wildcard csrc/*.* csrc/*/*.* csrc/*/*/*.*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[test,lint]'
	touch $@

# These use $(PYTHON) as it is, and download nothing.
gpu-check: gpu-test gpu-sanitize gpu-bench

gpu-build:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(PYTHON) setup.py -q build_ext --inplace

gpu-test: gpu-build
	OMP_NUM_THREADS=2 $(PYTHON) -m pytest -q -m cuda -n $(WORKERS) --maxprocesses 12

# Without the caching allocator, each tensor is an allocation of its own, whose bounds the sanitizer knows.
gpu-sanitize: gpu-build
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    $(PYTHON) -m tests.kernels.launch_all || exit 1; \
	done

gpu-bench: gpu-build
	mkdir -p $(RESULTS)
	$(PYTHON) -m g2n2_ext bench all --overwrite --json $(RESULTS)/bench.json --chart $(RESULTS)/bench.png
