PYTHON ?= python3
VENV ?= .venv
PY = $(VENV)/bin/python

.PHONY: run test lint bench rates accuracy

run: $(VENV)/.experiments
	$(PY) -m experiments.demo

test: $(VENV)/.dev
	$(PY) -m pytest -q -n auto -W error $(ARGS)

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bench rates accuracy: $(VENV)/.experiments
	$(PY) -m experiments.$@ $(ARGS)

$(PY):
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra.
$(VENV)/.experiments $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(PY)
	$(PY) -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
