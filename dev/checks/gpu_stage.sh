#!/bin/bash
# gpu_stage.sh NAME: one stage of `make gpu-check`. gpu_check.sh runs each in turn, and sets the variables below.
#
# To add a stage, write a function stage_NAME here and list it in gpu_check.sh. It stops at its first failing command.
# $WORK is an empty folder of its own, and $LOGS the one for files to keep.

: "${MAKE:?}" "${BUILD:?}" "${CUDA_HOME:?}" "${PYTHON:?}" "${CHOSEN:?}" "${CAPABILITY:?}" "${SECONDS_LEFT:?}" "${SKIPPED:?}"
: "${LOGS:?}"
SMALL_STEPS=$(dirname "$0")/small_steps.sh
TRAINER_KERNELS='^_Z(N6hopper|N7in_bf16|N7in_fp32)?L?[0-9]+[a-z_]+_kernel' # their mangled names, but not cuBLASLt's

if [[ $EMULATE ]]; then
    KIND=emu TESTS=test_moe
    SMALL_SHAPE=(--layers 1 --dim 64 --heads 1 --experts 4 --top-k 2 --expert-dim 64 --batch 2 --seq-len 40)
    TRAINING=("${SMALL_SHAPE[@]}" --lr 1e-2 --eval-batches 1)
    BASE=(--preset base --vocab-size 300 "${SMALL_SHAPE[@]}")
    DEVICE=cpu STEPS=4 TOYS=(tiny) CUT_DOWN=("${SMALL_SHAPE[@]}") MANY_EXPERTS=16
    PEERS=(--peers lean-grouped --precision bf16 --seconds 0.1) ON_TEXT=("${TRAINING[@]}" --steps 20 --eval-every 10)
else
    KIND=cuda TESTS=test_moe_cuda
    TRAINING=(--preset tiny --heads 2) # Hopper's attention takes heads of 64
    BASE=(--preset base --vocab-size 50304)
    DEVICE=cuda STEPS=100 TOYS=(nano tiny fine small) CUT_DOWN=() MANY_EXPERTS=64
    PEERS=(--timeout $((SECONDS_LEFT * 2 / 3)) --seconds 1)
    ON_TEXT=(--minutes 2)
    ((MEBIBYTES > 70000)) || BASE+=(--layers 3 --batch 8) # the whole model and its peers need an 80 GB card
fi
TRAINER=$BUILD/train_moe_$KIND
PRIMITIVES=$BUILD/dev/emu/tests/primitives.$KIND
PRODUCTS=$BUILD/dev/tests/model/expert_products.$KIND
PLAIN=$BUILD/dev/tests/model/plain_gradients.${KIND/emu/sim}
LADDERS=$BUILD/dev/cuda/ladders.$KIND
KERNELS=(portable)
((CAPABILITY != 90)) || KERNELS+=(hopper)

skip() {
    echo "$1"
    exit "$SKIPPED"
}

has_bf16() {
    ((CAPABILITY >= 80))
}

# Trains into $WORK/run, with this trainer and these options, and does little else.
only_steps() {
    rm -rf "$WORK/run"
    "$@" --out "$WORK/run" --eval-every 0 --eval-batches 1 --length 0 --save no
}

# The same for a few steps of the base preset, on random tokens.
base_steps() {
    [[ -e $WORK/tokens.bin ]] || "$PYTHON" -c 'import array, random, sys
array.array("H", random.Random(0).choices(range(int(sys.argv[1])), k=1 << 20)).tofile(sys.stdout.buffer)' "${BASE[3]}" \
        >"$WORK/tokens.bin"
    only_steps "$1" "${BASE[@]}" --data "$WORK/tokens.bin" --steps 8 "${@:2}"
}

# Without DATA=, the text is 20 MB of Python's installed source.
real_text() {
    [[ $DATA ]] && echo "$DATA" && return
    find "$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" -name '*.py' -print0 | sort -z |
        xargs -0 cat 2>/dev/null | head -c $((STEPS * 200))k >"$WORK/text.txt" || true
    echo "$WORK/text.txt"
}

# Waits for the commands in `ids`, and fails if any did.
wait_for_all() {
    local id failed=0
    for id in "${ids[@]}"; do wait "$id" || failed=1; done
    return $failed
}

