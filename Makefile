# Each target sets up .venv and installs mixprec there first, again whenever a source changes.
# ARGS goes to the program: make test ARGS="-k casts", make bench BENCH=conv ARGS="--isa avx2".

PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
TEST_JOBS ?= 2
BENCH ?= linear
# One in so many of each test's cases runs for the architectures and on other versions of torch.
ONE_IN ?= 1

BIN := $(abspath $(VENV))/bin
# Most installed modules are never imported, so each is compiled to bytecode on its first use.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(BIN)/python -m pip install --disable-pip-version-check --no-compile
# The lock lets targets run side by side.
PIP_INSTALL := flock $(VENV) $(PIP)
# Idle OpenMP threads must sleep, or they would take the cores from the other test processes.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n $(TEST_JOBS)
# Directories are listed too, so that deleting a file counts as a change.
SOURCES := pyproject.toml CMakeLists.txt \
	$(shell find csrc python $(wildcard third_party) -name __pycache__ -prune -o -print)
NATIVE := $(shell find csrc tests examples bench \
	-name '*.c' -o -name '*.cc' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
# The rest of csrc/ is checked a folder at a time, as it is compiled.
TIDIED_ALONE := $(filter-out %.h %.hpp,$(filter csrc/kernels/%,$(NATIVE)) $(filter-out csrc/%,$(NATIVE)))
TIDY := $(BIN)/clang-tidy --quiet --config-file=.clang-tidy
WHEELS := $(VENV)/wheel
TIDY_BUILD := build/lint
ISA_BUILD := build/isa
SANITIZED_BUILD := build/sanitized
ISA_CMAKE := $(BIN)/cmake -S . --log-level=WARNING -DMIXPREC_ISA_TESTS=ON

# These compile plug-ins, start several processes or train for a while.
SLOW_TESTS := tests/backends tests/compat/test_paddle_training.py tests/fuzz/test_fuzz.py \
	tests/distributed/test_two_ranks.py tests/executor/test_two_ranks.py \
	tests/executor/test_example.py tests/checkpoints/test_kills.py tests/safety/test_growth.py \
	tests/structure/test_missing_names.py tests/pretrained/test_other_loaders.py \
	tests/docs/test_samples.py tests/test_demo.py tests/test_fashion_mnist.py \
	tests/bench/test_benchmarks.py tests/compile/test_generate.py \
	tests/training/test_models.py tests/training/test_libraries.py
ARCHITECTURE_TESTS := tests/compile/test_architectures.py tests/training/test_architectures.py

# These lean hardest on torch's internals, so they also run on other versions of it.
TORCH_TESTS := tests/torch_internals tests/layers tests/autocast tests/optim \
	tests/compile/test_ordinary.py
OLDEST_TORCH ?= torch==2.9.0
NEWEST_TORCH ?= torch

.PHONY: test-architectures test-oldest-torch test-newest-torch
.PHONY: test test-slow test-isa test-sanitized test-large fuzz demo bench lint format check-wheel clean

# ARGS chooses among all tests, the slow ones too.
test: $(VENV)/test.installed
	$(PYTEST) --dist loadfile $(or $(ARGS),$(addprefix --ignore=,$(SLOW_TESTS) $(ARCHITECTURE_TESTS)))

test-slow: $(VENV)/test.installed
	$(PYTEST) --dist loadfile $(SLOW_TESTS) $(ARGS)

test-architectures: $(VENV)/test.installed
	$(PYTEST) --one-in=$(ONE_IN) $(ARCHITECTURE_TESTS) $(ARGS)

# That torch goes in a folder ahead of the environment's own, which supplies all other packages.
test-oldest-torch test-newest-torch: test-%-torch: $(VENV)/test.installed $(VENV)/%-torch.ready
	cat $(VENV)/$*-torch.ready
	PYTHONPATH=$(abspath $(VENV))/$*-torch $(PYTEST) --dist loadfile --one-in=$(ONE_IN) \
		$(or $(ARGS),$(TORCH_TESTS))

# Runs the kernels that this CPU may lack. docs/internals/emulation.md lists the packages for it.
test-isa: $(VENV)/test.installed $(VENV)/cmake.ready $(ISA_BUILD)/bochs
	$(ISA_CMAKE) -B $(ISA_BUILD)/x86_64
	$(ISA_CMAKE) -B $(ISA_BUILD)/aarch64 -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(BIN)/cmake --build $(ISA_BUILD)/x86_64 -j $(JOBS) -- -s
	$(BIN)/cmake --build $(ISA_BUILD)/aarch64 -j $(JOBS) -- -s
	ISA_BUILD=$(ISA_BUILD) $(PYTEST) --dist worksteal tests/isa $(ARGS)

fuzz: $(VENV)/test.installed
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# The C++ code under ASan and UBSan, built with Clang. ARGS="--seconds 600" fuzzes it.
test-sanitized: $(VENV)/cmake.ready
	$(BIN)/cmake -S . -B $(SANITIZED_BUILD) --log-level=WARNING -DMIXPREC_SANITIZED_TESTS=ON \
		-DCMAKE_CXX_COMPILER=clang++
	$(BIN)/cmake --build $(SANITIZED_BUILD) -j $(JOBS) -- -s
	OMP_WAIT_POLICY=passive $(SANITIZED_BUILD)/tests/native/check_native $(ARGS)

# Tensors of more than 2^31 elements, one test at a time. It needs 16 GB of free memory.
test-large: $(VENV)/test.installed
	TEST_LARGE=1 $(BIN)/python -m pytest tests/safety/test_large.py $(ARGS)

demo: $(VENV)/examples.installed
	$(BIN)/python -m mixprec info
	$(BIN)/python examples/demo.py $(ARGS)

bench: $(VENV)/bench.installed
	$(BIN)/python -m bench $(BENCH) $(ARGS)

lint: $(VENV)/lint.installed $(VENV)/cmake.ready $(VENV)/actionlint.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(VENV)/actionlint/bin/actionlint .github/workflows/*.yml
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/cmake -S . -B $(TIDY_BUILD) --log-level=WARNING -DMIXPREC_UNITY=ON \
		-DPython_EXECUTABLE=$(BIN)/python -Dpybind11_DIR="$$($(BIN)/python -m pybind11 --cmakedir)"
	printf '%s\n' $(TIDY_BUILD)/CMakeFiles/*/Unity/*.cxx $(TIDIED_ALONE) \
		| xargs -n 1 -P $(JOBS) $(TIDY) -p $(TIDY_BUILD)

format: $(VENV)/lint.installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

check-wheel: $(VENV)/wheel.ready
	$(BIN)/python .ci/check_wheel.py $(WHEELS)/*.whl

clean:
	rm -rf .venv build dist

include tests/systems/systems.mk

$(ISA_BUILD)/bochs:
	tests/isa/bochs/fetch $@

$(VENV)/torch.ready:
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) "$(TORCH)" numpy psutil tqdm
	touch $@

$(VENV)/oldest-torch.ready: OTHER_TORCH = $(OLDEST_TORCH)
$(VENV)/newest-torch.ready: OTHER_TORCH = $(NEWEST_TORCH)
$(VENV)/oldest-torch.ready $(VENV)/newest-torch.ready: $(VENV)/%-torch.ready: | $(VENV)/torch.ready
	rm -rf $(VENV)/$*-torch
	$(PIP) --quiet --no-warn-conflicts --target $(VENV)/$*-torch "$(OTHER_TORCH)"
	PYTHONPATH=$(VENV)/$*-torch $(BIN)/python -c "import torch; print(torch.__version__)" >$@.new
	mv $@.new $@

$(VENV)/actionlint.ready: | $(VENV)/torch.ready
	micromamba create --quiet --yes --channel conda-forge --prefix $(abspath $(VENV))/actionlint actionlint
	touch $@

$(VENV)/cmake.ready: $(VENV)/torch.ready
	$(PIP_INSTALL) cmake
	touch $@

# One build serves every extra. The version does not change with the sources, so it is forced in.
$(VENV)/wheel.ready: $(VENV)/torch.ready $(SOURCES)
	rm -rf $(WHEELS)
	$(BIN)/python -m pip wheel --disable-pip-version-check --no-deps --wheel-dir $(WHEELS) .
	$(PIP_INSTALL) --force-reinstall --no-deps $(WHEELS)/*.whl
	touch $@

$(VENV)/%.installed: $(VENV)/wheel.ready
	$(PIP_INSTALL) "$(TORCH)" "$$(echo $(WHEELS)/*.whl)[$*]"
	touch $@
