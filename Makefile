# By default everything runs in .venv, which is made on first use.
# With PYTHON=python3, the package goes into that interpreter instead, and nothing is downloaded.

ifdef PYTHON
.PHONY: install-demo install-dev
install-demo install-dev:
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --no-index --editable .
INSTALLED := install
RUN := $(PYTHON)
else
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo ,cuda13)
.venv/installed-%: pyproject.toml $(wildcard kernels/launcher/*)
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[$*$(CUDA)]"
	touch $@
INSTALLED := .venv/installed
RUN := .venv/bin/python
endif

# More than four would pass 8 GB of memory.
WORKERS ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$((n < 4 ? n : 4)))

.PHONY: demo test test-slow test-newest test-wheel lint
.DEFAULT_GOAL := demo

demo: $(INSTALLED)-demo
	$(RUN) -m oajax demo $(ARGS)

test: $(INSTALLED)-dev
	$(RUN) -m pytest -n $(WORKERS) $(ARGS)

# The notebooks, and NVRTC for every architecture.
test-slow: $(INSTALLED)-dev
	$(RUN) -m pytest -n $(WORKERS) -m slow $(ARGS)

# What depends on JAX's version, on the newest JAX, which needs a newer Python and which Flax does not follow.
# All operations share one primitive, so attention stands for them. The CUDA plugin compiles for an absent H100.
NEWER_PYTHON ?= PYENV_VERSION=3.12 python3.12
test-newest:
	$(NEWER_PYTHON) -m venv --clear build/newest
	build/newest/bin/pip install --quiet --no-compile . cupy-cuda13x "nvidia-cuda-nvrtc<14" filelock flatbuffers hypothesis pytest-xdist
	build/newest/bin/python -m pytest $(ARGS) \
		-k "unstable or translator or default or other_processes or [attention or -attention or whole_sequence" \
		$(addprefix tests/test_,unstable.py translator.py transformations.py sharding.py ring_attention.py other_processes.py)
	build/newest/bin/pip install --quiet --no-compile jax-cuda13-plugin
	JAX_PLATFORMS=cpu build/newest/bin/python -m pytest tests/test_ahead_of_time.py

# Builds the sdist and a wheel from it, installs that alone, and runs the demo from another folder.
test-wheel: $(INSTALLED)-dev
	rm -rf dist && $(RUN) -m build
	python3 -m venv --clear build/wheel
	build/wheel/bin/pip install --quiet --no-compile "$$(ls dist/*.whl)[demo]"
	cd build/wheel && test -f lib/*/site-packages/oajax/kernels/common/ptx.cuh && bin/oajax demo --steps 10

lint: $(INSTALLED)-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
