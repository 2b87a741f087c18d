// What the trainers' Muons share: which matrices are orthogonalised, and by which polynomials.
#pragma once

#include "moe/core/params.h"

#define MUON_RMS 0.2   // of an update, over the rate. AdamW's is about that, so the two can share a rate
#define MUON_EPS 1e-7  // the least norm that an update is divided by

// A Newton-Schulz iteration takes each singular value s to a s + b s^3 + c s^5.
typedef struct {
    double a, b, c;
} Quintic;

// Iteration number `index`, from 0, of --muon-iterations.
Quintic newton_schulz_quintic(int index, int iterations);

// Iterating on the Gram matrix magnifies its rounding errors, so it is made afresh ("restarted") for the last
// three iterations. Given the first of a run of iterations on one Gram matrix, this is where the run ends.
static inline int gram_run_end(int first, int iterations) {
    return first < iterations - 3 ? iterations - 3 : iterations;
}

// One matrix that is orthogonalised by itself.
typedef struct {
    int param;      // its index in the parameter table
    size_t offset;  // in that parameter
    int rows, cols;
} MuonMatrix;

// Every one in the model, in the table's order. To free.
MuonMatrix *muon_matrices(const Params *params, int *count);
