// The version, and the limits and constants that several layers share.
#pragma once

#define MOE_VERSION "0.4.0"

enum { MAX_EXPERTS = 1024, MAX_VOCAB = 1 << 21 };

#define ADAM_EPS 1e-8
#define CLIP_EPS 1e-6    // added to the gradient's norm before dividing by it
#define CUTOFF_RATE 0.1  // expert choice: the weight of one step in the running mean of the cut-offs
