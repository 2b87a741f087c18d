// The processes of a run, and the little that their hosts say to each other. Tensors go by NCCL instead.
//
// Every rank must make the same calls in the same order. In a run of one process they return at once.
#pragma once

#include "moe/base/util.h"

typedef struct {
    int rank, count;
    int local_rank;  // on this machine
} Ranks;

extern Ranks ranks;  // rank 0 of 1, until ranks_join

// The one that logs and writes files.
static inline bool is_lead(void) {
    return ranks.rank == 0;
}

// From joining until leaving, a thread ends this process if another rank ends or falls silent.
void ranks_join(void);
void ranks_leave(void);
// That thread also calls `find_fault` now and then, and a message from it ends the run. NULL stops that.
void ranks_watch(const char *(*find_fault)(void));

enum { MAX_BROADCAST = 128, MAX_SUMS = 8 };

void ranks_broadcast(void *bytes, size_t size);  // the lead's replace the others'
void ranks_sum(double *values, int count);
bool ranks_any(bool mine);
bool ranks_agree(uint64_t mine);
