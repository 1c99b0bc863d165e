PYTHON ?= python3
BIN := .venv/bin

PYTEST := -m pytest -q --numprocesses 2 --dist worksteal
# Threads that spin while they wait would starve the other test process.
SHARING := OMP_WAIT_POLICY=passive
VERSIONS ?= 2.5.1 2.11.0 2.12.1 2.14.1 2.15.0 2.16.0
VERSIONS_DIR ?= .versions
DEVICE ?= cuda

.PHONY: demo test lint gpu versions

# Every stage but Inductor, whose first C++ builds on a machine take longer than all the rest.
demo: .venv/installed
	$(BIN)/fxgraft check --compiler eager

test: .venv/installed
	$(SHARING) $(BIN)/python $(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It installs nothing, as a machine with a GPU has its own torch and may be offline. Only a CPU run may use .venv.
gpu:
	PYTHONPATH=$(CURDIR)/src $(or $(if $(filter cpu,$(DEVICE)),$(wildcard $(BIN)/python)),$(PYTHON)) benchmarks/gpu.py --device $(DEVICE)

# The pin is for development only: the package itself takes the torch that is there.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@

# The tests on other releases of torch, each in an environment of its own. PyPI's builds take gigabytes each.
versions:
	$(MAKE) --keep-going $(VERSIONS:%=torch-%)

torch-2.5.1: TESTS = tests/ops tests/graph tests/test_versions.py
torch-%: $(BIN)/uv
	$(BIN)/uv venv --quiet --seed --allow-existing --python $(PYTHON) $(VERSIONS_DIR)/$*
	$(BIN)/uv pip install --quiet --python $(VERSIONS_DIR)/$* torch==$* --editable ".[dev]"
	$(SHARING) $(VERSIONS_DIR)/$*/bin/python $(PYTEST) $(TESTS)

$(BIN)/uv: | .venv/installed
	$(BIN)/pip install --quiet uv
