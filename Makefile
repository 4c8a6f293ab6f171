PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv finds the Python of .python-version. If uv is not installed, $(PYTHON) installs a private copy inside $(VENV).
PRIVATE_UV := $(VENV)/uv/bin/uv
UV ?= $(or $(shell command -v uv),$(PRIVATE_UV))
# Without bytecode, importing torch takes several times as long.
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --editable

.PHONY: install demo test lint

install: $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/python -m qpipe +recipe=yolo_qat

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(PRIVATE_UV):
	$(PYTHON) -m venv $(VENV)/uv
	$(VENV)/uv/bin/python -m pip --quiet --quiet install uv

# uv downloads an interpreter only if the machine has none of this version.
$(VENV)/pyvenv.cfg: .python-version | $(filter $(PRIVATE_UV),$(UV))
	$(UV) venv --quiet --allow-existing --python $(shell cat .python-version) $(VENV)

$(VENV)/.installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(INSTALL) .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/pyvenv.cfg
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/.installed
