# make test         needs only a C compiler, and covers the CUDA trainer too if there is a toolkit; ONLY=word chooses
# make check        all the rest that needs no GPU. Each of its parts, listed below, is a target too
# make gpu-check    for a machine that has one
# make format       lays out the C, CUDA and Python as `make lint` wants them

CPU_CHECKS = check-sanitizers check-python check-builds lint
CUDA_CHECKS = check-cuda-sanitizers check-spills lint-cuda check-cute
SIM_CHECKS = check-sim-parity check-sim-products check-sim-plain check-sim-planted check-sim-tests check-counts
SETUP_CHECKS = check-toolkits check-without-nccl check-launchers check-llama check-macos
KERNEL_CHECKS = check-cuda-kernels compile-cuda-kernels check-cpu-kernels lint-cuda-kernels
# The longest come first, so that no core waits for another at the end.
CHECKS = $(CPU_CHECKS) check-sim-parity $(SETUP_CHECKS) $(KERNEL_CHECKS) $(CUDA_CHECKS) $(SIM_CHECKS)

.PHONY: test test-emulator format tidy downloads prepare record-counts gpu-check check check-cuda check-sim check-kernels \
        check-sm75 $(CHECKS)
check: $(CHECKS)
check-cuda: $(CUDA_CHECKS)
check-sim: $(SIM_CHECKS)
check-kernels: $(KERNEL_CHECKS)

# make returns to a target whose prerequisites were not ready only after it has started all the others. So CI builds
# these first, or the long checks that need them would run last, with a core idle.
prepare: train_moe train_moe_f64 $(BUILD)/test_moe_sim $(BUILD)/train_moe_sim $(CUDA_LADDERS).sim

# Some tests start more threads than there are cores, and a thread that spins then holds up the one that it waits for.
test $(CHECKS): export OMP_WAIT_POLICY = passive

# With gcc's shared runtimes, each of the tests' thousands of commands would be slower to start and to end.
SANITIZE = -g1 -fsanitize=address,undefined -fno-sanitize-recover=all $(call accepts,-static-libasan -static-libubsan)
NVCC_STRICT = -Werror all-warnings -Xcompiler -Werror -Xptxas -Werror
WITH_MAKE = MAKE='$(MAKE)' BUILD='$(BUILD)'
# Any word from a compiler is a fault: a warning, a spill, or a note that ptxas had to serialise a wgmma.
SILENTLY = dev/checks/silently.sh

# ---- What the checks download. Without micromamba, those that need conda-forge are skipped, which in CI is a failure.

CUDA12 ?= $(BUILD)/cuda12
MAC_LIBOMP = $(BUILD)/mac-libomp
HAVE_CONDA := $(or $(CI),$(shell command -v micromamba))
SIDE_PACKAGES = $(addprefix $(ENV)/,transformers4 cutlass zig)

downloads: $(ENV)/.ready $(SIDE_PACKAGES) $(if $(HAVE_CONDA),$(CUDA12)/bin/nvcc $(LLAMA)/bin/llama-completion $(MAC_LIBOMP))

# The previous major version, which exports must also load in. Only test_hf.py puts it on its path.
$(ENV)/transformers4: PACKAGE = transformers==4.57.6
$(ENV)/cutlass: PACKAGE = --no-deps nvidia-cutlass==4.2.0.0
# A clang that comes with Apple's headers and a linker for macOS.
$(ENV)/zig: PACKAGE = ziglang==0.17.1
$(SIDE_PACKAGES): | $(ENV)/.ready
	$(ENV_PYTHON) -m pip install -q --target $@ $(PACKAGE)

$(MAC_LIBOMP):
	CONDA_OVERRIDE_OSX=14 micromamba create -q -y -p $(abspath $@) -c conda-forge --platform osx-arm64 llvm-openmp=22

