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
	.venv/bin/python -m pip install --quiet --editable ".[$*$(CUDA)]"
	touch $@
INSTALLED := .venv/installed
RUN := .venv/bin/python
endif

WORKERS ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$((n < 12 ? n : 12)))

.PHONY: demo test lint
.DEFAULT_GOAL := demo

demo: $(INSTALLED)-demo
	$(RUN) -m oajax demo $(ARGS)

test: $(INSTALLED)-dev
	$(RUN) -m pytest -n $(WORKERS) $(ARGS)

lint: $(INSTALLED)-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
