PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TESTS ?= test
# The peer of DPO needs newer libraries than our lower bounds, so `make oldest` leaves it out.
NEWEST_ONLY ?= "trl>=1.20"

.PHONY: demo quick test lint docs notebooks benchmarks gpu oldest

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

docs: $(VENV)/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

notebooks: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 -m notebook tests/test_notebooks.py

benchmarks: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

gpu: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks._device_report

# The tests, with every dependency of the library and of its extras at its declared lower bound.
oldest:
	mkdir -p $(VENV)-oldest
	sed -n '/^dependencies/,/^dev/p' pyproject.toml | grep -oE '"[^"]+>=[^"]+"' \
		| sed -E 's/"|\[.*\]//g; s/>=/==/' > $(VENV)-oldest/bounds.txt
	$(MAKE) $(TESTS) VENV=$(VENV)-oldest NEWEST_ONLY= PIP_OPTIONS="-c $(VENV)-oldest/bounds.txt"

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install $(PIP_OPTIONS) -e .
	touch $@

# The two peers pin old versions of packages that they work without, so they come without their dependencies.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install $(PIP_OPTIONS) -e ".[dev]" $(NEWEST_ONLY)
	$(BIN)/pip install --no-deps dp-accounting torchattacks
	touch $@
