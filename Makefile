# docs/development.md describes the targets.
PYTHON ?= python3
VENV ?= .venv
CONDA ?= .conda
JOBS ?= $(shell nproc)

BIN := $(abspath $(VENV))/bin
HOT := $(shell find aioze -name '*.pxd')
SOURCES := pyproject.toml setup.py $(shell find aioze/_native -name '*.[ch]') $(HOT) $(HOT:.pxd=.py)
READY := $(VENV)/.test
PYTEST := $(BIN)/pytest -q
QUICK := $(PYTEST) -m 'not once'

# Without bytecode, each of the hundreds of processes that the tests start compiles NumPy again.
unexport PYTHONDONTWRITEBYTECODE

HAS_POCL := /sbin/ldconfig -p | grep -q libpocl.so.2

# Goes on without something optional, except in CI.
lacking = echo "$@: $(1) is missing"; test -z "$$CI"

ifneq ($(wildcard $(CONDA)/lib/libze_loader.so.1),)
export AIOZE_TEST_LOADER := $(abspath $(CONDA))/lib
endif

# The checkout, the wheel and the trial installs compile alike, so the caches spare all but the
# first, and the suite tests the very objects that the wheel holds.
SYSROOT := $(abspath $(wildcard $(CONDA)/*-conda-linux-gnu/sysroot))
OLD_GLIBC := --sysroot=$(SYSROOT) -B$(SYSROOT)/usr/lib64 -L$(SYSROOT)/lib64
# Debian keeps a part of its Python's headers among the system's.
COMPILER := $(CC) $(if $(SYSROOT),$(OLD_GLIBC) -idirafter /usr/include)
BUILD := AIOZE_WERROR=1 CC='$(shell command -v ccache) $(COMPILER)' LDSHARED='$(COMPILER) -shared' \
	CCACHE_NOHASHDIR=1 CYTHON_CACHE_DIR=$(CURDIR)/build/cython-cache

# The longest come first.
CHECKS := test-host test-installs test-tsan test-asan test-pocl test-lowest test-current-loader \
	test-system-loader test-uncompiled test-tiles lint docs

.PHONY: demo quick test $(CHECKS) test-cuda test-cuda-sanitized test-intel conda torch dpnp dist
$(CHECKS): export AIOZE_DEVICE := cpu

demo: $(VENV)/.demo
	$(BIN)/python examples/photo_pipeline.py

quick: $(READY)
	$(BIN)/ruff check .
	AIOZE_DEVICE=cpu $(QUICK) -x -n auto --maxprocesses 4

test: $(READY)
	@$(MAKE) --no-print-directory --jobs $(JOBS) --keep-going --output-sync $(CHECKS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict

test-host: $(READY)
	AIOZE_CPU_SHAPE=host $(PYTEST) -n auto --maxprocesses 4

test-uncompiled: $(READY)
	AIOZE_CPU_SHAPE=integrated AIOZE_TEST_UNCOMPILED=1 $(QUICK)

test-tiles: $(READY)
	AIOZE_CPU_SHAPE=tiles AIOZE_LISTS=regular AIOZE_TEST_LOOP=uvloop $(QUICK)

# These are marked `once`, but depend on the compiler.
ALSO_ON_POCL := tests/programs/test_image_kernels.py \
	$(addprefix tests/fusion/test_fusion.py::test_,every_kind_of_kernel ufuncs_at_their_edges)

test-pocl: $(READY)
	if $(HAS_POCL); then export AIOZE_CPU_SHAPE=host AIOZE_OPENCL_RUNTIME=libpocl.so.2; \
		$(PYTEST) -m 'not once and not beyond_pocl' && $(PYTEST) $(ALSO_ON_POCL); \
	else $(call lacking,pocl-opencl-icd); fi

test-cuda: $(READY)
	AIOZE_DEVICE=cuda $(PYTEST) -n auto --maxprocesses 4

# Debian unstable changes every day, so this is not a part of `make test`.
INTEL ?= build/intel
test-intel: $(READY)
	tests/scripts/fetch_intel.sh $(INTEL)
	AIOZE_DEVICE=cpu AIOZE_TEST_INTEL=$(abspath $(INTEL)) $(PYTEST) -n $(JOBS) tests/current_intel.py

# Loaders

VALIDATED := ZE_ENABLE_ALT_DRIVERS=$(CURDIR)/aioze/_native/_cpu_driver.abi3.so \
	ZE_ENABLE_VALIDATION_LAYER=1 ZE_ENABLE_PARAMETER_VALIDATION=1

test-system-loader: $(READY)
	if $(BIN)/python -c 'import ctypes; ctypes.CDLL("libze_loader.so.1")' 2>/dev/null; \
	then export $(VALIDATED); else $(call lacking,libze1); fi && AIOZE_CPU_SHAPE=legacy $(QUICK)

test-current-loader: $(READY)
ifdef AIOZE_TEST_LOADER
	$(VALIDATED) AIOZE_CPU_SHAPE=discrete CC='$(CC)' tests/scripts/checked.sh $(QUICK)
else
	@$(call lacking,the loader from 'make conda')
	AIOZE_CPU_SHAPE=discrete $(QUICK)
endif

# Sanitizers

# The paths of the test files with these names, in whichever folder each is.
tests_named = $(sort $(foreach name,$(1), \
	$(or $(wildcard $(CURDIR)/tests/*/test_$(name).py),$(error there is no test_$(name).py))))

