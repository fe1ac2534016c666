PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CuPy is installed only where there is an NVIDIA driver, in the build that suits it.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13))
comma := ,

.PHONY: demo test lint kernels

demo: $(VENV)/.has-demo
	$(BIN)/python examples/digits.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 12

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Compiles every CUDA kernel. It needs no GPU.
kernels: $(VENV)/.has-$(or $(GPU_EXTRA),nvrtc)
	$(BIN)/python tests/cuda/compile_all.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*$(if $(GPU_EXTRA),$(comma)$(GPU_EXTRA))]'
	touch $@
