// Tile sizes and pipeline depths. `make TUNE=gemm_n=256` sets one, and `--profile` times the result.
#pragma once

#include <stddef.h>

struct Tuning {
    int gemm_m = 128, gemm_n = 128;  // a block's tile of an expert's product; each warp takes 64 x 64
    int gemm_k = 64;                 // how much of K one stage of the pipeline holds
    int gemm_short_k = 32;           // the same, on a card whose SMs could not otherwise hold two blocks
    int gemm_stages = 3;

    // On Hopper each wide product names its schedule. 0 or 1 gives one to all of those whose picks are M.
    int ping_pong = -1;

    // The fewest blocks for an expert weight's gradient. Busy experts are split along K to reach it.
    int gradient_blocks = 512;

    int norm_rows = 8;  // tokens to a block in a norm's backward pass

    // Attention on mma.sync. flash.cuh has the sizes for wgmma.
    int attention_warps = 4;
    int attention_rows = 32;  // queries or keys that one warp owns, for heads up to 64 wide
    int forward_step = 64;    // keys that stream past the queries at a time
    int backward_step = 32;   // the same in the backward pass, for keys or for queries
    int logit_rows = 8192;    // the most tokens whose logits exist at once

    // The most weights that Muon orthogonalises at once. Each needs up to 6 numbers of scratch.
    size_t muon_batch = 1 << 26;

    constexpr Tuning() {
#ifdef TUNE
        TUNE;
#endif
    }
};

constexpr Tuning TUNING;
