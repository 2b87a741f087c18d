// What a launcher tells a process through its environment: its rank, and where the ranks are to meet.
#pragma once

#include "moe/base/util.h"

enum { MAX_RANKS = 512 };  // rank 0 holds a socket for each, within the usual limit of 1,024 open files

typedef struct {
    int rank, count;
    int local_rank;  // on this machine
    uint64_t job;    // the same in all the ranks of one launch, and different in any other
    char host[256];  // rank 0's; empty if the launcher says that all ranks are on this machine
    int port;
    int timeout;  // seconds to wait for a rank that is absent or silent
} Launch;

int launcher_count(void);  // 1 without a launcher
Launch launcher_read(void);
