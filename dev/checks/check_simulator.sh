#!/usr/bin/env bash
# check_simulator.sh plain PROGRAM: dev/emu/tests/plain.cu, as a student would meet it.
# check_simulator.sh twins PROGRAM: dev/plain.cu must have the losses of dev/plain.c.
# check_simulator.sh planted TESTS: faults in the trainer's assembly must fail the parity tests.
set -euo pipefail
trap 'echo "$0: line $LINENO failed" >&2' ERR

program=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# stops PATTERN COMMAND...: the command exits with status 1, and writes a line that matches.
stops() {
    local status=0
    "${@:2}" >"$work/log" 2>&1 || status=$?
    ((status == 1)) && grep -Eq "$1" "$work/log" && return
    echo "expected status 1 and '$1', found status $status and: $(tail -n 5 "$work/log")"
    exit 1
}

place() { echo "dev/emu/tests/plain.cu:$(grep -n "$1" dev/emu/tests/plain.cu | cut -d: -f1)"; }

# count_loads reads 1,024 picks in 128 sectors, and each of its 32 warps adds to the loads, which are one sector.
plain() {
    [[ $(SIM_COUNTS=$work/counts "$program") == $'loads 192 128 0\nsum 523776, by thread 0 of 1024, 100%' ]]
    [[ $(wc -l <"$work/counts") == 2 ]]
    grep -q '^{"kernel": "count_loads", "launches": 1, .*"sectors": 160, "ideal_sectors": 160, .*}$' "$work/counts"
    stops "thread .* at $(place 'load races') from $(place 'load is called'): race: .*argument 1.*thread" "$program" load
    stops "thread .* at $(place 'sum races'): race: .*__shared__ s .*thread" "$program" sum
    # Each of the two races happens a thousand times. Both are listed once, and the program runs to its end.
    stops 'distinct races: 2$' env SIM_RACES=list "$program" load,sum
    [[ $(grep -c ': race: ' "$work/log") == 2 && $(grep -c '^sum 523776' "$work/log") == 1 ]]
    SIM_RACES=list "$program" >/dev/null
    stops 'SIM_COUNTS: cannot write' env SIM_COUNTS="$work/absent/counts" "$program"
    echo 'extern "C" int cudaMallocArray(), cumsum(); int main() { return cudaMallocArray() + cumsum(); }' >"$work/lacking.cpp"
    stops '^error: the simulator lacks the call cudaMallocArray' dev/emu/link.sh simulator c++ "$work/lacking.cpp" -o "$work/lacking"
    [[ $(grep -c 'lacks the call' "$work/log") == 1 ]] # cumsum is the user's own
    echo "ok    $program"
}

twins() {
    cc -O3 -std=c11 -Wall -Wextra -Werror dev/plain.c -lm -o "$work/plain"
    paste <("$work/plain" README.md 2 | grep -a '^step') <("$program" README.md 2 | grep -a '^step') |
        awk '{ print; same += NF == 8 && ($4 - $8) ^ 2 < 2e-4 ^ 2 } END { exit same != 2 }'
}

# The PTX is plain text in the program, so sed can plant a fault in it, if that keeps its length.
plant() {
    LC_ALL=C sed -E "$2" "$program" >"$work/planted"
    chmod +x "$work/planted"
    [[ $(wc -c <"$work/planted") == $(wc -c <"$program") ]]
    stops "$3" "$work/planted" 'every_expert_type_follows_the_cpu (cuda bf16'
    echo "ok    planted: $1"
}

planted() {
    local register='(%[a-z]+[0-9]+)' wrong='is off by'
    plant 'the halves of a cvt swapped' "s/(cvt\.rn\.bf16x2\.f32 [^,]*), $register, $register/\1, \3, \2/" "$wrong"
    plant "two of mma's registers swapped" "s/(mma\.sync[^}]*\}, \{[^,]*), $register, $register/\1, \3, \2/" "$wrong"
    plant "cp.async's predicate inverted" 's/(cp\.async\.cg[^;]*, 16,) /\1!/' "$wrong|overrun|no allocation"
    plant 'a wait for one group too few' 's/(cp\.async\.wait_group) 0/\1 1/' 'race: .*before the wait for that copy'
    plant 'no barriers' 's/bar\.sync/\/\/r.sync/' 'race: .*barrier between them'
    plant 'no __syncwarp' 's/bar\.warp\.sync/\/\/r.warp.sync/' 'race: .*no __syncwarp'
    plant 'an unknown modifier' 's/ex2\.approx/ex2.approy/' 'ex2\.approy.* is not simulated.*modifier \.approy'
}

"$1"
