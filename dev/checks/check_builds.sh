#!/usr/bin/env bash
# check_builds.sh linux|macos|archive ...: builds the CPU trainer in the ways that other people do. A build whose tools
# are missing is skipped, which in CI is a failure.
set -euo pipefail

in_ci=${CI:-}
unset CI # or the tests would insist on the CUDA toolkit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
small=(--data "$PWD/README.md" --layers 1 --dim 16 --expert-dim 8 --batch 2 --seq-len 8 --steps 2)

# Runs a command, and shows only its last line, unless it fails.
briefly() {
    "$@" >"$scratch/log" 2>&1 || { cat "$scratch/log" && return 1; }
    tail -n 1 "$scratch/log" | sed 's/^/  result: /'
}

has() {
    command -v "$1" >/dev/null && return
    echo "skipped a build: $1 is not installed"
    [ -z "$in_ci" ] || exit 1
    return 1
}

# build NAME EXTRA_CFLAGS MAKE_ARGUMENT...: makes the test program and the trainer in $dir. Warnings are errors.
build() {
    echo "build: $1"
    dir=$BUILD/$1
    $MAKE -s "$dir/test_moe" "$dir/train_moe" BUILD="$dir" HAVE_CUDA= CFLAGS="-O2 -Werror $2" "${@:3}"
}

linux() {
    local mathematics=(gemm exp_and gradients_of_each fp32_follows thread_count "(cpu)")
    if has clang; then
        build clang -O3 CC=clang
        briefly "$dir/test_moe" "${mathematics[@]}" threads_
    fi

    build no-openmp "" OPENMP= CPU=
    briefly "$dir/test_moe" "${mathematics[@]}"
    briefly "$dir/train_moe" "${small[@]}" --out "$scratch/one-core"
    grep -q "without OpenMP" "$scratch/log"

    # AVX-512's tiles and blocks, on whatever vectors this machine has.
    build wide-vectors "-DVECTOR_BYTES=64 -Wno-psabi"
    briefly "$dir/test_moe" "${mathematics[@]}"

    if grep -qw avx512f /proc/cpuinfo && grep -qw avx_vnni /proc/cpuinfo; then # a native build took the wider form
        build avx2-vnni "" CPU=alderlake "$BUILD/avx2-vnni/train_moe_f64"
        briefly "$dir/test_moe" gemm int8 int16
    fi

    if has aarch64-linux-gnu-gcc && has qemu-aarch64; then
        build arm64 "" CC=aarch64-linux-gnu-gcc AR=aarch64-linux-gnu-ar CPU=armv8-a
        briefly qemu-aarch64 -L /usr/aarch64-linux-gnu "$dir/test_moe" exp_and gradients_of_each fp32_follows "(cpu)"
    fi
}

# macos ZIG LIBOMP: a stand-in for Homebrew names that folder, and the Makefile must do the rest.
macos() {
    printf '#!/bin/sh\n[ "$*" = "--prefix libomp" ] && echo "$MAC_LIBOMP"\n' >"$scratch/brew"
    chmod +x "$scratch/brew"
    export PATH=$scratch:$1/ziglang:$PATH MAC_LIBOMP=$2 ZIG_GLOBAL_CACHE_DIR=$BUILD/macos/zig
    build macos "" CC="zig cc -target aarch64-macos" AR="zig ar" CPU=apple_m1
    grep -qa libomp.dylib "$dir/train_moe"
    grep -qa __kmpc_fork_call "$dir/train_moe"
}

# archive CFLAGS: unpacks `make dist` elsewhere, and there runs all the tests, `make run` and an installed trainer.
archive() {
    flags=$1 name=train_moe-$("$BUILD/train_moe" --version | cut -d' ' -f2)
    source=$scratch/$name
    $MAKE -s dist
    tar -xzf "$name.tar.gz" -C "$scratch"
    in_source() { $MAKE -s -C "$source" BUILD=sanitize HAVE_CUDA= CFLAGS="$flags" PREFIX="$scratch/a prefix" "$@"; }
    in_source test
    briefly in_source run DATA= ARGS="${small[*]:2} --eval-batches 1"
    in_source install
    mv "$source" "$scratch/away"
    briefly "$scratch/a prefix/bin/train_moe" "${small[@]}" --out "$scratch/installed"
    mv "$scratch/away" "$source"
    in_source uninstall
    [ -z "$(find "$scratch/a prefix" -type f)" ]
}

"$@"
