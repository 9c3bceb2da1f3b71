PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc tests benchmarks -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: build demo docs test test-floors test-oldest-triton sanitize lint bench bench-host bench-images bench-interfaces gpu-report gpu-wheels

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --upgrade pip
	CMAKE_ARGS=-DPDA_FAST_CUDA=OFF $(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

build: .venv/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

demo: build
	$(BIN)/pda-fast demo

docs: build
	$(BIN)/python docs/write_reference.py

# One thread a worker, since OpenMP threads that share a core spin. Tests of threading set their own count.
TEST_THREADS := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
TEST_OPTIONS := --quiet --numprocesses auto --maxprocesses 4 --dist worksteal

test: build
	$(TEST_THREADS) $(BIN)/pytest $(TEST_OPTIONS)

# The oldest releases that pyproject.toml allows. The second install adds the tools, and upgrades nothing.
test-floors: FLOORS := CMAKE_ARGS=-DPDA_FAST_CUDA=OFF $(BIN)/uv pip install --quiet --python build/floors
test-floors: .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/floors
	$(FLOORS) --resolution lowest-direct --editable '.[mat,onnx,parquet,tensorboard]'
	$(FLOORS) --requirement pyproject.toml --extra test
	$(TEST_THREADS) build/floors/bin/pytest $(TEST_OPTIONS)

# The Triton of the oldest torch that is supported. It has faults that later ones hide, and another launcher.
build/oldest-triton: .venv/installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $@ 'triton==3.6.*'
	touch $@

test-oldest-triton: build build/oldest-triton
	PYTHONPATH=$(CURDIR)/build/oldest-triton OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal \
		tests/ops/test_triton_compiles.py tests/ops/test_replay.py -k "sm_100 or sm_103 or trap or stub"

# The CPU kernels' tests again, on a copy built with AddressSanitizer and UndefinedBehaviorSanitizer.
sanitize: .venv/installed
	CMAKE_ARGS="-DPDA_FAST_CUDA=OFF -DCMAKE_CXX_FLAGS_RELEASE='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'" \
		$(BIN)/python setup.py --quiet build --build-lib build/sanitized --build-temp build/sanitized-objects
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/pytest --quiet --capture=sys -o pythonpath="build/sanitized ." tests/ops tests/selective_sgd/test_steps.py tests/loss/test_inputs.py \
		-k "cpu and not (compiling or huge or 100000 or unbiased)"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# Huge pages make stock PyTorch up to twice as fast on these shapes, and make no difference to pda_fast.
bench: build
	rm -rf build/bench
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/python -m benchmarks.cpu_suite
	$(BIN)/python -m benchmarks.cpu_report

bench-host: build
	@$(BIN)/python -m benchmarks.host

# OFFICE31 is a directory of {amazon,webcam}/<class>/*.jpg. The generated tree is 1.28 million hard links.
bench-images: build
	$(BIN)/python -m benchmarks.images.loader
	$(BIN)/python -m benchmarks.images $(or $(OFFICE31),$(error Set OFFICE31 to the dataset's directory))

bench-interfaces: build
	$(BIN)/python -m benchmarks.interfaces

# Uses the torch that is already installed, and never the network. `make gpu-wheels` fetches the few tools
# that it needs besides, to be copied along to a machine that is offline.
GPU_PYTHON ?= $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
GPU_TOOLS := 'setuptools<82' pybind11 pytest pytest-xdist hypothesis
GPU_PYTHON_VERSION ?= 3.12

gpu-report: export PYTHONPATH := $(CURDIR)/build/gpu-tools:$(PYTHONPATH)
gpu-report:
	if [ -d .wheels ]; then $(GPU_PYTHON) -m pip install --quiet --no-index --find-links .wheels --upgrade \
		--target build/gpu-tools $(GPU_TOOLS); fi
	$(GPU_PYTHON) setup.py --quiet build_ext --inplace
	$(GPU_PYTHON) -m benchmarks.gpu_report

gpu-wheels:
	$(PYTHON) -m pip download --quiet --only-binary :all: --python-version $(GPU_PYTHON_VERSION) --dest .wheels $(GPU_TOOLS)
