# Shortcuts over CMake's presets. PRESET is release, cpu or all-gpus.
PRESET ?= release
JOBS ?= $(shell nproc)
BUILD := build/$(PRESET)

.PHONY: run test build configure lint clean

run: configure
	cmake --build --preset $(PRESET) -j $(JOBS) --target fuse8_cli
	$(BUILD)/bin/fuse8 demo

test: build
	scripts/setup.sh python
	build/deps/venv/bin/python -m pytest -q bench
	ctest --preset $(PRESET)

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
