// Which side each file's text is on: training or validation.
#pragma once

#include "moe/files/data.h"

// Adds parts of these files to the two sides. A file's side depends on that file alone, so that no other
// order, spelling or company of paths moves held-out text into training.
void hold_out(const DataFile *files, int count, Data *train, Data *val);
// Checkpoints that list no parts held out the last tenth of each source's files, joined.
void hold_out_source_ends(const Data *files, Data *train, Data *val);

enum { LARGE_FILE = 10000 };  // tokens
