# make              the CPU trainer
# make run          train for 15 seconds; DATA=my.txt for your own text, and ARGS='--minutes 5' for longer
# make test         the C tests
# make check        linters, sanitizers and the comparison with PyTorch
# make install      to PREFIX; also uninstall, dist and clean
#
# make train_moe_cuda builds the GPU trainer. dev/dev.mk has the emulator, the simulator, the benchmarks and the
# experiments, and dev/checks/check.mk has the tests and checks.

# CPU=x86-64-v3, say, builds for other machines than this one.
CPU ?= native
CFLAGS ?= -O3 -g
PREFIX ?= /usr/local
BUILD ?= build
ENV ?= build/env

PROGRAMS = train_moe train_moe_f64 train_moe_cuda train_moe_emu train_moe_sim

.SUFFIXES:
.DELETE_ON_ERROR:
.PRECIOUS: $(BUILD)/%.cuda.o $(BUILD)/%.emu.o $(BUILD)/%.sim.o
.PHONY: all run clean install uninstall dist FORCE
all: train_moe

# ---- Flags. Never -ffast-math: it breaks the vectorised exp and removes the checks for NaN.

accepts = $(shell echo 'int main(void) { return 0; }' | $(CC) $(1) -Werror -x c - -o /dev/null 2>/dev/null && echo $(1))
if_openmp = $(if $(call accepts,-include omp.h $(1) $(2)),$(1))
ifeq ($(origin OPENMP),undefined)
OPENMP := $(call if_openmp,-fopenmp)
ifeq ($(OPENMP),)
# Apple's clang refuses -fopenmp, unless it is passed on like this, and has no library: `brew install libomp`.
LIBOMP := $(shell brew --prefix libomp 2>/dev/null)
OPENMP := $(call if_openmp,-Xpreprocessor -fopenmp -isystem $(LIBOMP)/include,-L$(LIBOMP)/lib -lomp)
endif
endif
OPENMP_LIBS = $(if $(OPENMP),$(if $(LIBOMP),-L$(LIBOMP)/lib -lomp,-fopenmp))
TARGET_FLAGS := $(if $(CPU),$(or $(call accepts,-march=$(CPU)),-mcpu=$(CPU))) $(call accepts,-mprefer-vector-width=512)
LANGUAGE = -std=c11 -D_GNU_SOURCE -Wall -Wextra -I.
COMPILE = $(CC) $(LANGUAGE) $(TARGET_FLAGS) -ffp-contract=fast -fno-math-errno -fno-trapping-math \
          $(or $(OPENMP),-fopenmp-simd -Wno-unknown-pragmas) $(DEPEND) $(CFLAGS)
LINK_FLAGS = -pthread $(OPENMP_LIBS) $(CFLAGS) $(LDFLAGS)
# float64 calls libm, and clang would warn that those loops are not vectorised.
FLOAT64 = -DMOE_FLOAT64 -Wno-pass-failed

# An object is made again when a header that it includes changes, or a stamp: a file that records the settings.
DEPEND = -MMD -MP
stamp = @mkdir -p $(@D); echo '$(1)' | cmp -s - $@ || echo '$(1)' > $@
-include $(wildcard $(addprefix $(BUILD)/,*.d moe/*/*.d dev/*/*.d dev/*/*/*.d))

$(BUILD)/flags: FORCE
	$(call stamp,$(COMPILE) $(LDFLAGS))

# ---- The CPU trainers

$(BUILD)/%.o: %.c $(BUILD)/flags
	@mkdir -p $(@D)
	$(COMPILE) -c $< -o $@

# A trainer is slow to compile, so one object serves the program and the tests, whose own main wins over a weak one.
$(BUILD)/train_moe.o $(BUILD)/train_moe_f64.o: train_moe.c $(BUILD)/flags
	$(COMPILE) $(if $(filter %_f64.o,$@),$(FLOAT64)) '-Dmain=__attribute__((weak)) main' -c $< -o $@

