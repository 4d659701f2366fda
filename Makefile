# Each target sets up what it needs in .venv. Needed on the machine: Python 3.10 or later with its headers, and a C compiler.
PYTHON ?= python3
BIN := .venv/bin
COMPILED := setup.py pyproject.toml $(shell find pyfmrt -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi' -o -name '*.h')
STUBS := $(shell find pyfmrt -name '*.pyi')
SANITIZE := PYTHON="$(CURDIR)/$(BIN)/python" tools/sanitize
WITH_TOOLS := PATH="$(CURDIR)/.venv/toolchains/bin:$$PATH"
EXAMPLES := tests/capi/test_capi_examples.py
WORKERS ?= auto
IN_PARALLEL := --numprocesses $(WORKERS) --dist loadgroup
# Tests start many interpreters, each of which would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo quick test lib toolchains test-lib test-c test-bindings lint docs build-sanitized sanitize sanitize-quick bench packaging lowest clean
.PRECIOUS: .venv/.group-%

build: .venv/.built

demo: build
	$(BIN)/pyfmrt demo

# For the everyday loop: all but the tests marked slow.
quick: build .venv/.group-test $(BIN)/redis-server
	$(BIN)/python -m pytest $(IN_PARALLEL) -m "not slow"

test: build .venv/.group-test $(BIN)/redis-server
	$(BIN)/python -m pytest $(IN_PARALLEL)

# libpyfmrt, in build/libpyfmrt: see docs/reference/c-library.md.
lib: .venv/.installed
	$(BIN)/python tools/build_lib.py

test-lib: test-c test-bindings

toolchains:
	$(MAKE) -C bindings toolchains

test-c: lib toolchains build .venv/.group-test
	$(WITH_TOOLS) cppcheck --quiet --error-exitcode=1 --enable=warning,style,performance,portability --suppress=variableScope \
		--language=c -Ipyfmrt -Ipyfmrt/capi pyfmrt/capi/_system.h $(wildcard bindings/c/*.c tests/capi/*.c tools/benchmarks/drivers/*.c)
	$(BIN)/python tools/build_lib.py address thread unoptimised
	$(WITH_TOOLS) PYFMRT_TEST_LIB=1 $(BIN)/python -m pytest tests/capi --ignore $(EXAMPLES)

test-bindings: lib build .venv/.group-test
	$(MAKE) -C bindings test
	$(WITH_TOOLS) PYFMRT_TEST_LIB=1 $(BIN)/python -m pytest $(EXAMPLES)

build-sanitized: .venv/.group-build
	$(SANITIZE) --build-only

sanitize: build .venv/.group-test $(BIN)/redis-server
	$(SANITIZE) $(IN_PARALLEL)

# Only what tests/sanitized.txt lists, so that the CI stays short.
sanitize-quick: build .venv/.group-test
	$(SANITIZE) $(IN_PARALLEL) $$(grep -v '^#' tests/sanitized.txt)

lint: build .venv/.group-test .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(CURDIR)/$(BIN):$$PATH" cython-lint $(filter %.pyx %.pxd %.pxi,$(COMPILED))
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --ignore-missing-stub --mypy-config-file pyproject.toml $(subst /,.,$(STUBS:.pyi=))

# The manual's site, in build/site. A broken link or anchor fails it.
docs: build .venv/.group-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Four builds and two runs of the suite, which is too slow for the CI.
packaging:
	$(PYTHON) tools/check-packaging "$$(mktemp -d)"

# The lowest versions that pyproject.toml declares, which take too long to install for the CI.
lowest: build $(BIN)/redis-server
	$(BIN)/python tools/check-lowest most
	$(BIN)/python tools/check-lowest ray

# xLearn's build script is older than current CMake accepts by default.
bench: build .venv/.group-bench $(BIN)/redis-server
	CMAKE_POLICY_VERSION_MINIMUM=3.5 $(BIN)/pip install --quiet --no-build-isolation xlearn || echo "xLearn did not build, so it is left out"
	$(BIN)/pip install --quiet torch==2.13.0 && $(BIN)/pip install --quiet opacus onnx onnxruntime || echo "PyTorch, Opacus or ONNX Runtime did not install, so what is missing is left out"
	$(BIN)/python tools/bench

clean:
	rm -rf .venv build *.egg-info
	find pyfmrt -name '*.so' -delete

.venv/.created:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade 'pip>=25.1'
	touch $@

.venv/.group-%: pyproject.toml .venv/.created
	$(BIN)/pip install --quiet --no-compile --group $*
	touch $@

$(BIN)/redis-server: | .venv/.created
	tools/install-redis $@

# pip would compile every module each time, so it installs none. setup.py compiles those that have changed.
.venv/.installed: pyproject.toml .venv/.group-build
	PYFMRT_NO_MODULES=1 $(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

.venv/.built: $(COMPILED) .venv/.installed
	@echo "Compiling pyfmrt, which takes a few minutes the first time"
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@
