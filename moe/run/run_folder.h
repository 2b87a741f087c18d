// A run's folder: which files in it are the run's own, and whether they have room.
#pragma once

#include <stdbool.h>
#include <stdio.h>

#define METRICS_NAME "metrics.jsonl"

typedef struct {
    char *path, *checkpoint, *best, *metrics_path, *diverged;
    FILE *metrics;  // locked for as long as it is open, which keeps other runs out
} RunFolder;

// Makes the folder, or a new one under runs/ if `path` is NULL. Refuses one that holds a run.
RunFolder run_create(const char *path);
RunFolder run_reopen(const char *path);
// Drops what was logged and kept after this step, which is about to be done again.
void run_rewind(RunFolder *run, int step);
void run_close(RunFolder *run);

// Refuses a disk that cannot hold two checkpoints of this size, as it must while one replaces the other, and
// all the weights that --keep-every is to keep.
void run_require_room(const RunFolder *run, size_t bytes, double kept_bytes);
size_t run_free_bytes(const RunFolder *run);             // SIZE_MAX if the file system does not say
char *run_weights_path(const RunFolder *run, int step);  // for --keep-every, to free
// Gives a checkpoint a second name, so that it outlasts the next one. Returns that path, to free.
char *run_keep_file(const RunFolder *run, const char *file, int step);
// Leaves a file that tells scripts why the run ended.
void run_mark_diverged(const RunFolder *run, int step, const char *what);

// Call after writing to `metrics`, and `to_disk` before saving, so that the log is never behind a checkpoint.
void run_flush(RunFolder *run, bool to_disk);
