#include "moe/base/util.h"

#include <stdarg.h>
#include <time.h>

#include "moe/base/text.h"

static char *format_list(const char *format, va_list arguments) {
    char *text = NULL;
    if (vasprintf(&text, format, arguments) < 0) {
        perror("error");
        exit(1);
    }
    return text;
}

static void print_list(FILE *out, const char *format, va_list arguments) {
    char *text = format_list(format, arguments);
    write_escaped(out, text, strlen(text), false);
    free(text);
}

void print_escaped(FILE *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_list(out, format, arguments);
    va_end(arguments);
}

bool notes_are_muted;

void note(const char *format, ...) {
    if (notes_are_muted) return;
    va_list arguments;
    va_start(arguments, format);
    fputs("note    ", stderr);
    print_list(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
}

void (*on_failure)(int status);

static __attribute__((noreturn)) void exit_with(int status, const char *format, va_list arguments) {
    fputs("error: ", stderr);
    if (on_failure) on_failure(status);
    print_list(stderr, format, arguments);
    fputc('\n', stderr);
    exit(status);
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    exit_with(1, format, arguments);
}

void usage_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    exit_with(2, format, arguments);
}

char *format(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = format_list(format, arguments);
    va_end(arguments);
    return text;
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory) fail("out of memory: cannot allocate %zu items of %zu bytes", count, size);
    return memory;
}

void *reallocate(void *memory, size_t count, size_t size) {
    memory = realloc(memory, MAX(count, 1) * size);
    if (!memory) fail("out of memory: cannot allocate %zu items of %zu bytes", count, size);
    return memory;
}

FILE *open_string(char **text, size_t *size) {
    static _Thread_local size_t unwanted;
    FILE *stream = open_memstream(text, size ? size : &unwanted);
    if (!stream) fail("out of memory");
    return stream;
}

void close_string(FILE *stream) {
    if (ferror(stream) || fclose(stream) != 0) fail("out of memory");
}

static Quantity with_prefix(double value, const char *unit) {
    const char *prefix = "kMGTPE";
    while ((value /= 1000) >= 999.5) prefix++;
    Quantity quantity;
    snprintf(quantity.text, sizeof quantity.text, "%.3g %c%s", value, *prefix, unit);
    return quantity;
}

Quantity human_bytes(size_t bytes) {
    return with_prefix((double)bytes, "B");
}

Quantity human_count(size_t count) {
    return with_prefix((double)count, "");
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
