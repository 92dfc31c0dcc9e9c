PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
CONSTRAINTS ?= constraints.txt

.PHONY: run test lint docs reference benchmark gpu-report install upgrade

run: install
	$(BIN)/python -m ivector_torch.train +adapt=iterative $(ARGS)

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: reference
	$(BIN)/mkdocs build --strict

reference: install
	$(BIN)/python scripts/reference.py

benchmark: install
	$(BIN)/python -m benchmarks $(ARGS)

# It installs nothing, since a GPU node may have no network: it uses VENV if that is there, or else PYTHON.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_report $(ARGS)

install: $(VENV)/.installed

# The option adds to any constraints in the user's pip configuration. The variable is for the build's environment.
$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	PIP_BUILD_CONSTRAINT="$(CONSTRAINTS)" $(BIN)/python -m pip install --quiet $(CONSTRAINTS:%=--constraint %) --editable ".[dev]"
	touch $@

# Lint and test with the newest versions that pyproject.toml allows. Only if all passes do they become the constraints.
upgrade:
	rm -rf build/newest
	$(MAKE) lint test VENV=build/newest CONSTRAINTS=
	{ echo "# The versions that passed the tests, from 'make upgrade'. torch is left free, to suit the machine."; \
		build/newest/bin/python -m pip freeze --exclude-editable | grep -Ev '^(torch|triton|nvidia-|cuda-|setuptools)'; \
	} > constraints.txt
	rm -rf build/newest
