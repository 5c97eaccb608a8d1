PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: rerank test test-all lint gpu-check

rerank: .venv/core
	$(BIN)/deepspeed --quiet recipes/lora_rerank.py $(ARGS)

test: .venv/dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-all: .venv/dev
	$(PYTEST) $(ARGS)

# It installs nothing, since a GPU machine comes with its own torch: without a .venv it takes $(PYTHON) as it is.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/core: setup.cfg constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/dev: .venv/core
	$(INSTALL) --editable '.[dev]'
	touch $@