# The oldest toolkit that we support, in conda's layout: the compiler, the runtime and cuBLAS, 320 MB to download.
$(CUDA12)/bin/nvcc:
	micromamba create -q -y -p $(abspath $(CUDA12)) -c conda-forge cuda-version=12.4 cuda-nvcc-impl libcublas-dev

# ---- make test. The test program holds every backend.

TEST_OBJECTS = $(patsubst %.c,$(BUILD)/%.o,test_moe.c $(wildcard dev/tests/*/*.c)) $(BUILD)/train_moe.o $(BUILD)/train_moe_f64.o
EMU_TESTS = $(BUILD)/dev/emu/tests

ifneq ($(HAVE_CUDA),)
CUDA_TEST_OBJECTS = $(BUILD)/train_moe.emu.test.o $(BUILD)/libemu.a
CUDA_TEST_LIBS = $(EMU_LIBS) -lstdc++ -fsanitize=alignment,bounds
CUDA_TEST_PROGRAMS = $(BUILD)/train_moe_emu $(EMU_TESTS)/faults.emu $(EMU_TESTS)/primitives.emu
$(BUILD)/dev/tests/model/test_cuda.o: private COMPILE += -DON_EMULATOR
ifneq ($(NCCL_HOME),)
CUDA_TEST_PROGRAMS += $(BUILD)/dev/tests/ranks/nccl_faults.emu
$(BUILD)/dev/tests/ranks/test_ranks.o $(BUILD)/dev/tests/ranks/test_launch.o: private COMPILE += -DWITH_NCCL
endif
endif

# These are told what the program is linked with, so they are compiled again if that changes.
$(foreach test,model/test_cuda ranks/test_ranks ranks/test_launch,$(BUILD)/dev/tests/$(test).o): $(BUILD)/toolkit

# The same tests serve the simulator and a real GPU.
TEST_CUDA = $(BUILD)/dev/tests/model/test_cuda
tests_on = $(TEST_OBJECTS:%/test_cuda.o=%/test_cuda.ON_$(1).o)
$(TEST_CUDA).ON_SIMULATOR.o $(TEST_CUDA).ON_GPU.o: $(TEST_CUDA).%.o: dev/tests/model/test_cuda.c $(BUILD)/flags
	@mkdir -p $(@D)
	$(COMPILE) -D$* -c $< -o $@

# The CUDA trainer's objects serve the tests too, once their main is weak.
$(BUILD)/%.test.o: $(BUILD)/%.o
	objcopy --weaken-symbol=main $< $@

$(BUILD)/test_moe: $(TEST_OBJECTS) $(CUDA_TEST_OBJECTS) $(BUILD)/libmoe.a
	$(CC) $(LINK_FLAGS) $^ $(CUDA_TEST_LIBS) -lm -o $@

test: $(BUILD)/test_moe $(BUILD)/train_moe $(BUILD)/train_moe_f64 $(CUDA_TEST_PROGRAMS)
	$(BUILD)/test_moe $(ONLY)

# ---- The emulator's own tests. They take longer to compile than to run.

$(BUILD)/dev/tests/ranks/nccl_faults.emu.o: EMU_OPT = -O0
$(EMU_TESTS)/%.emu.o: EMU_OPT = -O1 -g1

test-emulator: $(EMU_TESTS)/faults.emu $(EMU_TESTS)/primitives.emu
	$(EMU_TESTS)/faults.emu
	$(EMU_TESTS)/primitives.emu
	EMU_ORDER=reverse $(EMU_TESTS)/primitives.emu

# ---- clang-tidy takes a file at a time, and leaves a mark for each that passed. lint, lint-cuda and lint-cuda-kernels
# share the files.

NATIVE_SOURCES := $(wildcard *.c *.cu) $(shell find moe dev -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp')
tidied = $(patsubst %,$(BUILD)/%.tidy,$(wildcard $(1)))
TIDY_C = $(call tidied,*.c dev/*/*.c dev/tests/*/*.c moe/*/*.c)
TIDY_CUDA = $(call tidied,train_moe.cu dev/emu/*.cpp dev/emu/sim/*.cpp)
TIDY_LADDERS = $(call tidied,dev/cuda/ladders.cu)

# The emulator must define CUDA's reserved names, and in one instance of a template two sizes may be equal.
$(TIDY_CUDA) $(TIDY_LADDERS) lint-cuda: TIDY = --checks=-bugprone-reserved-identifier,-bugprone-branch-clone
$(TIDY_LADDERS): TIDY += --header-filter=dev/cuda/
TIDY_AS.c = $(LANGUAGE) -fopenmp-simd
TIDY_AS.cpp = $(EMU_COMMON)
TIDY_AS.cu = $(EMU_COMMON) -x c++ -include dev/emu/prelude.h -Wno-unknown-pragmas

$(BUILD)/%.tidy: % $(filter %.h %.cuh train_moe.%,$(NATIVE_SOURCES)) .clang-tidy dev/emu/sim/.clang-tidy
	clang-tidy --quiet $(TIDY) $< -- $(TIDY_AS$(suffix $<))
	@mkdir -p $(@D) && touch $@

tidy: $(TIDY_LADDERS) $(TIDY_CUDA) $(TIDY_C)
lint-cuda-kernels: $(TIDY_LADDERS)
lint-cuda: $(TIDY_CUDA)
	clang-tidy --quiet $(TIDY) dev/tests/model/test_cuda.c -- $(LANGUAGE) -DON_EMULATOR

# ---- The CPU trainer and the Python tools

lint: $(ENV)/.ready $(TIDY_C)
	dev/checks/check_includes.sh
	clang-format --dry-run -Werror $(NATIVE_SOURCES)
	$(ENV)/bin/ruff check dev data
	$(ENV)/bin/ruff format --check dev data
	$(ENV)/bin/mypy $(wildcard dev/*.py dev/checks/*.py dev/ladder/*.py dev/lib/*.py dev/peers/*.py dev/waits/*.py data/*.py)

format: $(ENV)/.ready
	clang-format -i $(NATIVE_SOURCES)
	$(ENV)/bin/ruff format dev data

# In a copy that `make dist` packed, which is thereby checked too. At -O1 the kernels would run at under half the speed.
check-sanitizers: $(BUILD)/train_moe
	+$(WITH_MAKE) dev/checks/check_builds.sh archive '-O2 $(SANITIZE)'

check-builds:
	+$(WITH_MAKE) dev/checks/check_builds.sh linux

PYTEST = $(ENV_PYTHON) -m pytest -q -p no:cacheprovider -o pythonpath='dev data'

check-python: $(ENV)/.ready $(ENV)/transformers4 train_moe train_moe_f64
	$(PYTEST) dev/tests/python

# ---- make check-cuda: the CUDA trainer

# Every kind of card, with warnings and spills as errors. The whole program is built for sm_75 here, and for sm_80 by
# check-without-nccl. For the others it is enough to assemble PTX: the simulator's for Hopper, and one for both Blackwells.
# A small program shows that nvcc takes all the cards at once.
STRICT = $(BUILD)/strict
LATER_CARDS = $(filter-out 75 80,$(GENERATIONS))
PTXAS = $(SILENTLY) $(CUDA_HOME)/bin/ptxas -warn-spills -o $@

check-spills: check-sm75 check-without-nccl $(LATER_CARDS:%=$(STRICT)/sm_%.cubin)
	$(MAKE) $(STRICT)/all/dev/emu/tests/plain.cuda.o BUILD=$(STRICT)/all CUDA_ARCHS='$(GENERATIONS)'

# This one has a user's flags. The host's code is the same for every card, so the others do not optimise it.
check-sm75:
	$(MAKE) $(STRICT)/train_moe_cuda BUILD=$(STRICT) CFLAGS=-O0 CUDA_ARCHS=75 NVCC_EXTRA='$(NVCC_STRICT)'

$(BUILD)/train_moe.sim.o: SIM_FLAGS += $(if $(CI),$(NVCC_STRICT))
$(BUILD)/train_moe.sim.o: HOST_OPT = -O0

$(STRICT)/sm_90.cubin: $(BUILD)/train_moe.sim.o
	@mkdir -p $(@D)
	LC_ALL=C grep -azo '\.version [0-9].*' $< | tr -d '\0' >$(@:.cubin=.ptx)
	$(PTXAS) -arch=sm_90a $(@:.cubin=.ptx)

$(STRICT)/sm_1%.cubin: $(STRICT)/sm_100.ptx
	$(PTXAS) -arch=sm_1$* $<

$(STRICT)/sm_100.ptx: $(filter train_moe.cu moe/%,$(NATIVE_SOURCES))
	@mkdir -p $(@D)
	$(NVCC) $(filter-out -gencode% '-gencode%,$(NVCC_FLAGS)) $(NVCC_STRICT) -arch=compute_100 -ptx $< -o $@

SANITIZED = $(BUILD)/sanitize-cuda

# The emulator itself is never sanitized, so its library is the usual one.
check-cuda-sanitizers: $(BUILD)/libemu.a
	$(MAKE) $(SANITIZED)/train_moe_emu BUILD=$(SANITIZED) CFLAGS='-O1 $(SANITIZE)' EMU_OPT='-O0 $(SANITIZE)' \
	    LDFLAGS='$(SANITIZE)' EMU_ARCHIVES='$< $(SANITIZED)/libmoe.a'
	dev/checks/small_steps.sh $(SANITIZED)/train_moe_emu

# The emulator's fragment layouts, against those in CuTe's headers.
check-cute: $(EMU_TESTS)/cute_oracle.emu
	$<

$(EMU_TESTS)/cute_oracle.emu.o: EMU_FLAGS += -isystem $(CUDA_INCLUDE)/cccl \
                                             -isystem $(ENV)/cutlass/cutlass_library/source/include
$(EMU_TESTS)/cute_oracle.emu.o: | $(ENV)/cutlass

# ---- make check-sim: what nvcc makes of the trainer, under the simulator. Any race fails it.

$(BUILD)/test_moe_sim: $(call tests_on,SIMULATOR) $(BUILD)/train_moe.sim.test.o $(SIM_ARCHIVES)
	$(CXX) $(LDFLAGS) $(filter %.o,$^) $(SIM_LIBS) -o $@

CUDA_TEST_NAMES = '(cuda'

check-sim-parity: $(BUILD)/test_moe_sim $(BUILD)/train_moe_sim $(BUILD)/train_moe
	$< $(or $(ONLY),$(CUDA_TEST_NAMES))

check-sim-products: $(BUILD)/dev/tests/model/expert_products.sim
	$<

# dev/plain.cu against the float64 trainer. Then it must print what dev/plain.c does, built as its first lines say.
PLAIN_GRADIENTS = $(BUILD)/dev/tests/model/plain_gradients
$(PLAIN_GRADIENTS).sim $(PLAIN_GRADIENTS).cuda: $(addprefix $(BUILD)/,dev/tests/support/rig.o dev/tests/support/harness.o train_moe.o train_moe_f64.o)

check-sim-plain: $(PLAIN_GRADIENTS).sim $(BUILD)/dev/plain.sim
	$<
	dev/checks/check_simulator.sh twins $(BUILD)/dev/plain.sim

check-sim-planted: $(BUILD)/test_moe_sim
	dev/checks/check_simulator.sh planted $<

SIM_TESTS = $(foreach test,races counts instructions primitives,$(EMU_TESTS)/$(test).sim)

check-sim-tests: $(EMU_TESTS)/plain.sim $(SIM_TESTS)
	dev/checks/check_simulator.sh plain $<
	$(foreach test,$(SIM_TESTS),$(test) &&) true

check-counts record-counts: $(BUILD)/train_moe_sim
	python3 dev/checks/counts.py $< $(if $(filter record-%,$@),--record)

# ---- Other people's setups

# The real mpirun and torchrun, on loopback.
check-launchers: $(BUILD)/test_moe $(BUILD)/train_moe $(BUILD)/train_moe_emu $(ENV)/.ready
	PATH="$$PATH:$(abspath $(ENV))/bin" TEST_LAUNCHERS=1 $(BUILD)/test_moe '(launchers'

ALONE = $(BUILD)/without-nccl

check-without-nccl:
	$(MAKE) $(ALONE)/train_moe_cuda BUILD=$(ALONE) NCCL_HOME= CFLAGS=-O0 HOST_OPT=-O0 CUDA_ARCHS=80 NVCC_EXTRA='$(NVCC_STRICT)'
	! ldd $(ALONE)/train_moe_cuda | grep libnccl
	RANK=0 WORLD_SIZE=2 $(ALONE)/train_moe_cuda --data Makefile 2>&1 | grep 'built with NCCL'

ifeq ($(HAVE_CONDA),)
check-toolkits check-llama check-macos:
	@echo "skipped $@: micromamba is not installed"
else
check-toolkits: $(CUDA12)/bin/nvcc
	+$(WITH_MAKE) dev/checks/check_toolkits.sh $(abspath $(CUDA12)) '$(NCCL_HOME)'

# The real llama.cpp, on our GGUF files. check-python skips these tests.
check-llama: $(ENV)/.ready train_moe $(LLAMA)/bin/llama-completion
	LLAMA_BIN=$(abspath $(LLAMA))/bin $(PYTEST) dev/tests/python/test_gguf.py::TestInLlamaCpp

# Compiled and linked for arm64 macOS, but not run.
check-macos: $(ENV)/zig $(MAC_LIBOMP)
	+$(WITH_MAKE) dev/checks/check_builds.sh macos $(abspath $^)
endif

# ---- make check-kernels: every ladder on its ragged shapes, with no timing

$(BUILD)/dev/ladder/test_ladder: %: %.o $(HARNESS)
	$(CC) $(LINK_FLAGS) $^ -lm -o $@

check-cpu-kernels: $(BUILD)/dev/ladder/test_ladder $(CPU_LADDERS)
	$<
	@sh dev/ladder/run.sh "$(CPU_LADDERS)" --check

# Every variant, and the counts must show what coalescing and wide accesses buy. Then on a card without wgmma, and with the
# least shared memory.
check-cuda-kernels: $(CUDA_LADDERS).sim
	$<
	$< --ladder rmsnorm --shape N=37 | awk '!($$1 in waste) { requests[$$1] = $$6; waste[$$1] = $$8 } END { \
	    exit !(waste["thread_per_row"] > 4 * waste["block_per_row"] && requests["warp_per_row"] > 1.5 * requests["vectorized"]) }'
	EMU_CAPABILITY=86 $< --shape 'one token, balanced' >$<.log
	grep 'wgmma  *skipped' $<.log

compile-cuda-kernels: CUDA_ARCHS = 90
compile-cuda-kernels: HOST_OPT = -O0
compile-cuda-kernels: HOPPER_CODE = -gencode=arch=compute_90a,code=sm_90a
compile-cuda-kernels: $(HARNESS)
	$(SILENTLY) $(NVCC) $(NVCC_FLAGS) dev/cuda/ladders.cu $< $(CUDA_LIBS) -o $(BUILD)/ladders.sm_90a

# ---- make gpu-check. Its script lists the settings.

$(BUILD)/test_moe_cuda: $(call tests_on,GPU) $(BUILD)/train_moe.cuda.test.o $(BUILD)/libmoe.a
	$(NVCC) $(filter %.o,$^) $(CUDA_LIBS) -o $@

gpu-check:
	+$(WITH_MAKE) PYTHON='$(PYTHON)' CUDA_HOME='$(CUDA_HOME)' EMULATE='$(EMULATE)' dev/checks/gpu_check.sh $(STAGE)
