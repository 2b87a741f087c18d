#include "moe/run/run_folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <time.h>
#include <unistd.h>

#include "moe/run/checkpoint.h"

#define WEIGHTS_PREFIX "weights-step-"

static RunFolder name_files(const char *path) {
    int length = (int)strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;  // a shell completes a folder's name with one
    return (RunFolder){
        .path = format("%.*s", length, path),
        .checkpoint = format("%.*s/" CHECKPOINT_NAME, length, path),
        .metrics_path = format("%.*s/" METRICS_NAME, length, path),
        .best = format("%.*s/best.safetensors", length, path),
        .diverged = format("%.*s/diverged.json", length, path),
    };
}

static void check_written(const RunFolder *run, bool ok) {
    if (!ok) fail("%s: cannot write: %s", run->metrics_path, strerror(errno));
}

static void lock(RunFolder *run) {
    run->metrics = fopen(run->metrics_path, "a+e");
    check_written(run, run->metrics);
    if (flock(fileno(run->metrics), LOCK_EX | LOCK_NB) == 0) return;
    fail("%s: %s", run->path,
         errno == EWOULDBLOCK ? "another run is writing to this folder" : strerror(errno));
}

// Makes the folders above too. Returns false if this one was there already.
static bool make_folder(const char *path) {
    char *parent = format("%s", path);
    for (char *slash = parent + 1; (slash = strchr(slash, '/')); slash++) {
        *slash = 0;
        (void)mkdir(parent, 0777);  // a failure shows below
        *slash = '/';
    }
    free(parent);
    if (mkdir(path, 0777) == 0) return true;
    if (errno != EEXIST || !is_folder(path)) fail("%s: cannot make the folder: %s", path, strerror(errno));
    return false;
}

static RunFolder make_new_folder(void) {
    char stamp[32];
    time_t now = time(NULL);
    strftime(stamp, sizeof stamp, "%Y%m%d-%H%M%S", localtime(&now));
    for (int n = 1;; n++) {
        char path[64];
        snprintf(path, sizeof path, n == 1 ? "runs/%s" : "runs/%s-%d", stamp, n);
        if (make_folder(path)) return name_files(path);
    }
}

// What a kill left of a file that was being written, which takes up room.
static void remove_unfinished(const char *path) {
    char *unfinished = format("%s" UNFINISHED_SUFFIX, path);
    unlink(unfinished);
    free(unfinished);
}

// A run that failed in its first few steps has left only what its command would make again.
static bool is_false_start(const RunFolder *run) {
    enum { FEW_STEPS = 10 };
    FILE *log = fopen(run->metrics_path, "re");
    if (!log) return false;
    int lines = 0;
    for (int c; lines < FEW_STEPS && (c = getc(log)) != EOF;) lines += c == '\n';
    fclose(log);
    if (lines == FEW_STEPS) return false;
    if (access(run->checkpoint, F_OK) != 0) return access(run->diverged, F_OK) == 0;  // under --save no
    // An imported model is at step 0 too, but names no data.
    TensorFile file = tensors_peek(run->checkpoint);
    bool never_stepped = checkpoint_step(&file) == 0 && tensors_metadata(&file, "data");
    tensors_close(&file);
    return never_stepped;
}

static void require_unused(const RunFolder *run) {
    struct stat log;
    bool saved = access(run->checkpoint, F_OK) == 0;
    bool logged = stat(run->metrics_path, &log) == 0 && log.st_size > 0;
    if (!(saved || logged) || is_false_start(run)) return;
    fail("%s: already holds a run%s another --out", run->path,
         saved ? ". Carry it on with --resume, or give" : "'s " METRICS_NAME ", with no checkpoint. Give");
}

RunFolder run_create(const char *path) {
    RunFolder run = path ? name_files(path) : make_new_folder();
    make_folder(run.path);
    require_unused(&run);
    lock(&run);
    require_unused(&run);  // another run may have come and gone
    run_rewind(&run, 0);
    unlink(run.checkpoint);  // a false start's, which a run under --save no would not replace
    return run;
}

RunFolder run_reopen(const char *path) {
    char *copy = format("%s", path);
    RunFolder run = name_files(strcmp(file_name(path), CHECKPOINT_NAME) == 0 ? dirname(copy) : path);
    free(copy);
    if (access(run.checkpoint, F_OK) != 0) {
        if (errno == ENOTDIR) {
            fail("%s: expected a run's folder, found a file. To start a run from its weights, use --init",
                 path);
        }
        fail("%s: expected a checkpoint to resume from: %s. Repeat the first command if the run never began",
             run.checkpoint, strerror(errno));
    }
    lock(&run);
    return run;
}

char *run_weights_path(const RunFolder *run, int step) {
    return format("%s/" WEIGHTS_PREFIX "%06d.safetensors", run->path, step);
}

// The log is synced before weights are kept, so it reaches the step of any that this run made.
static bool are_own_weights(const char *path, int step, long last_logged) {
    TensorFile file = tensors_peek(path);
    bool own = step <= last_logged && checkpoint_step(&file) == step &&
               tensors_metadata(&file, "keep-every") && !tensors_find(&file, "adam_m.norm");
    tensors_close(&file);
    return own;
}