NATIVE_TESTS := copies file_commands fills launch long_runs events queues ordering driver_lists \
	driver_memory driver_timestamps

test-asan: $(READY)
	AIOZE_CPU_SHAPE=tiles CC='$(CC)' tests/scripts/sanitized.sh address,undefined $(BIN)/python \
		$(call tests_named,$(NATIVE_TESTS) interop modules strict_driver)

test-tsan: $(READY)
	AIOZE_CPU_SHAPE=host CC='$(CC)' tests/scripts/sanitized.sh thread $(BIN)/python \
		$(call tests_named,$(NATIVE_TESTS) running_ahead)

BRIDGE_TESTS := $(call tests_named,$(NATIVE_TESTS) \
	cuda cuda_neighbours graphs launch_options memory modules profile)

test-cuda-sanitized: export AIOZE_DEVICE := cuda
test-cuda-sanitized: $(READY)
	CC='$(CC)' tests/scripts/sanitized.sh address,undefined $(BIN)/python $(BRIDGE_TESTS)
	CC='$(CC)' tests/scripts/sanitized.sh thread $(BIN)/python $(BRIDGE_TESTS)
	tests/scripts/memchecked.sh $(BIN)/python $(JOBS) tests/*/test_*.py

# Packages

dist: $(READY)
	rm -rf dist build/dist
	$(BUILD) $(BIN)/uv build --quiet --python $(BIN)/python --out-dir build/dist
	PATH="$(BIN):$$PATH" auditwheel repair --strip --wheel-dir dist build/dist/*.whl \
		$(if $(SYSROOT),--plat manylinux_2_17_$(shell uname -m))
	cp build/dist/*.tar.gz dist/

test-installs: dist
	$(BUILD) tests/scripts/installs.sh $(BIN)

# Python 3.11 has no eager tasks, so this run takes the Python 3.12 of `make conda` if it is there.
EAGER_ENV := $(abspath $(CONDA))/envs/python312
EAGER_PYTHON := $(wildcard $(EAGER_ENV)/bin/python)

# From this folder, the processes that the tests start would import the checkout.
test-lowest: dist
	$(if $(EAGER_PYTHON),,@$(call lacking,the Python from 'make conda'))
	$(BUILD) tests/scripts/lowest.sh $(BIN) $(EAGER_PYTHON)
	cd build/lowest && AIOZE_CPU_SHAPE=legacy AIOZE_LISTS=immediate \
		AIOZE_TEST_LOOP=$(if $(EAGER_PYTHON),eager,asyncio) \
		bin/pytest -q -m 'not once' $(CURDIR)/tests

# Environments

conda:
	micromamba create --quiet --yes --prefix $(abspath $(CONDA)) --channel conda-forge \
		'level-zero>=1.33' sysroot_linux-$(subst x86_,,$(shell uname -m))=2.17
	micromamba create --quiet --yes --prefix $(EAGER_ENV) --channel conda-forge python=3.12

# It is not in the test extra, since its usual build brings gigabytes of CUDA libraries along.
torch: | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0

# Nor is this, which brings 1.3 GB of oneMKL along.
dpnp: | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python 'dpnp==0.20.*'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

# Where PoCL is installed, the demo does without Intel's far larger runtime.
$(VENV)/.demo: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$$($(HAS_POCL) || echo cpu,)examples]"
	touch $@

$(READY): $(SOURCES) | $(BIN)/uv
	$(BUILD) $(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package aioze \
		--editable '.[test]'
	touch $@ $(VENV)/.demo
