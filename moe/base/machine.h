// How much of the machine this process may use. A container, a job scheduler or the shell may allow less than
// the machine has.
#pragma once

#include "moe/base/util.h"

typedef struct {
    double amount;
    const char *set_by;  // as a message would name it; NULL if only the machine's size limits it
} Limit;

// `root` is the folder that holds proc/ and sys/: "" but in tests.
Limit core_limit(const char *root);              // a quota may be a fraction of a core
Limit memory_limit(const char *root);            // in bytes
void print_limits(FILE *out, const char *root);  // a start-up line for each that is set
