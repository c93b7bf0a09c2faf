# Shortcuts over CMake's presets. PRESET is release, cpu or all-gpus.
PRESET ?= release
JOBS ?= $(shell nproc)
BUILD := build/$(PRESET)
PYTHON := $(CURDIR)/build/deps/venv/bin/python

.PHONY: run test test-cpp test-python test-newest test-oldest extension test-install sanitize-gpu sanitize-cpu other-gpus build configure lint clean

run: configure
	cmake --build --preset $(PRESET) -j $(JOBS) --target fuse8_cli
	$(BUILD)/bin/fuse8 demo

test: test-cpp test-python

test-cpp: build
	ctest --preset $(PRESET)

PYTEST = PYTHONPATH=$(CURDIR)/$(BUILD)/python $(1) -m pytest -q -rs

extension: configure
	scripts/setup.sh python
	cmake --preset $(PRESET) -DFUSE8_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON)
	cmake --build --preset $(PRESET) -j $(JOBS) --target _core

test-python: extension
	scripts/lint_python.sh
	$(call PYTEST,$(PYTHON)) tests/python tests/python_tools

# The same extension under other versions of PyTorch and transformers.
test-newest test-oldest: test-%: extension
	scripts/setup.sh $*
	$(call PYTEST,build/deps/$*/bin/python) tests/python

test-install: build
	scripts/setup.sh python
	tests/install/run.sh $(BUILD)

# Every family of kernels under each of compute-sanitizer's tools. It needs a GPU.
sanitize-gpu: build
	scripts/sanitize_gpu.sh $(BUILD)/bin/fuse8_tests

# The CPU suite under ASan and UBSan, and the handles and the plan registry under TSan.
sanitize-cpu:
	$(MAKE) test-cpp PRESET=asan
	$(MAKE) test-cpp PRESET=tsan

other-gpus: configure
	cmake --build --preset $(PRESET) -j $(JOBS) --target fuse8_other_gpus

build: configure
	cmake --build --preset $(PRESET) -j $(JOBS)

configure:
	scripts/setup.sh build
	cmake --preset $(PRESET)

lint:
	scripts/setup.sh lint
	scripts/lint.sh

clean:
	rm -rf build
