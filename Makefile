PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder

CONFORMANCE_VENV ?= .venv-conformance
CAPABILITIES ?= 7.5 8.0 8.6 8.9 9.0 10.0 12.0
CONFORM := conformance/offline $(CONFORMANCE_VENV)/bin/python -m pytest conformance -q

.PHONY: demo test quick lint conformance conformance-quick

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

conformance: $(CONFORMANCE_VENV)/stamp  ## vLLM's own code judges our plans. MODELS=folder adds models
	for each in $(CAPABILITIES); do \
	  $(CONFORM) --capability=$$each $(if $(MODELS),--models="$(MODELS)") || failed=1; \
	done; test -z "$$failed"

conformance-quick: $(CONFORMANCE_VENV)/stamp
	for each in 7.5 8.6 9.0; do $(CONFORM) --capability=$$each -m "not slow" || exit; done

$(CONFORMANCE_VENV)/stamp: conformance/requirements.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-deps --no-compile --requirement $<
	touch $@

$(VENV)/%.stamp: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