$(BUILD)/libmoe.a: $(patsubst %.c,$(BUILD)/%.o,$(wildcard moe/*/*.c))
$(BUILD)/lib%.a:
	$(RM) $@ && $(AR) rcs $@ $^

$(BUILD)/train_moe $(BUILD)/train_moe_f64: %: %.o $(BUILD)/libmoe.a
	$(CC) $(LINK_FLAGS) $^ -lm -o $@

$(PROGRAMS): %: $(BUILD)/%
	cp -f $< $@

# ---- Finding CUDA and NCCL. NVIDIA's toolkit has a folder of its own, a distribution's is in /usr, and conda's keeps
# its headers and libraries under targets/.

# $(call holding,FILE,FOLDERS) is the first of the folders that holds the file.
holding = $(patsubst %/$(1),%,$(abspath $(firstword $(wildcard $(addsuffix /$(1),$(2))))))
# Naming /usr/include would move it ahead of the C++ library's headers, which then cannot find the C library's.
system_headers = $(addprefix -isystem ,$(filter-out /usr/include,$(1)))
rpath = $(addprefix -Xlinker -rpath=,$(1))

CUDA_HOME ?= $(or $(patsubst %/bin/nvcc,%,$(filter %/bin/nvcc,$(realpath $(shell command -v nvcc)))),/usr/local/cuda)
NVCC ?= $(CUDA_HOME)/bin/nvcc
CUDA_INCLUDE := $(call holding,cuda_runtime.h,$(CUDA_HOME)/include $(CUDA_HOME)/targets/*/include)
HAVE_CUDA := $(CUDA_INCLUDE)

# A rented machine may have cuBLASLt and NCCL only in the wheels that came with PyTorch. $(call in_wheel,FILE) is the
# folder of the wheel that holds the file.
PYTHON ?= python3
in_wheel = $(call holding,$(1),$(addsuffix /*,$(shell $(PYTHON) -c 'import nvidia; print(*nvidia.__path__)' 2>/dev/null)))

# A wheel has only libcublasLt.so.13, say, and its folder may hold another version of CUDA. So a wheel's headers come
# after the toolkit's, and libraries are named by their paths and not found with -L.
CUBLAS_WHEEL := $(if $(CUDA_INCLUDE),$(if $(wildcard $(CUDA_INCLUDE)/cublasLt.h),,$(call in_wheel,include/cublasLt.h)))
library = $(foreach path,$(firstword $(wildcard $(1))),-Xlinker $(path) $(call rpath,$(abspath $(dir $(path)))))
CUBLAS_LIBS = $(or $(call library,$(addsuffix /lib*/libcublasLt.so*,$(or $(CUBLAS_WHEEL),$(dir $(CUDA_INCLUDE))))),-lcublasLt)
CUDA_MAJOR = $(shell $(NVCC) --version | sed -n 's/.*release \([0-9]*\).*/\1/p')
CHECK_WHEEL = $(if $(CUBLAS_WHEEL),$(if $(wildcard $(CUBLAS_WHEEL)/lib*/libcublasLt.so.$(CUDA_MAJOR)),,\
    $(error nvcc is for CUDA $(CUDA_MAJOR), but the cuBLAS in $(CUBLAS_WHEEL) is for another version. Install a pair that match)))

# Without NCCL, or with NCCL_HOME= , the trainer runs on one GPU only.
ifeq ($(origin NCCL_HOME),undefined)
NCCL_HOME := $(or $(call holding,include/nccl.h,$(CUDA_HOME) /usr/local /usr),$(if $(HAVE_CUDA),$(call in_wheel,include/nccl.h)))
endif
NCCL_LIBS = $(if $(NCCL_HOME),$(or $(call library,$(abspath $(NCCL_HOME))/lib*/libnccl.so.2),-l:libnccl.so.2))
LIBRARY_FLAGS = $(if $(NCCL_HOME),-DWITH_NCCL) \
                $(call system_headers,$(abspath $(addsuffix /include,$(CUBLAS_WHEEL) $(NCCL_HOME))))

# This machine's cards, or else each generation from sm_75 on, as far as this nvcc knows them. The driver compiles the
# PTX again for a card that is newer than the toolkit.
known = $(filter $(patsubst compute_%,%,$(shell $(NVCC) --list-gpu-arch 2>/dev/null)),$(1))
CARDS = $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d .))
GENERATIONS = $(call known,75 80 90 100 120)
CUDA_ARCHS ?= $(or $(call known,$(CARDS)),$(GENERATIONS))

# ---- The CUDA trainer. nvcc builds any PATH.cu as $(BUILD)/PATH.cuda.

# TUNE=gemm_n=256,gemm_k=32 sets members of `Tuning` in moe/cuda/tuning.cuh. nvcc would split a -D at its commas.
comma := ,
TUNE_FLAG = $(if $(TUNE),'-DTUNE=$(subst $(comma),;,$(TUNE))')

