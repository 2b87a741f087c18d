# The emulator, the simulator, the kernel ladders, benchmarks and experiments. Those that need Python set it up in $(ENV).

EXPERIMENTS = ablation bench speedrun scaling numerics

.PHONY: env kernels kernel-counts $(EXPERIMENTS)

# ---- The environment. conda-forge has a PyTorch without CUDA, which is far smaller; plain venv works too.

ENV_PYTHON = $(ENV)/bin/python
MAKE_ENV ?= $(if $(shell command -v micromamba),$(CONDA_ENV),$(PLAIN_ENV))
CONDA_ENV = micromamba create -q -y -p $(abspath $(ENV)) -c conda-forge python=3.12 pip $(PYTORCH)
# MKL keeps its fastest code for Intel's processors. Elsewhere it would make PyTorch an easy peer to beat.
PYTORCH = $(if $(shell grep -s -m1 GenuineIntel /proc/cpuinfo),'pytorch-cpu=2.13=*mkl*',\
               'pytorch-cpu=2.13=*generic*' 'libopenblas=*=openmp*' 'libblas=*=*openblas')
PLAIN_ENV = python3 -m venv $(ENV)

env: $(ENV)/.ready train_moe # which several of the tools run

$(ENV_PYTHON):
	$(MAKE_ENV)

$(ENV)/.ready: dev/requirements.txt | $(ENV_PYTHON)
	$(ENV_PYTHON) -m pip install -q -r $<
	touch $@

# llama.cpp, for `make check-llama` and `make bench`.
LLAMA ?= $(BUILD)/llama

$(LLAMA)/bin/llama-completion:
	micromamba create -q -y -p $(abspath $(LLAMA)) -c conda-forge 'llama.cpp=9222=cpu*'

# ---- The emulator. The C++ compiler builds any PATH.cu as $(BUILD)/PATH.emu, to run on the CPU.
# Any other object among that target's prerequisites is linked with it.

# EMU_OPT is for the .cu file alone: -O0 to step through it, or add sanitizers here and to LDFLAGS.
EMU_OPT ?= -O2 -g1
EMU_COMMON = -std=c++17 -g -march=native -fno-strict-aliasing -fcf-protection=none -Wall -Wextra -Wno-psabi \
             -I. $(call system_headers,$(CUDA_INCLUDE)) $(LIBRARY_FLAGS)
EMU_FLAGS = $(EMU_COMMON) $(EMU_OPT) -x c++ -include dev/emu/prelude.h -Wno-unknown-pragmas -fdata-sections \
            -fsanitize=alignment,bounds -fno-sanitize-recover=all $(TUNE_FLAG)
EMU_OWN_OPT = -O2 -fno-tree-slp-vectorize
EMU_ARCHIVES = $(BUILD)/libemu.a $(BUILD)/libmoe.a
EMU_LIBS = $(EMU_ARCHIVES) -Wl,-T,dev/emu/shared.ld $(if $(OPENMP),-fopenmp) -pthread -lm

