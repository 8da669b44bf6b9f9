PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test faults lint gpu-check

$(VENV)/.demo: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[vision]'
	touch $@

$(VENV)/.dev: $(VENV)/.demo
	$(BIN)/python -m pip install --quiet --editable '.[vision,timm,hf,lightning,dev]'
	touch $@

demo: $(VENV)/.demo
	$(BIN)/dltune profile --config configs/demo.yaml

test: $(VENV)/.dev
	$(BIN)/python -m pytest

faults: $(VENV)/.dev
	$(BIN)/python -m pytest -m '' tests/test_fault_table.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Runs in the current environment, so that it tests the torch that is already set up for the GPU.
gpu-check:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
	timeout 480 $(PYTHON) -m pytest tests/gpu -s