# Only sm_90a has wgmma, but its code runs on no later card. Those get plain sm_90's PTX, or sm_100's if that is built.
gencode = '-gencode=arch=compute_$(1),code=[sm_$(1),compute_$(1)]'
HOPPER_CODE = -gencode=arch=compute_90a,code=sm_90a $(if $(filter 100,$(CUDA_ARCHS)),,-gencode=arch=compute_90,code=compute_90)

# For the host's code. nvcc always optimises the kernels.
HOST_OPT = -O3
NVCC_FLAGS = -std=c++17 $(HOST_OPT) -lineinfo -I. -Xcompiler -Wall,-Wextra -Xptxas -warn-spills $(LIBRARY_FLAGS) $(TUNE_FLAG) $(NVCC_EXTRA) \
             $(foreach arch,$(CUDA_ARCHS),$(if $(filter 90,$(arch)),$(HOPPER_CODE),$(call gencode,$(arch))))
CUDA_LIBS = $(BUILD)/libmoe.a $(if $(OPENMP),-Xcompiler -fopenmp) $(CUBLAS_LIBS) $(NCCL_LIBS)

$(BUILD)/toolkit: FORCE
	$(call stamp,$(HAVE_CUDA) $(NCCL_HOME) $(CUDA_ARCHS) $(TUNE) $(NVCC_EXTRA))

$(BUILD)/%.cuda.o: %.cu $(BUILD)/toolkit
	@mkdir -p $(@D) $(CHECK_WHEEL)
	$(NVCC) $(NVCC_FLAGS) $(DEPEND) -c $< -o $@

$(BUILD)/%.cuda: $(BUILD)/%.cuda.o $(BUILD)/libmoe.a
	$(NVCC) $(filter %.o,$^) $(CUDA_LIBS) -o $@

$(BUILD)/train_moe_cuda $(BUILD)/train_moe_emu $(BUILD)/train_moe_sim: $(BUILD)/train_moe_%: $(BUILD)/train_moe.%
	cp -f $< $@

# ---- make run

CORPUS = $(wildcard README.md docs/*.md) train_moe.c $(filter-out %/unicode_tables.h,$(wildcard train_moe.cu moe/*.cuh moe/*/*))
TEXT = "$${DATA:-$(BUILD)/corpus.txt}"
export DATA

$(BUILD)/corpus.txt: $(CORPUS)
	@mkdir -p $(@D)
	@cat $^ > $@.new && mv $@.new $@

ifeq ($(MAKECMDGOALS),run)
.SILENT:
endif

run: train_moe $(BUILD)/corpus.txt
	./train_moe --data $(TEXT) --minutes 0.25 $(ARGS)

# ---- make install, uninstall and dist. The CUDA programs are installed if they have been built.

BIN = $(DESTDIR)$(PREFIX)/bin
DOC = $(DESTDIR)$(PREFIX)/share/doc/train_moe
DIST = train_moe-$(shell sed -n 's/.*MOE_VERSION "\(.*\)"/\1/p' moe/base/constants.h)
DIST_FILES = .ci .clang-format .clang-tidy .gitignore .mypy.ini .ruff.toml CHANGELOG.md LICENSE Makefile README.md \
             test_moe.c train_moe.c train_moe.cu moe dev docs $(wildcard data/*.py)

install: train_moe train_moe_f64 $(wildcard $(PROGRAMS))
	install -d "$(BIN)" "$(DOC)/docs"
	install -m 755 $^ "$(BIN)"
	install -m 644 README.md CHANGELOG.md LICENSE "$(DOC)"
	install -m 644 docs/* "$(DOC)/docs"

uninstall:
	$(RM) $(foreach program,$(PROGRAMS),"$(BIN)/$(program)")
	$(RM) -r "$(DOC)"

dist:
	$(RM) -r $(BUILD)/$(DIST)
	mkdir -p $(BUILD)/$(DIST)
	tar -cf - --exclude=__pycache__ $(DIST_FILES) | tar -xf - -C $(BUILD)/$(DIST)
	tar -czf $(DIST).tar.gz -C $(BUILD) $(DIST)

clean:
	$(RM) -r $(PROGRAMS) $(filter-out $(ENV),$(wildcard $(BUILD)/*))

include dev/dev.mk dev/checks/check.mk
