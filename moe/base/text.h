// UTF-8, and showing bytes that a model or a file chose, without handing them the terminal.
#pragma once

#include "moe/base/util.h"

// Part of a text that is stored elsewhere.
typedef struct {
    const char *at;
    size_t size;
} Slice;

static inline Slice slice(Slice text, size_t from, size_t to) {
    return (Slice){text.at + from, to - from};
}

// The length of the UTF-8 character at `bytes`: 0 if it is invalid, over `size` if it is cut short.
size_t utf8_length(const char *bytes, size_t size);
size_t utf8_valid_size(Slice text);  // up to its first invalid character
bool is_utf8(const char *text);
size_t utf8_write(uint32_t code, char *out);  // returns its length

// The character at text[*at], which must be valid. Moves `at` past it.
static inline uint32_t utf8_read(const char *text, size_t *at) {
    uint32_t code = (unsigned char)text[(*at)++];
    if (code < 0x80) return code;
    int trailing = 1 + (code >= 0xE0) + (code >= 0xF0);
    for (code &= 0x3F >> trailing; trailing > 0; trailing--) code = code << 6 | (text[(*at)++] & 0x3F);
    return code;
}

// Writes text as it is, but control characters (other than newline and tab) and invalid UTF-8 as \xNN.
// With `more` to come, it holds back a last character that is cut short. Returns the bytes consumed.
size_t write_escaped(FILE *out, const char *bytes, size_t size, bool more);
// A path, quoted where needed, for a command that the user is to copy.
void print_shell_word(FILE *out, const char *text);
