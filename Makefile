# Shortcuts over CMake's presets. PRESET is release, cpu or all-gpus.
PRESET ?= release
JOBS ?= $(shell nproc)
BUILD := build/$(PRESET)
PYTHON := $(CURDIR)/build/deps/venv/bin/python

.PHONY: run test test-cpp test-python test-install sanitize-gpu sanitize-cpu other-gpus build configure lint clean

run: configure
	cmake --build --preset $(PRESET) -j $(JOBS) --target fuse8_cli
	$(BUILD)/bin/fuse8 demo

test: test-cpp test-python

test-cpp: build
	ctest --preset $(PRESET)

test-python: configure
	scripts/setup.sh python
	scripts/lint_python.sh
	cmake --preset $(PRESET) -DFUSE8_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON)
	cmake --build --preset $(PRESET) -j $(JOBS) --target _core
	PYTHONPATH=$(CURDIR)/$(BUILD)/python $(PYTHON) -m pytest -q -rs bench tests/python tests/python_tools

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
