# Each target sets up its own virtual environment. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench bench-h100 docs

demo: $(VENV)/.examples
	$(BIN)/python examples/train_gpt.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks

# Compiling for H100s needs no GPU, but 4 GB of CUDA libraries.
bench-h100:
	$(MAKE) VENV=.venv-cuda .venv-cuda/.dev
	.venv-cuda/bin/pip install -q "jax[cuda13]"
	.venv-cuda/bin/python -m benchmarks --only h100,plain,pipelined,decoders --out build/bench-h100

docs: $(VENV)/.dev
	$(BIN)/python docs/primitives.py > docs/primitives.md

$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
