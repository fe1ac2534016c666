PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CuPy is installed only where there is an NVIDIA driver, in the build that suits it.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))
comma := ,

COMPOSE ?= $(shell docker compose version >/dev/null 2>&1 && echo docker compose || echo docker-compose)
STACK = $(COMPOSE)$(if $(GPU), -f docker-compose.yml -f docker-compose.gpu.yml)
export TOKEN_FILE ?= .secrets/token

# Which PyTorch `make test-torch` uses. Each version gets an environment of its own.
TORCH ?= 2.13
TORCH_ENV := $(VENV)/torch-$(TORCH)
PARALLEL := --numprocesses auto --maxprocesses 12
# The fault tests mostly wait for timeouts, so two more processes keep the cores busy meanwhile.
OVERLAPPED := $(PARALLEL) --dist worksteal --numprocesses $$(($$(getconf _NPROCESSORS_ONLN) + 2))
# All of their tests are marked slow, but each process would take seconds to find that out.
SLOW_TO_IMPORT := --ignore tests/array_api/test_libraries.py --ignore tests/service/test_dask.py

.PHONY: demo test test-slow test-torch test-compat test-install test-compose fuzz lint kernels up down

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

# The tests start hundreds of processes. Where Python may not cache bytecode, each would compile all.
test: $(VENV)/.has-test
	$(BIN)/python -m compileall -q master worker protocol
	$(BIN)/python -m pytest -q $(OVERLAPPED) -m 'not (slow or torch or compat)' $(SLOW_TO_IMPORT)

# Longer searches for faults, and the libraries that take long to import.
test-slow: $(VENV)/.has-test $(VENV)/.has-test-slow
	$(BIN)/python -m pytest -q $(PARALLEL) -m 'slow and not torch'

# Comparisons with PyTorch, and the PyTorch device. It downloads a few small models.
test-torch: $(TORCH_ENV)/.has-all
	$(TORCH_ENV)/bin/python -m pytest -q $(PARALLEL) -m torch $(TESTS)

# This checkout with the last release's masters, workers, examples and state folders.
test-compat: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -rs $(PARALLEL) -m compat tests/compat

# Builds the packages, and uses them from clean environments, from the oldest to the newest.
test-install: $(VENV)/.has-test $(VENV)/.has-packaging
	TELETENSOR_TEST_INSTALL=1 $(BIN)/python -m pytest tests/install --verbose --timeout 900

# Builds the image, and tests it on containers that are removed afterwards.
test-compose: $(VENV)/.has-test
	COMPOSE="$(COMPOSE)" PYTHON=$(BIN)/python tests/compose/run

# A million messages for each fuzzer. SEED picks another million.
fuzz: $(VENV)/.has-test
	$(BIN)/python -m tests.fuzz decoder --seed $(or $(SEED),0)
	$(BIN)/python -m tests.fuzz core --seed $(or $(SEED),0)
	$(BIN)/python -m tests.fuzz data --seed $(or $(SEED),0)
	$(BIN)/python -m tests.fuzz programs --seed $(or $(SEED),0)
	$(BIN)/python -m tests.fuzz callers --seed $(or $(SEED),0)

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Compiles every CUDA kernel. It needs no GPU.
kernels: $(VENV)/.has-$(or $(GPU_EXTRA),nvrtc)
	$(BIN)/python -m tests.cuda.compile_all

# Leaves the workers running, and shows the master's output. Takes WORKERS=N, or GPU=1.
up: $(TOKEN_FILE)
	$(STACK) up --build --detach$(if $(WORKERS), --scale worker=$(WORKERS))
	@master=$$($(STACK) ps --all --quiet master) \
		&& since=$$(docker inspect --format '{{.State.StartedAt}}' $$master) \
		&& docker logs --follow --since $$since $$master && exit $$(docker wait $$master)

down:
	$(STACK) down --remove-orphans

# Compose mounts the file with its mode, and the containers run as another user. So the file is
# readable by all, and it is the folder that keeps others out.
$(TOKEN_FILE):
	mkdir -p -m 700 $(@D)
	od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >$@
	chmod 644 $@

# On Linux, pip's PyTorch brings gigabytes of CUDA, so with no GPU we prefer conda-forge's CPU build.
$(TORCH_ENV)/.has-all: pyproject.toml | $(BIN)/python
	if [ -z "$(CUDA)" ] && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(TORCH_ENV)) --override-channels \
			--channel conda-forge python=3.12 pip 'pytorch-cpu=$(TORCH)' torchvision; \
	else $(PYTHON) -m venv $(TORCH_ENV); fi
	$(TORCH_ENV)/bin/python -m pip install --quiet 'torch==$(TORCH).*' \
		--editable '.[test,test-torch$(if $(GPU_EXTRA),$(comma)$(GPU_EXTRA))]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*$(if $(GPU_EXTRA),$(comma)$(GPU_EXTRA))]'
	touch $@