$(BUILD)/libemu.a: $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard dev/emu/*.cpp))

$(BUILD)/dev/emu/%.o: dev/emu/%.cpp $(BUILD)/toolkit
	@mkdir -p $(@D)
	$(CXX) $(EMU_COMMON) $(EMU_OWN_OPT) $(DEPEND) -c $< -o $@

$(BUILD)/%.emu.o: %.cu $(BUILD)/toolkit
	@mkdir -p $(@D)
	$(CXX) $(EMU_FLAGS) $(DEPEND) -c $< -o $@

$(BUILD)/%.emu: $(BUILD)/%.emu.o $(EMU_ARCHIVES)
	dev/emu/link.sh emulator $(CXX) $(LDFLAGS) $(filter %.o,$^) $(EMU_LIBS) -o $@

# ---- The simulator. nvcc builds any PATH.cu as $(BUILD)/PATH.sim, with its PTX as plain text and no machine code, and
# dev/emu/sim/ takes the place of CUDA's runtime. SIM_ARCH=80 is for an older card's PTX.

SIM_ARCH ?= 90a
SIM_FLAGS = -std=c++17 $(HOST_OPT) -lineinfo -I. -include dev/emu/sim/sim.h $(LIBRARY_FLAGS) $(TUNE_FLAG) $(NVCC_EXTRA) \
            -gencode=arch=compute_$(SIM_ARCH),code=compute_$(SIM_ARCH) -Xfatbin -compress=false
SIM_ARCHIVES = $(BUILD)/libsim.a $(EMU_ARCHIVES)
SIM_LIBS = $(BUILD)/libsim.a $(EMU_LIBS)

$(BUILD)/libsim.a: $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard dev/emu/sim/*.cpp))

# An instruction is a loop over 32 lanes, which should become a few vector instructions.
$(BUILD)/dev/emu/sim/%.o: EMU_OWN_OPT = -O2 -g1 -ftree-vectorize -fno-math-errno -fno-trapping-math

$(BUILD)/sim_arch: FORCE
	$(call stamp,$(SIM_ARCH))

$(BUILD)/%.sim.o: %.cu $(BUILD)/toolkit $(BUILD)/sim_arch
	@mkdir -p $(@D)
	$(NVCC) $(SIM_FLAGS) $(DEPEND) -c $< -o $@

$(BUILD)/%.sim: $(BUILD)/%.sim.o $(SIM_ARCHIVES)
	dev/emu/link.sh simulator $(CXX) $(LDFLAGS) $(filter %.o,$^) $(SIM_LIBS) -o $@

# ---- The kernel ladders

CPU_LADDERS = $(patsubst %.c,$(BUILD)/%,$(wildcard dev/cpu/*.c))
HARNESS = $(BUILD)/dev/ladder/ladder.o $(BUILD)/libmoe.a

$(BUILD)/dev/cpu/gemm: BASELINE = $(shell pkg-config --cflags --libs openblas 2>/dev/null && echo -DWITH_OPENBLAS)

$(CPU_LADDERS): $(BUILD)/%: %.c $(BUILD)/flags $(BUILD)/dev/ladder/plain_ops.o $(HARNESS)
	@mkdir -p $(@D)
	$(COMPILE) $(LDFLAGS) $< $(filter %.o %.a,$^) $(BASELINE) $(OPENMP_LIBS) -lm -o $@

# The CUDA ladders are one program.

CUDA_LADDERS = $(BUILD)/dev/cuda/ladders

$(CUDA_LADDERS).emu.o: EMU_OPT = -O1 -g1
$(CUDA_LADDERS).cuda $(CUDA_LADDERS).emu $(CUDA_LADDERS).sim: $(HARNESS)

# ---- make kernels: checks and times every ladder. LADDER=cpu/gemm, VARIANT=packed and SHAPE=square choose by a part
# of the name. Without a GPU, or with EMULATE=1, the simulator checks the CUDA variants and counts their work.

chosen = $(strip $(foreach name,$(1),$(if $(findstring $(or $(LADDER),dev/),$(name)),$(name))))
CHOSEN_CPU = $(addprefix $(BUILD)/,$(call chosen,$(CPU_LADDERS:$(BUILD)/%=%)))
CHOSEN_CUDA = $(call chosen,$(addprefix dev/cuda/,rmsnorm router dispatch attention gemm_forward gemm_gradient layer))
HAVE_GPU = $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
CUDA_LADDER_PROGRAM = $(and $(filter kernels,$(MAKECMDGOALS)),$(CHOSEN_CUDA),$(HAVE_CUDA),\
                            $(CUDA_LADDERS).$(if $(EMULATE),sim,$(if $(HAVE_GPU),cuda,sim)))

kernels: $(CHOSEN_CPU) $(CUDA_LADDER_PROGRAM)
	$(if $(CHOSEN_CPU)$(CHOSEN_CUDA),,$(error no ladder's name contains "$(LADDER)"))
	$(if $(CHOSEN_CUDA),$(if $(HAVE_CUDA),,@echo "The CUDA ladders are skipped: there is no CUDA toolkit in $(CUDA_HOME)."))
	$(if $^,@sh dev/ladder/run.sh "$^" --ladder "$(LADDER)" --variant "$(VARIANT)" --shape "$(SHAPE)")

# Writes today's counts into the guide.
kernel-counts: $(CUDA_LADDERS).sim
	python3 dev/ladder/refresh_counts.py $< docs/kernels.md

# ---- The experiments. Each takes DATA=my.txt as `make run` does, and passes ARGS on.

$(EXPERIMENTS): $(ENV)/.ready train_moe $(BUILD)/corpus.txt

# OUT= names a sweep's folder.
SWEEP = $(ENV_PYTHON) dev/sweep.py --out "$${OUT:-runs/$@-$$(basename $(TEXT) .txt)}"

# The aux weight against its controls.
ABLATION_MODEL = --layers 2 --dim 64 --heads 4 --experts 8 --top-k 2 --expert-dim 64 --capacity-factor 1.25 \
                 --batch 16 --seq-len 64 --steps 800 --lr 3e-3 --warmup 50 --eval-batches 100

ablation:
	$(SWEEP) --vary aux-weight 0 1e-4 1e-3 1e-2 1e-1 \
	    --also 'aux-weight=20: --aux-weight 20' \
	    --also 'no aux, no z: --aux-weight 0 --z-weight 0' \
	    --also 'bias balancing: --aux-weight 0 --z-weight 0 --gate sigmoid --bias-rate 1e-3' \
	    --also 'dense: --experts 1 --top-k 1 --expert-dim 128' \
	    -- --data $(TEXT) $(ABLATION_MODEL) $(ARGS)

# Training steps beside PyTorch, and the other commands beside their peers. ARGS=--help lists the options.
bench: $(if $(shell command -v micromamba),$(LLAMA)/bin/llama-completion)
	$(ENV_PYTHON) dev/bench.py --data $(TEXT) $(if $(filter %/llama-completion,$^),--llama $(LLAMA)/bin/llama-bench) \
	    --disk $(BUILD) $(ARGS)

# These two give ARGS to the sweep, and whatever follows a -- in it to the trainer: ARGS='--seeds 1 -- --preset fine'.
sweep = $(SWEEP) $(1) $(ARGS) $(if $(filter --,$(ARGS)),,--) --data $(TEXT)

# Loss against time for both recipes, and for a dense model with the active size of tiny and of fine.
speedrun:
	$(call sweep,--seeds 1 --vary recipe classic fast --also 'dense: --recipe fast --experts 1 --expert-dim 512') \
	    --eval-every 50

# What --minutes reaches with each number of experts. It needs 20 MB of text. ARGS='--seconds 300' is for longer runs.
scaling:
	$(call sweep,--seeds 1 2 --seconds 60 --vary experts 1 8 32 128) --minutes 1 --train-bpe 2048 --eval-windows 400

# One batch through every trainer and precision. Without a GPU, the emulator runs the CUDA. ARGS='--experts 16 --gate
# sigmoid' chooses the model.
CUDA_TRAINER ?= $(if $(HAVE_GPU),train_moe_cuda,train_moe_emu)

numerics: train_moe_f64 $(CUDA_TRAINER)
	$(ENV_PYTHON) dev/numerics.py --data $(TEXT) --cuda $(CUDA_TRAINER) $(ARGS)