race_on_card() {
    has_bf16 || skip "the benchmark is in bf16, which needs sm_80 or later"
    "$PYTHON" dev/bench.py --parts peers --trainer "$TRAINER" --device $DEVICE "${PEERS[@]}" "$@"
}

# ---- The stages

# The programs that only one stage runs are slow to compile, so they are built only for it.
stage_build() {
    local programs=("$TRAINER" "$PRIMITIVES" "$BUILD"/{"$TESTS",train_moe,corpus.txt})
    [[ $CHOSEN != *parity* ]] || programs+=("$PLAIN")
    [[ $CHOSEN != *kernels* ]] || ! has_bf16 || programs+=("$PRODUCTS")
    [[ $CHOSEN != *ladders* ]] || ! has_bf16 || programs+=("$LADDERS")
    [[ -z $EMULATE ]] || programs+=("$BUILD/dev/emu/tests/faults.emu")
    $MAKE -s -k -j"$(nproc)" BUILD="$BUILD" "${programs[@]}"
}

# A step of each preset asks cuBLASLt for all of its products, and the trainer names any that is refused. CUDA takes
# seconds to start, so a recipe's presets run side by side.
stage_primitives() {
    local preset recipe precision ids
    "$PRIMITIVES"
    for precision in fp32 $(! has_bf16 || echo bf16); do
        for recipe in classic fast; do
            ids=()
            for preset in "${TOYS[@]}" base; do
                WORK=$(mktemp -d -p "$WORK") only_steps "$TRAINER" --preset "$preset" --recipe $recipe --layers 1 \
                    --precision "$precision" "${CUT_DOWN[@]}" --data "$BUILD/corpus.txt" --steps 1 >/dev/null &
                ids+=($!)
            done
            wait_for_all
            echo "ok    the products of every preset, $recipe, in $precision"
        done
    done
}

stage_parity() {
    local tests=('(cuda fp32)' '(cuda)')
    ! has_bf16 || tests+=('(cuda bf16)')
    "$BUILD/$TESTS" "${tests[@]}"
    "$PLAIN"
}

# Apart from parity, so that a fault in Hopper's kernels leaves the verdict on the portable ones standing.
stage_kernels() {
    has_bf16 || skip "the tensor-core kernels need sm_80 or later"
    "$PRODUCTS"
    ((CAPABILITY != 90)) || "$BUILD/$TESTS" '(cuda hopper)'
}

stage_sanitizer() {
    if [[ $EMULATE ]]; then
        EMU_ORDER=reverse "$SMALL_STEPS" "$TRAINER"
        skip "those were the emulator's checks; compute-sanitizer needs a GPU"
    fi
    PATH=$PATH:$CUDA_HOME/bin
    command -v compute-sanitizer || skip "this CUDA toolkit has no compute-sanitizer"
    export OMP_WAIT_POLICY=passive # or the trainer would exec itself to set it
    local sanitize=("$SMALL_STEPS" compute-sanitizer --error-exitcode 1) failed=0
    "${sanitize[@]}" --tool memcheck "$TRAINER" 2>&1 | tee "$WORK/output" || failed=1
    ! grep -q 'Device not supported' "$WORK/output" || skip "compute-sanitizer cannot work with this GPU"
    "${sanitize[@]}" --tool racecheck --kernel-name "regex=$TRAINER_KERNELS" "$TRAINER" || failed=1
    return $failed
}

# A run that is stopped and resumed must end with the same bytes as one that is not, and must have learnt.
stage_resume() {
    local train=("$TRAINER" "${TRAINING[@]}" --data "$BUILD/corpus.txt" --warmup 30 --length 20)
    "${train[@]}" --steps 60 --out "$WORK/whole" | tee "$WORK/output"
    "${train[@]}" --steps 30 --out "$WORK/halves"
    "$TRAINER" --resume "$WORK/halves" --steps 60 --length 0
    cmp "$WORK"/{whole,halves}/checkpoint.safetensors
    awk '/^validation loss/ { learnt = $3 < 4 } END { exit !learnt }' "$WORK/output"
}

# Only a large model keeps every SM busy, where a race would show.
stage_repeat() {
    for run in first second; do
        base_steps "$TRAINER" --steps $STEPS
        cp "$WORK/run/metrics.jsonl" "$LOGS/$run.jsonl"
    done
    compare_logs 0 "$LOGS"/{first,second}.jsonl
}

