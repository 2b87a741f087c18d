// What the simulator counts. docs/emulator.md defines each.
#pragma once

typedef struct {
    unsigned long long launches, bytes_read, bytes_written, requests, sectors, ideal_sectors;
    unsigned long long wavefronts, bank_conflicts, local_requests, barriers, mma, instructions;
} SimCounts;
