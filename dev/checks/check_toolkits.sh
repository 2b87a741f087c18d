#!/usr/bin/env bash
# check_toolkits.sh CONDA_PREFIX NCCL_HOME: builds with conda's CUDA 12.4, and with headers where a distribution has them.
# NCCL's folder usually holds the machine's own CUDA too, which must stay out of the program.
set -euo pipefail
trap 'echo "$0: line $LINENO failed" >&2' ERR

conda=$1 nccl=$2 dir=$BUILD/with-cuda12
build() { $MAKE -s BUILD="$dir" CUDA_HOME="$conda" NCCL_HOME="$nccl" CFLAGS=-O0 HOST_OPT=-O0 EMU_OWN_OPT='-O1 -g0' "$@"; }

# Prints the architectures that are chosen when nvidia-smi reports these cards.
chosen_for() {
    build "$dir/toolkit" CARDS="$1"
    grep -oE '( [0-9]+)+' "$dir/toolkit" | xargs
}

echo "toolkit: the architectures"
[ "$(chosen_for '')" = '75 80 90' ]
[ "$(chosen_for '86 89')" = '86 89' ]
[ "$(chosen_for 120)" = '75 80 90' ]

echo "toolkit: a wheel for another version"
mkdir -p "$dir/wheel/lib" && touch "$dir/wheel/lib/libcublasLt.so.13"
[[ $(build -B "$dir/train_moe.cuda.o" CUBLAS_WHEEL="$dir/wheel" 2>&1 || true) == *"CUDA 12"*"another version"* ]]

echo "toolkit: conda's 12.4"
# The PTX for cards after Hopper is left to a small program: below, the trainer takes the same branches for sm_80.
MAKE="dev/checks/silently.sh $MAKE" build "$dir/train_moe_cuda" "$dir/dev/emu/device.o" CUDA_ARCHS=90 \
    HOPPER_CODE=-gencode=arch=compute_90a,code=sm_90a
build "$dir/dev/emu/tests/plain.cuda.o" CUDA_ARCHS=90
[[ $(env -u LD_LIBRARY_PATH ldd "$dir/train_moe_cuda") == *"libcublasLt.so.12 => $conda/"* ]]
grep -q "$conda/.*cuda_runtime.h" "$dir/train_moe.cuda.d"
"$dir/train_moe_cuda" --version

echo "toolkit: 12.4's PTX for sm_80, under the simulator"
build SIM_ARCH=80 "$dir/train_moe_sim" "$dir"/dev/emu/tests/{plain,instructions}.sim
dev/checks/check_simulator.sh plain "$dir/dev/emu/tests/plain.sim"
"$dir/dev/emu/tests/instructions.sim"
CAPABILITY=80 dev/checks/small_steps.sh "$dir/train_moe_sim"

# The compiler finds a distribution's headers unasked. Here the environment has the same effect.
echo "toolkit: a distribution's"
rm "$dir/dev/emu/device.o"
CPLUS_INCLUDE_PATH=$(echo "$conda"/targets/*/include) build "$dir/dev/emu/device.o" CUDA_INCLUDE=/usr/include NCCL_HOME=
