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

typedef struct {
    uint32_t first, last;     // its two parts, or 0. The first may have parts too
    uint32_t child, sibling;  // a linked list of the characters that it can become the first part of
} Character;

static Character *characters;  // [CODES], of which few pages are ever touched
static const uint8_t *mark_ranks;

static void add_pairs(const Pairs *rows, size_t count, bool composes) {
    for (const Pairs *row = rows; row < rows + count; row++) {
        for (const uint32_t *pair = row->text; *pair; pair += pair[2] ? 3 : 2) {
            characters[pair[1]].first = pair[0];
            characters[pair[1]].last = row->last;
            if (!composes) continue;
            characters[pair[1]].sibling = characters[pair[0]].child;
            characters[pair[0]].child = pair[1];
        }
    }
}

static void add_ideographs(uint32_t code, const uint32_t *meant) {
    for (; *meant; meant++, code++) characters[code].first = *meant == code ? 0 : *meant;
}

static void build_tables(void) {
    mark_ranks = table_of(mark_runs, COUNT_OF(mark_runs));
    characters = allocate(CODES, sizeof(Character));
    add_pairs(compositions, COUNT_OF(compositions), true);
    add_pairs(exclusions, COUNT_OF(exclusions), false);
    add_ideographs(0xF900, ideographs);
    add_ideographs(0x2F800, more_ideographs);
}

static int canonical_order(const void *left, const void *right) {
    const Part *a = left, *b = right;
    return a->rank != b->rank ? a->rank - b->rank : a->place < b->place ? -1 : 1;
}

// Appends a character's parts, and returns the new count. A Hangul syllable would only come together again.
// NOLINTNEXTLINE(misc-no-recursion): MOST_PARTS bounds it
static size_t decompose(uint32_t code, Part *parts, size_t count) {
    const Character *c = &characters[code];
    if (!c->first) {
        parts[count] = (Part){code, mark_ranks[code], count};
        return count + 1;
    }
    count = decompose(c->first, parts, count);
    return c->last ? decompose(c->last, parts, count) : count;
}

// The one character that these two make, or 0.
static uint32_t compose(uint32_t a, uint32_t b) {
    // Hangul: one of 19 consonants and one of 21 vowels make a syllable, which may take one of 27 endings.
    if (a - 0x1100 < 19 && b - 0x1161 < 21) return 0xAC00 + ((a - 0x1100) * 21 + b - 0x1161) * 28;
    if (a - 0xAC00 < 19 * 21 * 28 && (a - 0xAC00) % 28 == 0 && b - 0x11A8 < 27) return a + b - 0x11A7;
    uint32_t whole = characters[a].child;
    while (whole && characters[whole].last != b) whole = characters[whole].sibling;
    return whole;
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
    if (!characters) build_tables();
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
