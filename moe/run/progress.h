// What a run tells its user, on standard error: redrawn in place on a terminal, and plain lines otherwise.
#pragma once

#include "moe/run/metrics.h"

void progress_start(const Session *s, const char *folder);
void progress_step(const Session *s, double seconds);
// Makes way for a line that is to stay on the screen.
void progress_clear(void);
void print_score(FILE *out, Score score);  // of a validation, as a line, and one for each source
