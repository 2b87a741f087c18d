// Which part of a data set each file's name puts it in. data/splits.py has the same rule for data/prepare.py,
// and dev/tests/programs/layouts.txt holds the two together.
#pragma once

#include "moe/files/data_file.h"

// Sets each file's `split`, and returns whether any is for validation.
bool split_by_name(DataFile *files, int count);