// The steps after this one are about to be taken again, perhaps with other options, so their weights go.
static void drop_later_weights(const RunFolder *run, int step, long last_logged) {
    DIR *folder = opendir(run->path);
    if (!folder) return;
    int dropped = 0;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        long kept = 0;
        if (sscanf(entry->d_name, WEIGHTS_PREFIX "%10ld", &kept) != 1 || kept <= step || kept > INT32_MAX)
            continue;
        char *path = run_weights_path(run, (int)kept);
        if (kept <= last_logged) remove_unfinished(path);
        if (strcmp(entry->d_name, file_name(path)) == 0) {
            if (!are_own_weights(path, (int)kept, last_logged)) {
                fail("%s: is not from this run, and has a name that the run's own weights get. Move it away",
                     path);
            }
            if (unlink(path) != 0) fail("%s: cannot remove: %s", path, strerror(errno));
            dropped++;
        }
        free(path);
    }
    closedir(folder);
    if (dropped) {
        note("removed the weights kept after step %d, where the run goes on from: %d file%s", step, dropped,
             dropped > 1 ? "s" : "");
    }
}

void run_rewind(RunFolder *run, int step) {
    char *line = NULL;
    size_t capacity = 0;
    off_t keep = 0;
    long last_logged = 0;
    rewind(run->metrics);
    for (ssize_t length;
         (length = getline(&line, &capacity, run->metrics)) > 0 && line[length - 1] == '\n';) {
        long logged = 0;
        if (sscanf(line, "{\"step\": %10ld", &logged) == 1) last_logged = MAX(last_logged, logged);
        if (last_logged <= step) keep += length;
    }
    free(line);
    drop_later_weights(run, step, last_logged);
    check_written(run, !ferror(run->metrics) && ftruncate(fileno(run->metrics), keep) == 0);
    check_written(run, fseek(run->metrics, 0, SEEK_END) == 0);
    unlink(run->diverged);
    remove_unfinished(run->checkpoint);
    remove_unfinished(run->best);
}

void run_close(RunFolder *run) {
    check_written(run, fclose(run->metrics) == 0);
    char *paths[] = {run->path, run->checkpoint, run->best, run->metrics_path, run->diverged};
    for (size_t i = 0; i < COUNT_OF(paths); i++) free(paths[i]);
}

size_t run_free_bytes(const RunFolder *run) {
    struct statvfs disk;
    if (statvfs(run->path, &disk) != 0 || disk.f_blocks == 0) return SIZE_MAX;
    return (geteuid() == 0 ? disk.f_bfree : disk.f_bavail) * disk.f_frsize;
}

void run_require_room(const RunFolder *run, size_t bytes, double kept_bytes) {
    struct rlimit file_size;
    if (getrlimit(RLIMIT_FSIZE, &file_size) == 0 && file_size.rlim_cur < bytes) {
        fail("%s: cannot write: it takes %s, and `ulimit -f` allows %s", run->checkpoint,
             human_bytes(bytes).text, human_bytes(file_size.rlim_cur).text);
    }
    size_t room = run_free_bytes(run);
    if (room == SIZE_MAX) return;
    struct stat present;
    if (stat(run->checkpoint, &present) == 0) room += present.st_size;
    if (room < 2 * bytes) {
        fail(
            "%s: cannot write: the disk has room for %s of checkpoints, and the run needs %s, "
            "since a new one of %s is written before the old one goes",
            run->checkpoint, human_bytes(room).text, human_bytes(2 * bytes).text, human_bytes(bytes).text);
    }
    if (kept_bytes > (double)(room - 2 * bytes)) {
        fail(
            "%s: cannot write: beside the checkpoints the disk has room for %s, and the kept weights need "
            "%s. Raise --keep-every",
            run->path, human_bytes(room - 2 * bytes).text, human_bytes((size_t)fmin(kept_bytes, 1e18)).text);
    }
}

char *run_keep_file(const RunFolder *run, const char *file, int step) {
    char *path = format("%s/good-step-%d.safetensors", run->path, step);
    for (int n = 2; access(path, F_OK) == 0; n++)
        replace_text(&path, format("%s/good-step-%d-%d.safetensors", run->path, step, n));
    // A link leaves no moment without a checkpoint, but not every file system has links.
    if (link(file, path) != 0 && rename(file, path) != 0) {
        fail("%s: cannot write: %s. %s is unchanged", path, strerror(errno), file);
    }
    return path;
}

void run_mark_diverged(const RunFolder *run, int step, const char *what) {
    FILE *out = fopen(run->diverged, "wxe");
    if (!out) return;  // the error that follows matters more
    fprintf(out, "{\"step\": %d, \"what\": \"%s\"}\n", step, what);
    fclose(out);
}

void run_flush(RunFolder *run, bool to_disk) {
    check_written(run, fflush(run->metrics) == 0 && !ferror(run->metrics));
    check_written(run, !to_disk || fsync(fileno(run->metrics)) == 0);
}
