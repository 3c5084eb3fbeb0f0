# Builds for Windows and macOS on x86-64 Linux. docs/internals/systems.md lists what that needs.

WINDOWS := $(abspath build/windows)
MACOS := $(abspath build/macos)
WINDOWS_TESTS ?= tests/systems tests/ops tests/layers tests/compile/test_ordinary.py \
	tests/checkpoints/test_resume.py tests/released
PYTHON_VERSION = $(shell $(BIN)/python -c "import sys; print(*sys.version_info[:2], sep='.')")
PYTHON_TAG = $(subst .,,$(PYTHON_VERSION))
CONDA_PYTHON = micromamba create --quiet --yes --channel conda-forge python=$(PYTHON_VERSION)
WINDOWS_INSTALL = $(PIP) --quiet --no-warn-conflicts --upgrade --platform win_amd64 \
	--only-binary=:all: --target $(WINDOWS)/python/Lib/site-packages
# pip picks dependencies for the system that it runs on, so torch's and colorama are named here.
WINDOWS_PACKAGES := filelock fsspec jinja2 networkx setuptools sympy typing-extensions colorama \
	numpy psutil tqdm pytest pytest-xdist hypothesis ml_dtypes safetensors transformers \
	diffusers onnx onnxruntime onnxscript
# Wine lacks a NUMA call of Intel's OpenMP. Its own C runtime lacks a function that numpy calls, and
# its C++ runtime crashes on torch's exceptions.
WINE_DLLS := mscoree,mshtml,winedbg.exe=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b
WINE := env -u PYTHONPATH WINEPREFIX=$(WINDOWS)/wine WINEDEBUG=-all KMP_AFFINITY=disabled \
	WINEDLLOVERRIDES="$(WINE_DLLS)" OMP_WAIT_POLICY=passive wine
# Python cannot write to a file that Wine inherited, so it gets a pipe.
WINE_PYTHON := bash -o pipefail -c '"$$@" </dev/null 2>&1 | cat' - $(WINE) $(WINDOWS)/python/python.exe
WINDOWS_DLL := $(BIN)/python -m ziglang cc -target x86_64-windows-gnu -shared -O2 -I csrc/include
export ZIG_GLOBAL_CACHE_DIR := $(abspath build/zig)

.PHONY: test-windows check-macos

test-windows: $(WINDOWS)/wheel.installed $(WINDOWS)/wine.ready $(VENV)/test.installed
	$(BIN)/python tests/systems/int8_bits.py $(WINDOWS)/linux_bits.pt
	$(WINDOWS_DLL) examples/plugin/plain_c.c -o $(WINDOWS)/plain_c.dll
	$(WINDOWS_DLL) tests/systems/bcryptprimitives.c -o $(WINDOWS)/python/bcryptprimitives.dll
	$(WINE_PYTHON) -m mixprec selftest
	$(WINE_PYTHON) -m pytest -p no:cacheprovider -n $(TEST_JOBS) --dist loadfile \
		$(or $(ARGS),$(WINDOWS_TESTS))

$(VENV)/zig.ready: $(VENV)/cmake.ready
	$(PIP_INSTALL) $$(grep -o 'ziglang==[0-9.]*' pyproject.toml) ninja pybind11 scikit-build-core
	touch $@

$(WINDOWS)/python.ready: | $(VENV)/torch.ready
	rm -rf $(WINDOWS)/python
	$(CONDA_PYTHON) --prefix $(WINDOWS)/python --platform win-64
	$(WINDOWS_INSTALL) $(WINDOWS_PACKAGES)
	$(WINDOWS_INSTALL) --no-deps "$(TORCH)" accelerate peft
	touch $@

$(WINDOWS)/wine.ready:
	mkdir -p $(WINDOWS)
	$(WINE) winecfg -v win10
	touch $@

$(WINDOWS)/wheel.installed: $(WINDOWS)/python.ready $(VENV)/zig.ready $(SOURCES)
	rm -rf $(WINDOWS)/wheel
	PATH=$(BIN):$$PATH _PYTHON_HOST_PLATFORM=win-amd64 \
		$(BIN)/python -m pip wheel --disable-pip-version-check --no-deps --no-build-isolation \
		--wheel-dir $(WINDOWS)/wheel --config-settings build-dir=$(WINDOWS)/cmake \
		--config-settings cmake.define.MIXPREC_ZIG=x86_64-windows-gnu \
		--config-settings cmake.define.PYTHON_MODULE_EXTENSION=.cp$(PYTHON_TAG)-win_amd64.pyd \
		--config-settings cmake.define.Python_INCLUDE_DIR=$(WINDOWS)/python/include \
		--config-settings cmake.define.Python_LIBRARY=$(WINDOWS)/python/libs/python$(PYTHON_TAG).lib .
	$(WINDOWS_INSTALL) --no-deps $(WINDOWS)/wheel/*.whl
	touch $@

$(MACOS)/python.ready: | $(VENV)/torch.ready
	rm -rf $(MACOS)/python
	$(CONDA_PYTHON) --prefix $(MACOS)/python --platform osx-arm64 --no-deps
	touch $@

# Nothing can run it here. Every backend must build, and no OpenMP runtime be linked.
check-macos: $(MACOS)/python.ready $(VENV)/zig.ready
	$(BIN)/cmake -S . -B $(MACOS)/cmake -G Ninja --log-level=WARNING -DMIXPREC_ZIG=aarch64-macos \
		-DCMAKE_MAKE_PROGRAM=$(BIN)/ninja -DPython_EXECUTABLE=$(BIN)/python \
		-DPython_INCLUDE_DIR=$(MACOS)/python/include/python$(PYTHON_VERSION) \
		-DPYTHON_MODULE_EXTENSION=.so
	! grep LEFT_OUT $(MACOS)/cmake/generated/backend_list.inc
	$(BIN)/cmake --build $(MACOS)/cmake -j $(JOBS)
	grep -qa /usr/lib/libSystem $(MACOS)/cmake/_C.so
	! grep -qaE 'omp[0-9.]*\.dylib' $(MACOS)/cmake/_C.so
