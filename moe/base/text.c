#include "moe/base/text.h"

size_t utf8_length(const char *bytes, size_t size) {
    const unsigned char *b = (const unsigned char *)bytes;
    if (b[0] < 0x80) return 1;
    if (b[0] < 0xC2 || b[0] > 0xF4) return 0;
    size_t length = b[0] < 0xE0 ? 2 : b[0] < 0xF0 ? 3 : 4;
    // The second byte's range rules out overlong forms, surrogates and anything past U+10FFFF.
    int low = b[0] == 0xE0 ? 0xA0 : b[0] == 0xF0 ? 0x90 : 0x80;
    int high = b[0] == 0xED ? 0x9F : b[0] == 0xF4 ? 0x8F : 0xBF;
    for (size_t i = 1; i < length && i < size; i++) {
        if (b[i] < low || b[i] > high) return 0;
        low = 0x80;
        high = 0xBF;
    }
    return length;
}

size_t utf8_valid_size(Slice text) {
    size_t at = 0;
    for (size_t length; at < text.size; at += length) {
        length = utf8_length(text.at + at, text.size - at);
        if (length == 0 || length > text.size - at) break;
    }
    return at;
}

bool is_utf8(const char *text) {
    return text[utf8_valid_size((Slice){text, strlen(text)})] == 0;
}

size_t utf8_write(uint32_t code, char *out) {
    int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    out[0] = (char)((trailing ? 0xFF80U >> trailing : 0) | code >> 6 * trailing);
    for (int i = 1; i <= trailing; i++) out[i] = (char)(0x80 | (code >> 6 * (trailing - i) & 0x3F));
    return trailing + 1;
}

static bool is_control(const unsigned char *b) {
    if (b[0] == '\n' || b[0] == '\t') return false;
    return b[0] < 0x20 || b[0] == 0x7F || (b[0] == 0xC2 && b[1] < 0xA0);
}

size_t write_escaped(FILE *out, const char *bytes, size_t size, bool more) {
    size_t at = 0;
    while (at < size) {
        const unsigned char *character = (const unsigned char *)bytes + at;
        size_t left = size - at;
        size_t length = utf8_length(bytes + at, left);
        if (more && (length > left || (left == 1 && character[0] == '\r'))) break;
        if (left > 1 && character[0] == '\r' && character[1] == '\n') {
            at++;  // a Windows line end is shown as a line end
        } else if (length == 0 || length > left || is_control(character)) {
            fprintf(out, "\\x%02x", character[0]);
            at++;
        } else {
            fwrite(character, 1, length, out);
            at += length;
        }
    }
    return at;
}

void print_shell_word(FILE *out, const char *text) {
    static const char plain[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-+=.,/:@%";
    const char *quote = text[strspn(text, plain)] ? "'" : "";
    fprintf(out, "%s%s", quote, *text == '-' ? "./" : "");  // or it would be taken for an option
    for (size_t length;; text += length + 1) {
        length = strcspn(text, "'");
        write_escaped(out, text, length, false);
        if (!text[length]) break;
        fputs("'\\''", out);
    }
    fputs(quote, out);
}
