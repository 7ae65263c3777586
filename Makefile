PYTHON ?= python3
# The release that CI tests with. Any from 2.11 on works: make install TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile

.PHONY: install serve test test-full lint bench chaos soak streams

install: .venv/installed

.venv/installed: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install "$(TORCH)"
	$(BIN)/pip install -e ".[dev]"
	touch $@

serve: install
	$(BIN)/headrace serve $(ARGS)

test: install
	$(PYTEST) -m "not full" $(ARGS)

test-full: install
	$(PYTEST) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	MYPYPATH=bench $(BIN)/mypy bench/*.py examples/*.py
	$(BIN)/lint-imports

bench: install
	$(BIN)/python bench/compare.py $(ARGS)

chaos soak streams: install
	$(BIN)/python bench/$@.py $(ARGS)
