#include "moe/files/paths.h"

#include <fcntl.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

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

char *join_current_folder(const char *path) {
    if (*path == '/') return format("%s", path);
    char *here = getcwd(NULL, 0);
    if (!here) fail("cannot name the current folder: %s", strerror(errno));
    char *absolute = format("%s/%s", here, path);
    free(here);
    return absolute;
}
