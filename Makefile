# The front door to the CMake build. Each target first installs what it lacks, with scripts/setup.
#
#   make                                build/farcopy and the library
#   make mpi [MPICC=PATH]               build/libfarcopy-mpi.so, for the MPI of that mpicc
#   make wheel                          manylinux wheels with every path, in dist/
#   make demo                           a KV cache handed from one process to another
#   make demo-model                     the same with a language model, from Python
#   make test [ONLY=PATTERN]            the quick tests, or those whose names match
#   make test-slow [ONLY=PATTERN]       the others, which need PyTorch, QEMU and more
#   make test-engines                   real vLLM and SGLang on farcopy
#   make lint                           formatters, clang-tidy and mypy
#   make soak [DURATION=30m] [SEED=1]   the chaos test
#   make scale [ONLY=GLOB]              time and memory at ten times the usual sizes
#   make bench-peers [ONLY=SCENARIO]    farcopy beside other libraries
#   make clean
#
# EXCEPT=PATTERN leaves tests out.
# SANITIZE=address,undefined or SANITIZE=thread builds in a folder of its own, and CMAKE_FLAGS goes
# to cmake.

comma := ,
BUILD ?= build$(if $(SANITIZE),-$(subst $(comma),-,$(SANITIZE)))
JOBS ?= $(shell nproc)
# Many tests mostly wait.
TEST_JOBS ?= $(shell echo $$(($(JOBS) + 2)))
DURATION ?= 1m
SEED ?= 1
VENV := build/venv

MAKEFLAGS += --no-print-directory
export FARCOPY_BUILD := $(abspath $(BUILD))

configure = cmake -S . -B $(BUILD) --log-level=WARNING -DFARCOPY_SANITIZE=$(SANITIZE) \
	-DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF $(1) $(CMAKE_FLAGS) >/dev/null
compile = echo "Building in $(BUILD)/" >&2 && cmake --build $(BUILD) --parallel $(JOBS) --target
chosen = $(if $(ONLY),-R '$(ONLY)') $(if $(EXCEPT),-E '$(EXCEPT)')

.PHONY: all wheel mpi demo demo-model test setup-slow test-slow test-engines test-programs configure-tests lint soak scale bench-peers clean
.NOTPARALLEL:
.SILENT:

all:
	scripts/setup build cufile
	$(call configure)
	$(compile) summary >&2

wheel:
	scripts/make-wheels

mpi:
	scripts/setup build $(if $(MPICC),,libopenmpi-dev=mpicc)
	$(call configure,-DFARCOPY_MPICC='$(or $(MPICC),mpicc)')
	$(compile) farcopy_mpi >&2

demo: all
	cmake --build $(BUILD) --parallel $(JOBS) --target demo

demo-model: $(VENV)/installed
	scripts/setup venv-slow
	$(VENV)/bin/python examples/prefill_decode.py

configure-tests:
	scripts/setup test
	$(call configure,-DFARCOPY_TESTS=ON)

test-programs: configure-tests
	$(compile) all

# The sanitizer builds leave out the Python suites, which use the package as users install it.
test: test-programs $(if $(SANITIZE),,$(VENV)/installed)
	scripts/run-tests $(BUILD) -j $(TEST_JOBS) -LE '^(slow$(if $(SANITIZE),|unsanitized))$$' \
		$(chosen)

# Some test programs are built only where these packages are found.
setup-slow:
	scripts/setup slow

test-slow: setup-slow test-programs $(VENV)/installed
	scripts/setup venv-slow
	scripts/run-tests $(BUILD) -j $(TEST_JOBS) -L '^slow$$' -LE '^engines$$' $(chosen)

test-engines: configure-tests $(VENV)/installed
	scripts/setup engines venv-slow
	scripts/run-tests $(BUILD) -L '^engines$$' $(chosen)

$(VENV)/installed: pyproject.toml CMakeLists.txt tests/requirements.txt \
		$(shell find bench cli cmake include python src nixl-compat mooncake-compat -type f \
			-not -path '*/__pycache__/*' -not -path '*/build/*' -not -path '*.egg-info/*')
	scripts/setup venv
	echo "Installing the Python packages into $(VENV)/"
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(VENV)/bin/pip install --quiet --force-reinstall --no-deps \
		--config-settings=build-dir=$(abspath build/wheel) . ./nixl-compat ./mooncake-compat
	touch $@

lint: configure-tests
	scripts/setup lint venv
	scripts/lint

soak: configure-tests
	$(compile) chaos
	FARCOPY_SOAK=$(DURATION) FARCOPY_TEST_SEED=$(SEED) $(BUILD)/tests/chaos

scale: configure-tests
	$(compile) growth
	FARCOPY_SCALE=full $(BUILD)/tests/growth '$(or $(ONLY),*)'

# Each bench/SCENARIO/peers installs its peers, and prints its rows.
peers = $(wildcard bench/$(or $(ONLY),*)/peers)
bench-peers: all
	$(if $(peers),,$(error no scenario '$(ONLY)'; there are: \
		$(patsubst bench/%/peers,%,$(wildcard bench/*/peers))))
	status=0; for program in $(peers); do $$program || status=1; done; exit $$status

clean:
	rm -rf build build-address-undefined build-thread build-aarch64