stage_text() {
    "$TRAINER" --data "$(real_text)" "${ON_TEXT[@]}" --length 400 --save no --out "$WORK/run" 2>&1 | grep -v tokens/s
    grep val_loss "$WORK/run/metrics.jsonl" >"$LOGS/text.jsonl"
    awk -F 'loss": ' 'NR == 1 { first = $2 } { last = $2 } END { exit !(last + 1 < first + 0) }' "$WORK/run/metrics.jsonl"
}

# Runs a command as $1 ranks on this machine. NCCL lets ranks share a card only if it takes them for separate machines.
on_ranks() {
    local rank ids=() apart=()
    for ((rank = 0; rank < $1; rank++)); do
        (($1 <= gpus)) || apart=("NCCL_HOSTID=rank$rank" NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket)
        RANK=$rank LOCAL_RANK=$rank WORLD_SIZE=$1 LOCAL_WORLD_SIZE=$1 MOE_JOB=$WORK env "${apart[@]}" "${@:2}" &
        ids+=($!)
    done
    wait_for_all
}

# compare_logs TOLERANCE LOG LOG compares two runs' losses and gradient norms.
compare_logs() {
    "$PYTHON" -c 'import json, sys
one, other = ([line[key] for line in map(json.loads, open(log))
               for key in ("loss", "grad_norm", "val_loss") if key in line] for log in sys.argv[2:])
errors = [abs(b / a - 1) for a, b in zip(one, other)]
print("the largest relative difference between the two runs is", max(errors))
sys.exit(len(one) != len(other) or not all(error <= float(sys.argv[1]) for error in errors))' "$@"
}

# One rank that sends its picks to itself must change no bit. Then several ranks must equal one: a rank for each GPU,
# or 2 and 4 on a lone card. With so many experts, some messages are long and some are empty.
stage_nccl() {
    local gpus=4 count parallel
    [[ $EMULATE ]] || gpus=$(nvidia-smi -L | grep -c ^GPU)
    [[ $EMULATE || -z $CUDA_VISIBLE_DEVICES ]] || gpus=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | wc -l)
    [[ $EMULATE || $(ldd "$TRAINER") == *libnccl* ]] || skip "the trainer was built without NCCL"
    local train=("$TRAINER" "${TRAINING[@]}" --data "$BUILD/corpus.txt" --steps 3 --length 0 --eval-batches 4)
    "${train[@]}" --grad-accum 2 --out "$WORK/plain"
    MOE_SELF_EXCHANGE=1 "${train[@]}" --grad-accum 2 --out "$WORK/looped"
    cmp "$WORK"/{plain,looped}/checkpoint.safetensors

    for count in $( ((gpus > 1)) && echo "$gpus" || echo 2 4); do
        train+=(--precision fp32 --experts $((MANY_EXPERTS / count * count)))
        "${train[@]}" --grad-accum "$count" --out "$WORK/$count"
        for parallel in 1 $( ((count % 2 || count == 2)) || echo 2) "$count"; do
            on_ranks "$count" "${train[@]}" --expert-parallel "$parallel" --out "$WORK/$count-$parallel" 2>&1 |
                tee "$WORK/output"
            [[ $(<"$WORK/output") != *"copies of the model differ"* ]]
            compare_logs 1e-4 "$WORK"/"$count"{,"-$parallel"}/metrics.jsonl
        done
    done
}

stage_profile() {
    local kernels
    for kernels in "${KERNELS[@]}"; do base_steps "$TRAINER" --kernels "$kernels" --profile; done
}

stage_ladders() {
    has_bf16 || skip "the ladders need sm_80 or later"
    "$LADDERS"
}

stage_bench() {
    race_on_card "${BASE[@]}" --kernels "${KERNELS[@]}" --rounds 3
}

stage_toys() {
    race_on_card --preset "${TOYS[@]}" "${CUT_DOWN[@]}" --data "$(real_text)" --rounds 2
}

# A card's host often has many cores, on which to time the CPU trainer.
stage_cores() {
    local threads
    for threads in 1 4 16; do
        ((threads <= $(nproc))) || break
        "$PYTHON" dev/bench.py --parts peers --trainer "$BUILD/train_moe" --threads $threads --preset tiny small \
            "${CUT_DOWN[@]}" --peers lean-loop --data "$BUILD/corpus.txt" --rounds 1 --seconds 1
    done
}

WORK=$(mktemp -d)
trap 'rm -rf "$WORK"' EXIT
set -eo pipefail
"stage_$1"
