// What every file needs: the usual parts of C's library, errors, checked allocation, formatting and the time.
#pragma once

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))

// Each prints one line to standard error and exits: with 1, or with 2 for a wrong command line.
PRINTF_LIKE __attribute__((noreturn)) void fail(const char *format, ...);
PRINTF_LIKE __attribute__((noreturn)) void usage_error(const char *format, ...);
// If set, both call it with the exit status, between the line's "error: " and its message.
extern void (*on_failure)(int status);

// Messages quote file names and file contents, so these two, like the errors, go through write_escaped.
__attribute__((format(printf, 2, 3))) void print_escaped(FILE *out, const char *format, ...);
// A line on standard error about something that the user may not expect. Of several ranks, only one says it.
PRINTF_LIKE void note(const char *format, ...);
extern bool notes_are_muted;

// These return memory to free(), or fail. allocate() zeroes it.
__attribute__((returns_nonnull)) void *allocate(size_t count, size_t size);
__attribute__((returns_nonnull)) void *reallocate(void *memory, size_t count, size_t size);
PRINTF_LIKE __attribute__((returns_nonnull)) char *format(const char *format, ...);

// Grows an array that has room for `*room` items, if more are needed.
static inline void *with_room(void *array, size_t *room, size_t needed, size_t size) {
    return needed <= *room ? array : reallocate(array, *room = needed + needed / 2, size);
}

// A stream that writes to a growing string, which is complete, and the caller's to free, once it is closed.
FILE *open_string(char **text, size_t *size);  // `size` may be NULL
void close_string(FILE *stream);

// "1.5 GB" or "3.41 M". The text lives until the end of the calling statement.
typedef struct {
    char text[24];
} Quantity;
Quantity human_bytes(size_t bytes);
Quantity human_count(size_t count);

double seconds_now(void);

static inline size_t ceil_div(size_t a, size_t b) {
    return (a + b - 1) / b;
}

// Number `index` of `count` items spread evenly over `total`.
static inline size_t spread(size_t index, size_t count, size_t total) {
    return (size_t)((__uint128_t)index * total / count);
}
