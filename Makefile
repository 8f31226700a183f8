PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
PY = $(VENV)/bin/python

.PHONY: run test lint bench rates accuracy compare training endurance libauc lifelines

run: $(VENV)/.experiments
	$(PY) -m experiments.demo

# Without bytecode, each process that a test starts spends seconds on its imports.
test: $(VENV)/.dev
	PYTHONDONTWRITEBYTECODE= $(PY) -m pytest -q -n auto --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

rates accuracy compare training endurance: $(VENV)/.experiments
	$(PY) -m experiments.$@ $(ARGS)

bench: $(VENV)/.experiments
	$(PY) -m experiments.bench $(ARGS)
	$(PY) -m experiments.scaling
	$(PY) -m experiments.time_to_accuracy
	$(PY) -m experiments.training_cost
	$(PY) -m experiments.surface

# LibAUC's losses need none of the many packages that it asks for, but PyTorch.
libauc: $(VENV)/.experiments
	$(PY) -m pip install --quiet torch
	$(PY) -m pip install --quiet --no-deps libauc==2.0.1
	$(PY) -m experiments.versus_libauc $(ARGS)

# lifelines asks for an older pandas, but runs on ours.
lifelines: $(VENV)/.dev
	$(PY) -m pip install --quiet --no-deps lifelines autograd autograd-gamma
	$(PY) -m experiments.versus_lifelines

$(PY):
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra.
$(VENV)/.experiments $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(PY)
	$(PY) -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
