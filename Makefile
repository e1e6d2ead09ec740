PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HOT := $(shell find aioze -name '*.pxd')
SOURCES := pyproject.toml setup.py $(shell find aioze/_native -name '*.[ch]') $(HOT) $(HOT:.pxd=.py)
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4
QUICK := $(PYTEST) -m 'not once'

.PHONY: demo test test-shapes test-loader test-cuda lint

demo: $(VENV)/.demo
	$(BIN)/python examples/photo_pipeline.py

test: lint test-shapes test-loader

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-shapes: $(VENV)/.test
	AIOZE_DEVICE=cpu AIOZE_CPU_SHAPE=host $(PYTEST)
	AIOZE_DEVICE=cpu AIOZE_CPU_SHAPE=integrated AIOZE_TEST_UNCOMPILED=1 $(QUICK)
	AIOZE_DEVICE=cpu AIOZE_CPU_SHAPE=tiles AIOZE_LISTS=regular $(QUICK)
	AIOZE_DEVICE=cpu AIOZE_CPU_SHAPE=legacy $(QUICK)
	AIOZE_DEVICE=cpu AIOZE_CPU_SHAPE=legacy AIOZE_LISTS=immediate $(QUICK)

# The remaining shape, behind the system's Level Zero loader and its validation layer.
test-loader: $(VENV)/.test
	@if [ -n "$$CI" ] || $(BIN)/python -c 'import ctypes; ctypes.CDLL("libze_loader.so.1")' 2>/dev/null; \
	then set -x; \
		ZE_ENABLE_ALT_DRIVERS=$(CURDIR)/aioze/_native/_cpu_driver.abi3.so \
		ZE_ENABLE_VALIDATION_LAYER=1 ZE_ENABLE_PARAMETER_VALIDATION=1 \
		AIOZE_DEVICE=cpu AIOZE_CPU_SHAPE=discrete $(QUICK); \
	else echo "running without the Level Zero loader: libze1 is not installed"; \
		AIOZE_DEVICE=cpu AIOZE_CPU_SHAPE=discrete $(QUICK); fi

test-cuda: $(VENV)/.test
	AIOZE_DEVICE=cuda $(PYTEST)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[cpu,examples]'
	touch $@

$(VENV)/.test: $(SOURCES) | $(BIN)/python
	AIOZE_WERROR=1 $(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@ $(VENV)/.demo
