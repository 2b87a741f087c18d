#!/bin/sh
# link.sh NAME COMMAND...: links a program. The linker's errors would not say that CUDA's libraries are absent on purpose.
name=$1
shift
errors=$(LC_ALL=C "$@" 2>&1)
status=$?
[ -z "$errors" ] || printf '%s\n' "$errors" >&2
printf '%s\n' "$errors" | sed -nE "s/.*undefined reference to .(_*(cu(da|blas|dnn|fft|rand|solver|sparse|[A-Z])|nccl|nv)\w*).*/\1/p" |
    sort -u | sed "s/.*/error: the $name lacks the call &. docs\/emulator.md lists what it has/" >&2
exit $status
