// The weights with the lowest validation loss, which a run that overfits would otherwise throw away. Any
// validation may prove the best, so they are written at each new low. All ranks make the same calls.
#pragma once

#include "moe/run/saver.h"

typedef struct {
    char *path;  // to free. NULL but on the lead rank
    bool enabled;
    int step;
    double loss;  // infinite while there is no file
} Best;

Best best_start(const Saver *saver, const Session *s);
void best_offer(Best *best, Saver *saver, Session *s, double loss);
// Removes the file, unless the last weights' loss is clearly worse. Returns whether it stays.
bool best_finish(const Best *best, double last_loss);
