// A tokenizer as bpe_load.c builds it and bpe.c uses it, and the parts that bpe_learn.c shares with them.
#pragma once

#include "moe/base/random.h"
#include "moe/files/bpe.h"

#define SPACE_MARK "\xe2\x96\x81"  // ▁, which SentencePiece writes for a space

enum { NONE = -1, MARK_SIZE = sizeof SPACE_MARK - 1, MOST_IN_TEMPLATE = 16, KNOWN_WORDS = 1 << 15 };

// A hash table from two numbers to two numbers.
typedef struct {
    uint64_t key;  // 0 in an empty slot
    int32_t a, b;
} Slot;

typedef struct {
    Slot *slots;
    size_t mask;
    uint64_t seed;  // differs from run to run, so that no file can be made to collide
} Table;

typedef struct {
    Slice spelling;
    uint8_t head, tail;   // the last byte of its first character, and of its last
    bool lstrip, rstrip;  // an added token that swallows the white space on that side
} Token;

typedef struct {
    int32_t ids[8];
    char bytes[30];
    uint8_t size, count;  // of the bytes and of the ids
} KnownWord;

// The added tokens, as a trie: (node, byte) gives the next node, and the token that ends there or NONE.
typedef struct {
    Table edges;
    int32_t nodes;
    bool starts[256];
} Trie;

typedef struct {
    int32_t ids[MOST_IN_TEMPLATE];
    int count, text_at;  // the text goes before ids[text_at]
} Template;

// The ways to split text before merging.
typedef enum { UNSPLIT, GPT2, LLAMA3, QWEN, DIGITS, NUMBERS, BEFORE_MARKS } Split;

struct Bpe {
    BpeFile file;
    char *strings;  // the spellings point into this
    Token *tokens;
    Table vocab;   // a spelling's hash gives the id
    Table merges;  // (left, right) gives the rank and the merged id
    // Whether any merge joins a token that ends with one character to a token that starts with another.
    // Where none does, a word can be cut without changing the result. Llama 2's one word is the whole text.
    bool joins[256][256];        // [tail][head]
    int32_t unk, byte_ids[256];  // for characters that are not tokens; or NONE
    bool fuse_unk;
    bool ignore_merges;  // a word that is a token becomes that token
    KnownWord *known;

    Trie raw, normalized;  // added tokens that are looked for before the normalizer, and after it
    bool nfc, prepend_mark, mark_spaces;
    enum { NO_METASPACE, NEVER, FIRST, ALWAYS } metaspace;  // which stretches of text get a ▁ in front
    Split outer, inner;                                     // the second splits the pieces of the first
    bool byte_level, prefix_space;
    Template template;
};

// Replaces `text` with its normal form. Returns what to free.
char *bpe_normalize(const Bpe *b, Slice *text);
// The size of a text's first word, by GPT-2's pattern.
size_t bpe_split_gpt2(Slice text);

// A byte-level vocabulary is spelled with a visible character for each byte. A visible Latin-1 byte stands
// for itself, and the others are numbered from U+0100, so a space is Ġ. `out` needs twice the room.
static inline Slice spell_bytes(Slice bytes, char *out) {
    size_t size = 0;
    for (size_t i = 0; i < bytes.size; i++) {
        int byte = (unsigned char)bytes.at[i], spare = NONE;
        if (byte <= ' ') spare = byte;
        if (byte >= 0x7F && byte <= 0xA0) spare = ' ' + 1 + byte - 0x7F;
        if (byte == 0xAD) spare = 67;  // the soft hyphen is the last of them
        size += utf8_write(spare == NONE ? byte : 0x100 + spare, out + size);
    }
    return (Slice){out, size};
}

// ----------------------------------------------------------------------------------------------------------
// Look-ups

static inline Table table_for(size_t count) {
    size_t size = 2;
    while (size < 2 * count) size *= 2;
    return (Table){allocate(size, sizeof(Slot)), size - 1, hash((uint64_t)(seconds_now() * 1e9), count)};
}

static inline uint64_t stir(uint64_t x) {
    __uint128_t product = (__uint128_t)x * 0x9E3779B97F4A7C15;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

// The slot that holds this pair, or else the empty one where it belongs, which `claim` takes.
static inline Slot *find_pair(const Table *t, uint32_t left, uint32_t right, bool claim) {
    uint64_t key = (uint64_t)(left + 1) << 32 | right;
    size_t i = stir(stir(key ^ t->seed)) & t->mask;
    while (t->slots[i].key && t->slots[i].key != key) i = (i + 1) & t->mask;
    if (claim) t->slots[i].key = key;
    return &t->slots[i];
}

static inline bool starts_with(Slice text, const char *prefix, size_t size) {
    return text.size >= size && memcmp(text.at, prefix, size) == 0;
}

// The token with this spelling. If there is none, `new_id` becomes it, unless that is NONE.
static inline int32_t find_spelling(const Bpe *b, Slice text, int32_t new_id) {
    uint64_t key = b->vocab.seed;
    for (size_t i = 0; i < text.size; i++) key = stir(key + (unsigned char)text.at[i]);
    Slot *slot = NULL;
    for (size_t i = key; (slot = &b->vocab.slots[i & b->vocab.mask])->key; i++) {
        if (slot->key != (key | 1)) continue;
        Slice found = b->tokens[slot->a].spelling;
        if (found.size == text.size && starts_with(found, text.at, text.size)) return slot->a;
    }
    if (new_id != NONE) *slot = (Slot){key | 1, new_id, 0};
    return new_id;
}

// ----------------------------------------------------------------------------------------------------------
// A binary heap, from which the smallest entry comes first

typedef struct {
    uint64_t *entries;
    size_t count, room;
} Heap;

static inline void heap_push(Heap *h, uint64_t entry) {
    uint64_t *heap = h->entries = with_room(h->entries, &h->room, h->count + 1, sizeof entry);
    size_t i = h->count++;
    for (; i > 0 && heap[(i - 1) / 2] > entry; i = (i - 1) / 2) heap[i] = heap[(i - 1) / 2];
    heap[i] = entry;
}

static inline uint64_t heap_pop(Heap *h) {
    uint64_t *heap = h->entries, best = heap[0], last = heap[--h->count];
    size_t i = 0;
    for (size_t child = 1; child < h->count; i = child, child = 2 * i + 1) {
        child += heap[child + 1] < heap[child];  // `last` still lies just past the end
        if (last <= heap[child]) break;
        heap[i] = heap[child];
    }
    heap[i] = last;
    return best;
}
