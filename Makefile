# Ray has no build for a later Python.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
VENV ?= .venv
# `uv` installs several times faster, but ignores pip's configuration, such as a mirror.
INSTALLER ?= pip
INSTALL_pip = $(VENV)/bin/pip install --quiet --no-compile
INSTALL_uv = $(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python

.PHONY: run test test-unit lint gpu install

run: install
	$(VENV)/bin/fedunlearn run

# Tests start many processes, and each would otherwise compile PyTorch anew.
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(VENV)/bin/pytest --dist loadfile --no-loadscope-reorder

test: install
	@# More workers than cores, because the deployment tests mostly wait.
	$(PYTEST) -n 4

test-unit: install
	$(PYTEST) -n 2 -m "not integration"

lint: install
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

PFL_PACKAGES = pfl multiprocess dill dp-accounting dm-tree wrapt prv-accountant

# GPU_OPTIONS are those of `python -m benchmarks.gpu --help`.
gpu:
	@nvidia-smi --list-gpus 2>/dev/null || { echo "make gpu needs an NVIDIA GPU, and nvidia-smi finds none." >&2; exit 1; }
	$(MAKE) install
	@# pfl declares no support for this Python, and its dependencies would downgrade ours.
	$(VENV)/bin/pip install --quiet --ignore-requires-python --no-deps $(PFL_PACKAGES)
	$(VENV)/bin/python -m benchmarks.gpu $(GPU_OPTIONS)

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL_pip) $(INSTALLER)
	$(INSTALL_$(INSTALLER)) --editable '.[dev]'
	@# The tests' reference for Cox models. It runs on pandas 3, but declares pandas<3.
	$(INSTALL_$(INSTALLER)) --no-deps lifelines
	touch $@
