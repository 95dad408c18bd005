# Each target installs its dependencies into .venv. The only prerequisites are Python and a C++20 compiler,
# unless the target's comment lists more.
PYTHON ?= python3
VENV ?= .venv
VERSION := $(shell $(PYTHON) -c 'import sys; print(*sys.version_info[:2], sep=".")')
BUILD ?= build/python$(VERSION)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-warn-conflicts
INSTALL := $(PIP) --no-build-isolation --config-settings=build-dir=$(BUILD) --editable
CONFIGURE := $(BIN)/cmake -G Ninja --log-level=WARNING -DFASTNN_PYTHON=OFF -DFASTNN_WERROR=ON \
	-DCMAKE_UNITY_BUILD=ON -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python
XSIMD := $(shell grep -o 'pythran==[0-9.]*' pyproject.toml)
NATIVE_SOURCES := CMakeLists.txt pyproject.toml $(shell find cpp -type f)
CXX_FILES := $(shell find cpp bench/cpp tests/cpp -name '*.cpp' -o -name '*.h')
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test stress sanitize crosscheck check-arm check-clang wheel check-wheel lint format bench \
	bench-all bench-kernels bench-transformers clean

demo: $(VENV)/.installed
	$(BIN)/python examples/digits.py

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -q --ignore=tests/crosscheck

stress: $(VENV)/.with-test
	$(BIN)/python -m pytest -q --thorough tests/robustness tests/distributed $(ARGS)

# Python itself is not instrumented, so the sanitizer runtimes are preloaded and leak detection is disabled.
sanitize: RUNTIMES = $(shell $(CXX) -print-file-name=libasan.so):$(shell $(CXX) -print-file-name=libstdc++.so)
sanitize:
	SKBUILD_CMAKE_DEFINE=FASTNN_SANITIZE=ON SKBUILD_INSTALL_STRIP=false \
		$(MAKE) VENV=build/sanitize/venv BUILD=build/sanitize/cmake build/sanitize/venv/.with-test
	for isa in baseline avx2 avx512; do \
		FASTNN_ISA=$$isa LD_PRELOAD=$(RUNTIMES) ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		build/sanitize/venv/bin/python -m pytest -q --capture=sys tests/ops tests/layers tests/training/test_inference.py \
		tests/robustness/test_random_models.py tests/robustness/test_native.py $(ARGS) || exit 1; \
	done

crosscheck: $(VENV)/.with-crosscheck
	$(BIN)/python -m pytest -q tests/crosscheck

# Requires Debian's g++-aarch64-linux-gnu and qemu-user.
check-arm: $(VENV)/.tools
	$(CONFIGURE) -B build/arm -DFASTNN_CHECKS=ON -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/cmake --build build/arm
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/tests/cpp/checks

# Requires Debian's clang and libomp-dev.
check-clang:
	CXX=clang++ SKBUILD_CMAKE_DEFINE=FASTNN_WERROR=ON $(MAKE) VENV=build/clang/venv BUILD=build/clang/cmake test

# Builds a wheel for PYTHON that bundles the OpenMP runtime.
wheel: $(VENV)/.tools
	$(PIP) auditwheel patchelf
	rm -rf build/wheel dist
	$(PYTHON) -m venv build/wheel/venv
	build/wheel/venv/bin/pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$(BIN)/auditwheel repair --wheel-dir dist build/wheel/*.whl
	test $$(stat --format %s dist/*.whl) -lt 10000000

# Tests the wheel in a clean environment that also has EXTRA_PACKAGES installed.
check-wheel: wheel
	set -f; build/wheel/venv/bin/pip install --quiet '$(shell echo dist/*.whl)[test]' $(EXTRA_PACKAGES)
	build/wheel/venv/bin/python -m pytest -q $(if $(findstring torch,$(EXTRA_PACKAGES)),,--ignore=tests/crosscheck)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python .ci/tidy.py

format: $(VENV)/.with-lint
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

bench: $(VENV)/.with-bench
	$(BIN)/python bench/compare.py $(ARGS)

# Reproduces every timing table in docs/performance.md except the kernel and transformer tables. DATA is the directory of the
# datasets that bench/ecosystem.py lists. The MALLOC_ variables prevent malloc from releasing PyTorch's memory
# to the system after each step.
bench-all: export MALLOC_MMAP_THRESHOLD_ = 2147483647
bench-all: export MALLOC_TRIM_THRESHOLD_ = 2147483647
bench-all: TIMING_ARGS = --rounds 3 --seconds 0.3
bench-all: $(VENV)/.with-bench $(VENV)/.openvino
	for script in 'compare.py $(TIMING_ARGS) --memory --bfloat16 --json build/workloads.json' \
		'inference.py $(TIMING_ARGS)' 'inference.py $(TIMING_ARGS) --generated 18 --seed 2031' \
		features.py q_learning.py layers.py classic.py $(if $(DATA),'ecosystem.py --data $(DATA)' 'transformer.py $(DATA)/mr') \
		'ranks.py resnet20' scaling.py bound.py growth.py running.py \
		'compare.py $(TIMING_ARGS) --isa avx2 --peers pytorch' 'compare.py $(TIMING_ARGS) --generated 30 --seed 2027'; \
		do echo "$$script"; $(BIN)/python bench/$$script || exit 1; done

# OpenVINO's only missing dependency is its telemetry, without which it runs.
bench-transformers: $(VENV)/.with-bench
	$(PIP) --no-deps --upgrade openvino
	$(BIN)/python bench/transformer.py $(DATA)/mr $(ARGS)

# Requires Debian's libbenchmark-dev.
bench-kernels: $(VENV)/.tools
	$(CONFIGURE) -B build/kernels -DFASTNN_BENCHMARKS=ON
	$(BIN)/cmake --build build/kernels
	build/kernels/bench/cpp/kernels $(ARGS)

clean:
	rm -rf .venv build dist

# Replaces an environment of another Python version. PYTHON may be a symlink inside it, so it is resolved first.
$(VENV)/.python$(VERSION):
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 14) and sys.exit("PYTHON=$(PYTHON) is version $(VERSION), expected 3.14 or later: set PYTHON to a newer interpreter")'
	"$$($(PYTHON) -c 'import os, sys; print(os.path.realpath(sys.executable))')" -m venv --clear $(VENV)
	touch $@

# Only pythran's headers are used, so its dependencies are not installed.
$(VENV)/.tools: $(VENV)/.python$(VERSION) pyproject.toml
	$(PIP) --upgrade pip scikit-build-core pybind11 cmake ninja
	$(PIP) --no-deps $(XSIMD)
	touch $@

$(VENV)/.installed: $(VENV)/.tools $(NATIVE_SOURCES)
	@echo "Compiling the kernels, which takes about two minutes the first time."
	$(INSTALL) .
	touch $@

# Its only other dependency sends telemetry, and is optional.
$(VENV)/.openvino: $(VENV)/.installed
	$(PIP) --upgrade --no-deps openvino
	touch $@

$(VENV)/.with-%: $(VENV)/.installed
	$(INSTALL) '.[$*]'
	touch $@
