PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
READY := $(VENV)/.ready
export PATH := $(BIN):$(PATH)

.PHONY: demo test quick lint

demo: $(READY)
	rm -rf build/demo
	examples/demo.sh build/demo

# Hundreds of processes import tolbot, and each would compile it again if it could not save bytecode.
test: $(READY)
	PYTHONDONTWRITEBYTECODE= TOLBOT_DEVICE=cpu OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -q

quick: $(READY)
	$(BIN)/pytest -q -m quick

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

include .ci/extras.mk
