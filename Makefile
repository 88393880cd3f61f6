PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/ready
# The LMI image's Python and transformers, and the newest torch on conda-forge that is not past the image's.
LMI := .venv-lmi
# A file's tests share its servers, so each file stays in one process.
PYTEST := pytest -q --numprocesses 2 --dist loadfile

.PHONY: run setup test test-slow test-lmi lint format bench gpu

run: $(READY)
	@$(BIN)/python deploy/first_run.py

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

test: $(READY)
	TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES= $(BIN)/$(PYTEST) tests/kernels
	$(BIN)/$(PYTEST) -m 'not slow' --ignore tests/kernels

test-slow: $(READY)
	$(BIN)/$(PYTEST) -m slow

$(LMI)/ready:
	micromamba create --quiet --yes --prefix ./$(LMI) --channel conda-forge python=3.12 'pytorch-cpu>=2.10,<2.12' pip
	$(LMI)/bin/pip install --quiet 'transformers==5.9.*' 'deepspeed>=0.20.3,<0.21' pydantic \
		'llguidance==1.3.*' prometheus-client aiohttp click httpx hypothesis pytest pytest-timeout pytest-xdist
	touch $@

test-lmi: $(LMI)/ready
	$(LMI)/bin/$(PYTEST) tests/debug/test_pycharm.py tests/debug/test_vscode.py -k '263 or vscode'
	OPTION_CPU_ALL_REDUCE=gloo $(LMI)/bin/$(PYTEST) tests/contract
	$(LMI)/bin/pytest -q -m 'not hub and not slow' tests/models/test_parity.py -k 'not 4 and not neox-2'

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

bench: $(READY)
	$(BIN)/python -m benchmarks.throughput cpu

# Every GPU test and benchmark. It needs no network. GPU_PYTHON=python3 uses a machine's own torch.
GPU_PYTHON ?= $(BIN)/python
gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(READY))
	$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(GPU_PYTHON) -m pytest -q -m 'not hub' tests/kernels tests/unit/test_sampler.py tests/models
	$(GPU_PYTHON) -m benchmarks.throughput gpu
