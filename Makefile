PYTHON ?= python3
BIN := .venv/bin
# Several pinned versions have no wheels for Python 3.15 or later, which therefore gets the newest versions.
PINS = $(shell $(BIN)/python -c 'import sys; print("-c constraints.txt" if sys.version_info < (3, 15) else "")')
PIP = $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile $(PINS)
UV := $(BIN)/uv --quiet
# Many tests start a Python of their own, which without cached bytecode takes seconds longer to import torch.
TESTING := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=
PYTEST := -m pytest -q -n auto --maxprocesses 4

# The oldest Python that the project supports, and the newest that its dependencies have wheels for.
OLDEST_PYTHON := 3.11
NEWEST_PYTHON ?= 3.15

.PHONY: run test test-newest test-oldest bench bench-gpu docs check-python

run: .venv/.run
	$(BIN)/throughtime forecast $(ARGS)

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(TESTING) $(BIN)/python $(PYTEST) $(ARGS)

test-newest: .venv/.uv
	$(UV) venv --clear --seed --python $(NEWEST_PYTHON) .venv-newest
	$(UV) pip install --python .venv-newest --upgrade -e '.[test]'
	$(TESTING) .venv-newest/bin/python $(PYTEST) $(ARGS)

# The test tools have no lower bounds, so only what users install is pinned to its oldest version.
test-oldest: .venv/.uv
	$(UV) venv --clear --seed --python $(OLDEST_PYTHON) .venv-oldest
	$(UV) pip compile --python .venv-oldest --resolution lowest-direct --no-deps \
		--extra video --extra rl pyproject.toml -o .venv-oldest/lower-bounds.txt
	$(UV) pip install --python .venv-oldest -c .venv-oldest/lower-bounds.txt -e '.[test]'
	$(TESTING) .venv-oldest/bin/python $(PYTEST) $(ARGS)

bench: .venv/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

# It installs nothing, so that it needs no network: it takes PYTHON if that is given, or else .venv.
bench-gpu:
	$(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON)) benchmarks/gpu.py $(ARGS)

docs: .venv/.test
	$(BIN)/mkdocs build --strict

# It checks the Python of .venv if there is one, or else the Python that will create .venv.
check-python:
	@$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -c 'import sys; \
	sys.version_info >= tuple(map(int, "$(OLDEST_PYTHON)".split("."))) or sys.exit( \
	"throughtime needs Python $(OLDEST_PYTHON) or newer, but %s is Python %s.\n" % (sys.executable, sys.version.split()[0]) \
	+ "$(if $(wildcard $(BIN)/python),Delete .venv and name,Name) a newer one, such as: make $(MAKECMDGOALS) PYTHON=python3.12")'

.venv/pyvenv.cfg: | check-python
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(PIP) -e .
	touch $@

.venv/.test: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(PIP) -e '.[test]'
	touch $@ .venv/.run

.venv/.bench: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(PIP) -e '.[bench,video]'
	touch $@ .venv/.run

.venv/.uv: | .venv/pyvenv.cfg
	$(PIP) uv
	touch $@
