# By default everything runs in .venv, which is made on first use.
# With PYTHON=python3, the package goes into that interpreter instead, and nothing is downloaded.

ifdef PYTHON
.PHONY: install-demo install-test
install-demo install-test:
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --no-index --editable .
INSTALLED := install
RUN := $(PYTHON)
else
# The extra for this machine's driver. Without a GPU, the tests still compile for one.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.* Version: \([0-9]*\).*/\1/p')
CUDA := $(if $(DRIVER),$(if $(filter 12,$(DRIVER)),cuda12,cuda13))
.venv/installed-demo: EXTRAS := demo $(CUDA)
.venv/installed-test: EXTRAS := test $(or $(CUDA),nvrtc13)
.venv/installed-%: pyproject.toml $(wildcard kernels/launcher/*)
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[$$(echo $(EXTRAS) | tr ' ' ,)]"
	touch $@
INSTALLED := .venv/installed
RUN := .venv/bin/python
endif

# More than four would pass 8 GB of memory.
WORKERS ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$((n < 4 ? n : 4)))

.PHONY: demo wheel test test-slow test-all test-newest test-wheel lint
.DEFAULT_GOAL := demo

demo: $(INSTALLED)-demo
	$(RUN) -m oajax demo $(ARGS)

test: $(INSTALLED)-test
	$(RUN) -m pytest -n $(WORKERS) $(ARGS)

# The notebooks, and NVRTC for every architecture.
test-slow: $(INSTALLED)-test
	$(RUN) -m pytest -n $(WORKERS) -m slow $(ARGS)

# Both in one run, so that the workers start and drain only once.
test-all: $(INSTALLED)-test
	$(RUN) -m pytest -n $(WORKERS) -m "slow or not slow" $(ARGS)

# What depends on JAX's version, on the newest JAX, which needs a newer Python and which Flax does not follow.
# All operations share one primitive, so attention stands for them. The CUDA plugin compiles for an absent H100.
NEWER_PYTHON ?= PYENV_VERSION=3.12 python3.12
test-newest:
	$(NEWER_PYTHON) -m venv --clear build/newest
	build/newest/bin/pip install --quiet --no-compile ".[nvrtc13]" filelock flatbuffers hypothesis pytest-xdist
	build/newest/bin/python -m pytest $(ARGS) \
		-k "unstable or check_invariant or translator or default or other_processes or [attention or -attention or whole_sequence" \
		tests/translator tests/devices $(addprefix tests/runtime/test_,unstable.py other_processes.py) \
		$(addprefix tests/all_operations/test_,transformations.py derivatives.py check_invariant.py)
	build/newest/bin/pip install --quiet --no-compile jax-cuda13-plugin
	JAX_PLATFORMS=cpu build/newest/bin/python -m pytest tests/runtime/test_ahead_of_time.py tests/devices/test_traffic.py

# A manylinux wheel in dist, built from the sdist. It needs a glibc and a libstdc++ as new as this machine's.
wheel:
	rm -rf dist build/plain
	python3 -m venv build/tools
	build/tools/bin/pip install --quiet --no-compile auditwheel build patchelf
	build/tools/bin/python -m build --outdir build/plain >build/wheel.log
	PATH="$$PWD/build/tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/plain/*.whl

test-wheel: wheel
	tests/support/installs.sh dist/*.whl

lint: $(INSTALLED)-test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
