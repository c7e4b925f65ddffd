PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo format lint names quick test

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true  # Unlike pip, on all cores. Some test files never compile.
	touch $@

demo: install
	$(BIN)/seqlab study demo --jobs 2

format: install
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

names: install
	$(BIN)/python tests/stored_names.py

quick: install
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses 2 --dist worksteal --quiet -m "not slow and not real_data"

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal
