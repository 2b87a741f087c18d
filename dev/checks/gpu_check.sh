#!/bin/bash
# `make gpu-check`: everything that only a real GPU can show, offline. This file times the stages and reports on them;
# gpu_stage.sh says what each does.
#
#     make gpu-check                   the three parts in turn, going on past failures
#     make gpu-check PART=1            one of them
#     make gpu-check STAGE=sanitizer   one stage, or several in quotes
#     make gpu-check EMULATE=1         a rehearsal on the emulator, with small shapes
#
# REPORT= names the folder for the results, LIMIT= the seconds for a part, its build included, and DATA= a large text.

# NAME:SHARE. What the build leaves of the limit is divided by these shares, and time that one stage leaves passes to
# the next. So a stage that hangs cannot starve a later one.
PARTS=(
    [1]='primitives:50 parity:50 kernels:30 repeat:50 profile:30 bench:240' # is it right, and how fast?
    [2]='resume:20 text:160 nccl:70 toys:220' # does it train?
    [3]='ladders:130 sanitizer:160 cores:140' # the rest
)

: "${MAKE:=make}" "${BUILD:=build}" "${CUDA_HOME:=/usr/local/cuda}" "${PYTHON:=python3}"
: "${REPORT:=$BUILD/gpu-check}" "${LIMIT:=$((${EMULATE:+10 *} 530))}"
SKIPPED=77 # a stage's exit status

refuse() {
    echo "gpu-check: $1" >&2
    exit 2
}

declare -A shares
for entry in ${PARTS[*]}; do shares[${entry%:*}]=${entry#*:}; done
for name; do
    [[ $name == build || ${shares[$name]} ]] || refuse "there is no stage '$name'; the stages are build ${!shares[*]}"
done
[[ ${PART:-1} == [123] ]] || refuse "PART must be 1, 2 or 3"
[[ $LIMIT =~ ^[1-9][0-9]*$ ]] || refuse "LIMIT must be a number of seconds"

if [[ $EMULATE ]]; then
    CAPABILITY=${EMU_CAPABILITY:-90}
else
    read -r CAPABILITY MEBIBYTES < <(nvidia-smi -i "$(cut -d, -f1 <<<"${CUDA_VISIBLE_DEVICES:-0}")" \
        --query-gpu=compute_cap,memory.total --format=csv,noheader,nounits | tr -d .,)
fi
[[ $CAPABILITY =~ ^[0-9]+$ ]] || { echo "gpu-check found no GPU; EMULATE=1 rehearses without one" >&2 && exit 1; }
export MAKE BUILD CUDA_HOME PYTHON EMULATE CHOSEN CAPABILITY MEBIBYTES SKIPPED LOGS PYTHONUNBUFFERED=1
# What PyTorch compiles is kept for next time.
export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-$(realpath -m "$BUILD/torch-cache")}

# run_stage NAME SECONDS prints the stage's verdict, and adds it to `verdicts`.
run_stage() {
    local start=$SECONDS seconds=$(($2 > 1 ? $2 : 1)) status
    printf '\n==== %s%s\n' "$1" "${EMULATE:+ (emulated)}"
    SECONDS_LEFT=$seconds timeout -k 5 "$seconds" "$(dirname "$0")/gpu_stage.sh" "$1"
    case $? in
    0) status=passed ;;
    "$SKIPPED") status=skipped ;;
    *) status=FAILED ;;
    esac
    [[ $status != FAILED ]] || ((SECONDS - start < seconds)) || status="FAILED: out of time; try STAGE=$1"
    verdicts+=("$(printf '%-12s %4d s  %s' "$1" $((SECONDS - start)) "$status")")
    echo "${verdicts[-1]}"
}

# Builds what these stages need, and runs them, within the limit. `build` alone builds for every stage.
run_part() {
    local name all=0 used=0 stages=() built
    for name; do [[ $name == build ]] || stages+=("${name%:*}") all=$((all + shares[${name%:*}])); done
    CHOSEN=${stages[*]:-${!shares[*]}} SECONDS=0
    run_stage build "$LIMIT"
    built=$SECONDS
    for name in "${stages[@]}"; do
        used=$((used + shares[$name]))
        run_stage "$name" $((built + (LIMIT - built) * used / all - SECONDS))
    done
}

run_all() {
    local part verdicts=()
    [[ -z $EMULATE ]] || echo "EMULATED: a rehearsal on the CPU. No time in this report is a GPU's."
    [[ $EMULATE ]] || nvidia-smi --query-gpu=name,driver_version,memory.total,power.limit --format=csv,noheader
    "$CUDA_HOME/bin/nvcc" --version | grep release
    if (($#)); then
        run_part "$@"
    else
        for part in ${PART:-${!PARTS[*]}}; do run_part ${PARTS[part]}; done
    fi
    printf '\n==== summary%s\n' "${EMULATE:+ (emulated)}"
    printf '%s\n' "${verdicts[@]}"
    [[ ${verdicts[*]} != *FAILED* ]]
}

LOGS=$BUILD/gpu-check-logs
mkdir -p "$REPORT" "$LOGS"
set -o pipefail
run_all "$@" 2>&1 | tee -a "$REPORT/report.txt"
status=$?
tar -czf "$REPORT/logs.tar.gz" -C "$LOGS" .
echo "$REPORT/report.txt has all of the above, and logs.tar.gz beside it has the runs' logs."
exit $status
