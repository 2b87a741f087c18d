#include "moe/files/paths.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "moe/base/text.h"
#include "moe/base/util.h"

enum { MAX_FILES = 30000 };  // each is memory-mapped, and Linux allows a process 65,530 maps

int open_regular(const char *path, const char *expected, size_t *size) {
    struct stat status;
    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);  // without O_NONBLOCK, a named pipe would hang
    if (fd < 0 || fstat(fd, &status) != 0) fail("%s: expected %s: %s", path, expected, strerror(errno));
    if (!S_ISREG(status.st_mode)) fail("%s: expected %s, found a folder, pipe or device", path, expected);
    *size = status.st_size;
    return fd;
}

bool is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool is_one_of(const char *word, size_t size, const char *choices) {
    for (size_t length;; choices += length + 1) {
        length = strcspn(choices, "|");
        if (length == size && strncasecmp(choices, word, size) == 0) return true;
        if (!choices[length]) return false;
    }
}

bool has_extension(const char *path, const char *extensions) {
    const char *dot = strrchr(path, '.');
    return dot && is_one_of(dot + 1, strlen(dot + 1), extensions);
}

bool is_shard(const char *path) {
    return has_extension(path, "bin|npy");
}

char *tokenizer_beside(const char *shard) {
    char *path = format("%.*stokenizer.safetensors", (int)(file_name(shard) - shard), shard);
    if (access(path, F_OK) == 0) return path;
    free(path);
    return NULL;
}

int count_items(const char *list, char separator) {
    int count = 1;
    for (; list && *list; list++) count += *list == separator;
    return count;
}

static int is_visible(const struct dirent *entry) {
    return entry->d_name[0] != '.';
}

// NOLINTNEXTLINE(misc-no-recursion): a folder holds folders
static void add_tree(Paths *paths, const char *path, Path found) {
    struct stat status;
    if (!is_folder(path)) {
        // A checkout may hold a broken link or a socket.
        if (found.folder && (stat(path, &status) != 0 || !S_ISREG(status.st_mode)) && !is_shard(path)) return;
        if (paths->count == MAX_FILES) {
            fail("%s: is over the limit of %d data files; join them", path, MAX_FILES);
        }
        found.path = format("%s", path);
        paths->list[paths->count++] = found;
        return;
    }
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_visible, alphasort);
    if (count < 0) fail("%s: cannot list the folder: %s", path, strerror(errno));
    for (int i = 0; i < count; i++) {
        char *child = format("%s%s%s", path, path[strlen(path) - 1] == '/' ? "" : "/", entries[i]->d_name);
        add_tree(paths, child, found);
        free(child);
        free(entries[i]);
    }
    free(entries);
}

static void add_path(Paths *paths, const char *path, int source) {
    int first = paths->count;
    add_tree(paths, path, (Path){.source = source, .folder = is_folder(path) ? first + 1 : 0});
    if (paths->count == first) fail("%s: expected data files in this folder, found none", path);
}

Paths paths_expand(const char *list) {
    Paths paths = {.list = allocate(MAX_FILES, sizeof(Path))};
    char *lines = format("%s", list), *rest = lines;
    for (int source = 0; rest; source++) {
        const char *line = strsep(&rest, "\n");
        glob_t matches;
        if (access(line, F_OK) == 0 || !strpbrk(line, "*?[")) {
            add_path(&paths, line, source);
        } else if (glob(line, 0, NULL, &matches) == 0) {
            for (size_t i = 0; i < matches.gl_pathc; i++) add_path(&paths, matches.gl_pathv[i], source);
            globfree(&matches);
        } else {
            fail("%s: no file matches", line);
        }
    }
    free(lines);
    return paths;
}

char *join_current_folder(const char *path) {
    if (*path == '/') return format("%s", path);
    char *here = getcwd(NULL, 0);
    if (!here) fail("cannot name the current folder: %s", strerror(errno));
    char *absolute = format("%s/%s", here, path);
    free(here);
    return absolute;
}

char *absolute_path(const char *path) {
    char *absolute = join_current_folder(path);
    if (!is_utf8(absolute) || strchr(absolute, '\n')) {
        fail("%s: a checkpoint records its data's path, which must be UTF-8 and on one line; rename it",
             absolute);
    }
    return absolute;
}
