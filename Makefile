PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo quick test lint notebooks benchmarks

demo: $(VENV)/.installed
	$(BIN)/lightning-robust demo

quick: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal --quick

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m notebook tests/test_notebooks.py

benchmarks: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e .
	touch $@

# The two peers pin old versions of packages that they work without, so they come without their dependencies.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/pip install --no-deps dp-accounting torchattacks
	touch $@
