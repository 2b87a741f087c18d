#include "moe/base/unicode.h"

#include "moe/base/unicode_tables.h"

enum { CODES = 0x110000 };

// Spreads runs out into a table with a byte for every character.
static uint8_t *table_of(const uint32_t runs[][3], size_t count) {
    uint8_t *table = allocate(CODES, 1);
    for (size_t i = 0; i < count; i++) memset(table + runs[i][0], (int)runs[i][2], runs[i][1]);
    return table;
}

int unicode_class(uint32_t code) {
    static const uint8_t *classes;
    if (!classes) classes = table_of(class_runs, COUNT_OF(class_runs));
    return classes[code];
}

// ----------------------------------------------------------------------------------------------------------
// NFC takes characters apart, sorts each one's combining marks, and puts together what it can.

enum { FIRST_MARK = 0x300, MOST_PARTS = 4 };

typedef struct {
    uint32_t code;
    int rank;      // 0 unless it is a combining mark
    size_t place;  // keeps equal marks in their order
} Part;

static const uint8_t *mark_ranks;

static int by_code(const void *code, const void *row) {
    return (int)*(const uint32_t *)code - (int)*(const uint32_t *)row;
}

static int by_parts(const void *key, const void *row) {
    const uint32_t *a = key, *b = decompositions[*(const uint16_t *)row] + 1;
    return a[0] != b[0] ? (int)a[0] - (int)b[0] : (int)a[1] - (int)b[1];
}

static int canonical_order(const void *left, const void *right) {
    const Part *a = left, *b = right;
    return a->rank != b->rank ? a->rank - b->rank : a->place < b->place ? -1 : 1;
}

// Appends a character's parts, and returns the new count. A Hangul syllable would only come together again.
static size_t decompose(uint32_t code, Part *parts, size_t count) {
    if (code - 0xF900 < COUNT_OF(ideographs)) code = ideographs[code - 0xF900];
    if (code - 0x2F800 < COUNT_OF(more_ideographs)) code = more_ideographs[code - 0x2F800];
    uint32_t reversed[MOST_PARTS];
    int found = 0;
    const uint32_t *row = NULL;
    while (
        (row = bsearch(&code, decompositions, COUNT_OF(decompositions), sizeof *decompositions, by_code))) {
        if (row[2]) reversed[found++] = row[2];
        code = row[1];
    }
    for (reversed[found++] = code; found-- > 0; count++) {
        parts[count] = (Part){reversed[found], mark_ranks[reversed[found]], count};
    }
    return count;
}

// The one character that these two make, or 0.
static uint32_t compose(uint32_t a, uint32_t b) {
    // Hangul: one of 19 consonants and one of 21 vowels make a syllable, which may take one of 27 endings.
    if (a - 0x1100 < 19 && b - 0x1161 < 21) return 0xAC00 + ((a - 0x1100) * 21 + b - 0x1161) * 28;
    if (a - 0xAC00 < 19 * 21 * 28 && (a - 0xAC00) % 28 == 0 && b - 0x11A8 < 27) return a + b - 0x11A7;
    const uint16_t *row =
        bsearch((uint32_t[]){a, b}, compositions, COUNT_OF(compositions), sizeof *compositions, by_parts);
    return row ? decompositions[*row][0] : 0;
}

static size_t write_composed(Part *parts, size_t count, char *out) {
    for (size_t first = 0, end = 0; first < count; first = ++end) {
        while (end < count && parts[end].rank) end++;
        if (end - first > 1) qsort(parts + first, end - first, sizeof(Part), canonical_order);
    }
    size_t kept = 0, size = 0;
    Part *base = NULL;
    for (size_t i = 0; i < count; i++) {
        // A part reaches its base only past marks that sort before it.
        bool reaches = base && (base == &parts[kept - 1] || parts[kept - 1].rank < parts[i].rank);
        uint32_t whole = reaches ? compose(base->code, parts[i].code) : 0;
        if (whole) {
            base->code = whole;
        } else {
            if (parts[i].rank == 0) base = &parts[kept];
            parts[kept++] = parts[i];
        }
    }
    for (size_t i = 0; i < kept; i++) size += utf8_write(parts[i].code, out + size);
    return size;
}

size_t unicode_nfc(Slice text, char *out) {
    if (!mark_ranks) mark_ranks = table_of(mark_runs, COUNT_OF(mark_runs));
    Part *parts = NULL;
    size_t size = 0, count = 0, room = 0;
    for (size_t at = 0; at < text.size;) {
        uint32_t code = utf8_read(text.at, &at);
        if (code < FIRST_MARK) {  // nothing joins across the start of such a character
            size += count ? write_composed(parts, count, out + size) : 0;
            count = 0;
            if (code < 0x80 && (at == text.size || (unsigned char)text.at[at] < 0x80)) {
                out[size++] = (char)code;
                continue;
            }
        }
        parts = with_room(parts, &room, count + MOST_PARTS, sizeof(Part));
        count = decompose(code, parts, count);
    }
    size += write_composed(parts, count, out + size);
    free(parts);
    return size;
}
