PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder

.PHONY: demo test quick lint

demo: $(VENV)/serve.stamp  ## Plan a GPU fleet, then serve a small model on this machine's CPU
	$(BIN)/python examples/demo.py

test: $(VENV)/dev.stamp
	$(BIN)/python -m compileall -q api executor planner hardware_profiles src/mixfleet/common  # once, for every worker
	$(PYTEST) --numprocesses 3  # on two cores too: many tests wait for their servers

quick: $(VENV)/dev.stamp  ## The tests that start no worker, download nothing and solve little
	$(PYTEST) --numprocesses 2 -m "not slow"

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

$(VENV)/%.stamp: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
