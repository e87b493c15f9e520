PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench gpu docs

demo: $(VENV)/.demo
	$(BIN)/python docs/examples/digits.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.fit

gpu: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m gpu
	$(BIN)/python -m benchmarks.fit --device cuda --rounds 1 --limit 30 -w core resnet50 -c kerastorch kerastorch-jit loop

docs: $(VENV)/.dev
	$(BIN)/python docs/write_api.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[sklearn]"
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
