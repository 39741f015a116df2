# Every target sets up what it needs in $(VENV) first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FLOORS ?= $(VENV)-floors
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

.PHONY: demo test test-floors lint docs benchmark
.PRECIOUS: $(VENV)/.installed-%

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/demo.py $(ARGS)

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

test-floors: $(FLOORS)/.installed
	OMP_NUM_THREADS=1 $(FLOORS)/bin/python $(PYTEST)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build -W --keep-going docs docs/_build

benchmark: $(VENV)/.installed-devkit
	$(BIN)/python -m benchmarks $(ARGS)

# nuscenes-devkit pins NumPy 1, but runs on NumPy 2. The `benchmark` extra has what it imports.
$(VENV)/.installed-devkit: $(VENV)/.installed-benchmark
	$(BIN)/python -m pip install --no-deps nuscenes-devkit==1.2.0
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

# Each `name>=version` of pyproject.toml, as `name==version`.
$(FLOORS)/.installed: pyproject.toml .ci/floors.txt
	$(PYTHON) -m venv $(FLOORS)
	grep -oE '[A-Za-z0-9_.-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(FLOORS)/pins.txt
	$(FLOORS)/bin/python -m pip install --constraint $(FLOORS)/pins.txt --constraint .ci/floors.txt --editable ".[test]"
	touch $@
