#include "moe/files/data_file.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "moe/base/random.h"

// ----------------------------------------------------------------------------------------------------------
// Formats

enum { SHARD_HEADER = 1024, WIDTH_PROBE = 4096 };

// llm.c's two kinds of shard, which hold GPT-2's and Llama 3's tokens unless a tokenizer lies beside them.
static const struct {
    int32_t magic, version;
    size_t width;
    int vocab_size;
} shard_kinds[] = {{20240520, 1, 2, 50257}, {20240801, 7, 4, 128256}};

bool has_shard_header(const DataFile *f) {
    int32_t magic = f->size >= 4 ? (int32_t)token_in(f->map, 4, 0) : 0;
    return magic == shard_kinds[0].magic || magic == shard_kinds[1].magic;
}

static void describe_shard(DataFile *f) {
    int32_t header[SHARD_HEADER / sizeof(int32_t)] = {0};
    memcpy(header, f->map, MIN(f->size, sizeof header));
    size_t tokens = (uint32_t)header[2];
    bool padded = f->size > SHARD_HEADER && tokens > 0;
    for (size_t i = 3; i < COUNT_OF(header); i++) padded &= header[i] == 0;

    for (size_t k = 0; k < COUNT_OF(shard_kinds); k++) {
        size_t size = SHARD_HEADER + tokens * shard_kinds[k].width;
        if (header[0] != shard_kinds[k].magic) continue;
        if (f->size != size) {
            fail("%s: the shard is %s: expected %zu bytes for its %zu tokens, found %zu", f->path,
                 f->size < size ? "truncated" : "too long", size, tokens, f->size);
        }
        if (header[1] != shard_kinds[k].version) {
            fail("%s: expected shard version %d at byte 4, found %d", f->path, shard_kinds[k].version,
                 header[1]);
        }
        f->tokens += SHARD_HEADER;
        f->width = shard_kinds[k].width;
        f->vocab_size = shard_kinds[k].vocab_size;
        return;
    }
    if (padded) {
        fail("%s: has a shard's header with a bad magic number: expected %d or %d at byte 0, found %d",
             f->path, shard_kinds[0].magic, shard_kinds[1].magic, header[0]);
    }
    f->width = 2;  // nanoGPT's bare ids
    if (f->size % 2) {
        fail("%s: is truncated: expected 16-bit ids, found half of one at byte %zu", f->path, f->size - 1);
    }
}

// NumPy's format: a magic string, a version, the header's length, and then a header such as
// {'descr': '<u2', 'fortran_order': False, 'shape': (1000,), }
static void describe_npy(DataFile *f) {
    const char *path = f->path;
    size_t start = f->map[6] == 1 ? 10 : 12, length = 0;
    memcpy(&length, f->map + 8, start - 8);
    if (start + length > f->size) fail("%s: is truncated: its NumPy header ends past the file", path);
    char *header = format("%.*s", (int)MIN(length, SHARD_HEADER), f->map + start), *end = NULL;
    header[strcspn(header, "\n")] = 0;
    if (strstr(header, "'descr': '<u2'") || strstr(header, "'descr': '<i2'")) f->width = 2;
    if (strstr(header, "'descr': '<u4'") || strstr(header, "'descr': '<i4'")) f->width = 4;
    const char *shape = strstr(header, "'shape': (");
    size_t tokens = shape ? strtoull(strchr(shape, '(') + 1, &end, 10) : 0;
    if (!f->width || !shape || strncmp(end, ",)", 2) != 0) {
        fail(
            "%s: expected a 1-D array of 16- or 32-bit integers, found %.*s}. Save "
            "ids.ravel().astype('uint32')",
            path, (int)strcspn(header, "}"), header);
    }
    free(header);
    f->tokens += start + length;
    size_t found = f->size - start - length;
    if (found % f->width || found / f->width != tokens) {
        fail("%s: the array is %s: expected %zu ids of %zu bytes, found %zu bytes", path,
             found / f->width < tokens ? "truncated" : "too long", tokens, f->width, found);
    }
}

void data_file_read_header(DataFile *f) {
    f->tokens = f->map;
    if (!is_shard(f->path)) {
        f->width = 1;
        f->vocab_size = 256;
    } else if (f->size >= 12 && memcmp(f->map, "\x93NUMPY", 6) == 0) {
        describe_npy(f);
    } else if (f->size == 0) {
        fail("%s: expected token ids, found an empty file", f->path);
    } else if (has_extension(f->path, "npy")) {
        fail("%s: expected an array from numpy.save, found no NumPy header", f->path);
    } else {
        describe_shard(f);
    }
    f->count = f->length = (f->size - (f->tokens - f->map)) / f->width;
}

// Two 16-bit ids side by side make a number below the vocabulary's size only if the second is 0 or 1. Real
// text does not go on like that, but every 32-bit id does.
void data_file_check_width(const DataFile *f, int vocab_size) {
    enum { LEAST_EVIDENCE = 8 };  // pairs that are not all zero
    if (f->width != 2 || f->tokens != f->map) return;
    int evidence = 0;
    for (size_t i = 0; i + 1 < MIN(f->count, WIDTH_PROBE); i += 2) {
        uint32_t wide = data_file_token(f, i) | data_file_token(f, i + 1) << 16;
        if (wide >= (uint32_t)vocab_size) return;
        evidence += wide > 0;
    }
    if (evidence < LEAST_EVIDENCE) return;
    fail(
        "%s: holds 32-bit (or wider) ids, by the look of it, and a .bin with no header must hold 16-bit "
        "ones. Save it as a .npy with numpy.save, which records the width",
        f->path);
}

// ----------------------------------------------------------------------------------------------------------
// Mapping

// The file that was read last. If it is cut short under us, touching the lost pages raises SIGBUS.
static const DataFile *volatile being_read;

static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)context;
    const DataFile *f = being_read;
    if (f && (uintptr_t)info->si_addr - (uintptr_t)f->map < f->size) {
        fail(
            "%s: has been truncated, or its disk has failed, since it was opened. Data must not change "
            "during a run; the last checkpoint is whole",
            f->path);
    }
    signal(number, SIG_DFL);
    raise(number);
}

DataFile data_file_open(const char *path) {
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO}, NULL);
    DataFile f = {.path = format("%s", path)};
    struct stat status;
    int fd = open_regular(path, "a data file", &f.size);
    if (f.size > 0) f.map = mmap(NULL, f.size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (f.map == MAP_FAILED || fstat(fd, &status) != 0) {
        fail("%s: cannot map it into memory: %s", path, strerror(errno));
    }
    close(fd);
    f.identity = hash(status.st_dev, status.st_ino);
    return f;
}

void data_file_close(DataFile *f) {
    being_read = NULL;
    free(f->made);
    if (f->is_part) return;
    if (f->map) munmap(f->map, f->size);
    free(f->path);
}

const uint8_t *data_file_tokens(const DataFile *f) {
    being_read = f;
    return f->tokens;
}

void data_file_release(const DataFile *f, size_t index) {
    const size_t block = 1 << 22;
    size_t at = (uintptr_t)f->tokens - (uintptr_t)f->map + index * f->width;
    size_t from = (MAX(at / block, 1) - 1) * block;
    if (at <= f->size && from < f->size)
        madvise(f->map + from, MIN(3 * block, f->size - from), MADV_DONTNEED);
}
