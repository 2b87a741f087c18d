// Byte-pair encoding starts with a token for each byte, and again and again makes a new token of the pair
// that is most often side by side (Sennrich et al., arXiv 1508.07909). No pair crosses from word to word, so
// each different word is kept once, with its count. Each pair lists its places, so a merge visits only those.

#include "moe/files/bpe_tables.h"
#include "moe/files/json.h"
#include "moe/files/tokenizer.h"

#define END_OF_TEXT "<|endoftext|>"

// These bound the time, whatever the text. A longer word, such as a genome, counts as several.
enum { MOST_WORDS = 1 << 18, MOST_SYMBOLS = 1 << 21, LONGEST_WORD = 256 };

// A word is a linked list of these. `pair` is that of this symbol and the next, or NONE.
typedef struct {
    int32_t id, previous, next, pair, word_count;
} Symbol;

typedef struct {
    int32_t left, right, count;
    int32_t first, last;  // of a linked list of Places, from left to right
} Pair;

typedef struct {
    int32_t symbol, next;
} Place;

typedef struct {
    Symbol *symbols;
    Pair *pairs;
    Place *places;
    int32_t symbol_count, pair_count, place_count;
    // A new pair always has the newest token in it, so its other token is enough to look it up by.
    int32_t (*pair_with)[2];  // [the other token][whether that is on the right]
} Learner;

// ----------------------------------------------------------------------------------------------------------
// Words

typedef struct {
    Bpe different;  // a vocabulary with a token for each
    int32_t *counts, count, bytes;
} Words;

// Returns false once there is no room for another.
static bool add_word(Words *w, Slice word) {
    int32_t id = find_spelling(&w->different, word, w->count);
    if (id == w->count) {
        w->different.tokens[w->count++].spelling = word;
        w->bytes += (int32_t)word.size;
    }
    w->counts[id]++;
    return w->count < MOST_WORDS && w->bytes < MOST_SYMBOLS;
}

static bool add_text(Words *w, Slice text) {
    for (size_t at = 0; at < text.size;) {
        const char *mark = memmem(text.at + at, text.size - at, END_OF_TEXT, strlen(END_OF_TEXT));
        for (size_t end = mark ? (size_t)(mark - text.at) : text.size; at < end;) {
            Slice word = {text.at + at, bpe_split_gpt2(slice(text, at, end))};
            for (size_t i = 0; i < word.size; i += LONGEST_WORD) {
                if (!add_word(w, slice(word, i, MIN(i + LONGEST_WORD, word.size)))) return false;
            }
            at += word.size;
        }
        at += strlen(END_OF_TEXT);
    }
    return true;
}

static Words count_words(Slice sample) {
    size_t most = MIN(sample.size, MOST_WORDS);
    Words w = {.different = {.vocab = table_for(most), .tokens = allocate(most, sizeof(Token))},
               .counts = allocate(most, sizeof(int32_t))};
    for (size_t at = 0, valid = 0; at < sample.size; at += valid + 1) {
        valid = utf8_valid_size(slice(sample, at, sample.size));
        if (!add_text(&w, slice(sample, at, at + valid))) break;
    }
    return w;
}

// ----------------------------------------------------------------------------------------------------------
// Merges

static int32_t new_pair(Learner *l, int32_t left, int32_t right) {
    l->pairs[l->pair_count] = (Pair){left, right, .first = NONE};
    return l->pair_count++;
}

// Moves a symbol from the pair that it was in to another. Its old Place stays behind, out of date.
static void set_pair(Learner *l, int32_t symbol, int32_t pair) {
    Symbol *s = &l->symbols[symbol];
    if (s->pair != NONE) l->pairs[s->pair].count -= s->word_count;
    s->pair = pair;
    if (pair == NONE) return;
    Pair *p = &l->pairs[pair];
    p->count += s->word_count;
    l->places[l->place_count] = (Place){symbol, NONE};
    *(p->first == NONE ? &p->first : &l->places[p->last].next) = l->place_count;
    p->last = l->place_count++;
}

// Each symbol starts with one Place, and a merge that removes it adds at most two, and two pairs.
static Learner start_from_bytes(Slice sample, int tokens) {
    Words w = count_words(sample);
    Learner l = {.symbols = allocate(w.bytes, sizeof(Symbol)),
                 .pairs = allocate(256 * 256 + 2 * w.bytes, sizeof(Pair)),
                 .places = allocate(w.bytes, 3 * sizeof(Place)),
                 .pair_with = allocate(tokens, sizeof *l.pair_with)};
    for (int i = 0; i < 256 * 256; i++) new_pair(&l, i / 256, i % 256);
    for (int word = 0; word < w.count; word++) {
        Slice text = w.different.tokens[word].spelling;
        const uint8_t *bytes = (const uint8_t *)text.at;
        for (size_t i = 0; i < text.size; i++) {
            int32_t at = l.symbol_count++, next = i + 1 < text.size ? at + 1 : NONE;
            l.symbols[at] = (Symbol){bytes[i], i ? at - 1 : NONE, next, NONE, w.counts[word]};
            if (next != NONE) set_pair(&l, at, 256 * bytes[i] + bytes[i + 1]);
        }
    }
    free(w.different.vocab.slots);
    free(w.different.tokens);
    free(w.counts);
    return l;
}

// The pair of a symbol and the next, of which one is the newest token.
static int32_t pair_at(Learner *l, const Symbol *s, int32_t newest) {
    if (s->next == NONE) return NONE;
    int32_t left = s->id, right = l->symbols[s->next].id;
    int32_t *pair = left == newest ? &l->pair_with[right][1] : &l->pair_with[left][0];
    if (l->pairs[*pair].left != left || l->pairs[*pair].right != right) *pair = new_pair(l, left, right);
    return *pair;
}

static void merge(Learner *l, int32_t pair, int32_t id) {
    for (int32_t place = l->pairs[pair].first; place != NONE; place = l->places[place].next) {
        int32_t at = l->places[place].symbol;
        Symbol *s = &l->symbols[at];
        if (s->pair != pair) continue;
        set_pair(l, s->next, NONE);
        s->id = id;
        s->next = l->symbols[s->next].next;
        if (s->next != NONE) l->symbols[s->next].previous = at;
        if (s->previous != NONE) set_pair(l, s->previous, pair_at(l, &l->symbols[s->previous], id));
        set_pair(l, at, pair_at(l, s, id));
    }
}

// In the heap, the commonest pair comes first, and of equal ones the oldest.
static uint64_t priority(const Learner *l, int32_t pair) {
    return (uint64_t)(INT32_MAX - l->pairs[pair].count) << 32 | pair;
}

// Token 256 + i is made of merges[i]. Returns how many there are.
static int learn_merges(Slice sample, Pair *merges, int most) {
    Learner l = start_from_bytes(sample, 256 + most);
    Heap heap = {0};
    int count = 0;
    for (int32_t offered = 0; count < most;) {
        for (; offered < l.pair_count; offered++) heap_push(&heap, priority(&l, offered));
        if (heap.count == 0) break;
        uint64_t best = heap_pop(&heap);
        int32_t pair = (int32_t)(uint32_t)best;
        if (l.pairs[pair].count == 0) continue;
        if (best == priority(&l, pair)) {
            merges[count] = l.pairs[pair];
            merge(&l, pair, 256 + count++);
        } else {  // its count has fallen since it went in
            heap_push(&heap, priority(&l, pair));
        }
    }
    void *parts[] = {l.symbols, l.pairs, l.places, l.pair_with, heap.entries};
    for (size_t i = 0; i < COUNT_OF(parts); i++) free(parts[i]);
    return count;
}

// ----------------------------------------------------------------------------------------------------------
// The tokenizer

static void add_token(Tokenizer *t, Slice left, Slice right) {
    char *start = t->bytes + t->offsets[t->count];
    memcpy(start, left.at, left.size);
    memcpy(start + left.size, right.at, right.size);
    t->offsets[t->count + 1] = t->offsets[t->count] + (int32_t)(left.size + right.size);
    t->count++;
}

static void write_token(FILE *out, const char *before, const Tokenizer *t, int32_t id) {
    char spelling[2 * LONGEST_WORD + 1];
    spelling[spell_bytes(token_text(t, id), spelling).size] = 0;
    fputs(before, out);
    json_write_string(out, spelling);
}

// Hugging Face's tokenizer.json, with GPT-2's settings.
static void write_json(Tokenizer *t, const Pair *merges, int merge_count) {
    const char *byte_level =
        "{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"trim_offsets\":true,\"use_regex\":true}";
    FILE *out = open_string(&t->json, &t->json_size);
    fprintf(out,
            "{\"version\":\"1.0\",\"added_tokens\":[{\"id\":%d,\"content\":\"" END_OF_TEXT
            "\",\"single_word\":false,\"lstrip\":false,\"rstrip\":false,\"normalized\":false,"
            "\"special\":true}],\"pre_tokenizer\":%s,\"decoder\":%s,\"model\":{\"type\":\"BPE\",\"vocab\":{",
            t->count - 1, byte_level, byte_level);
    for (int id = 0; id < t->count; id++) {
        write_token(out, id ? "," : "", t, id);
        fprintf(out, ":%d", id);
    }
    fputs("},\"merges\":[", out);
    for (int i = 0; i < merge_count; i++) {
        write_token(out, i ? ",[" : "[", t, merges[i].left);
        write_token(out, ",", t, merges[i].right);
        fputc(']', out);
    }
    fputs("]}}", out);
    close_string(out);
}

Tokenizer bpe_learn(Slice sample, int count) {
    Pair *merges = allocate(count, sizeof(Pair));
    int merge_count = learn_merges(sample, merges, count - 257);
    Tokenizer t = tokenizer_of_bytes();
    t.kind = TABLE_TOKENIZER;
    t.path = format("--train-bpe");
    t.offsets = reallocate(t.offsets, count + 1, sizeof(int32_t));
    t.bytes = reallocate(t.bytes, 257 + merge_count, LONGEST_WORD);
    for (const Pair *p = merges; p < merges + merge_count; p++) {
        add_token(&t, token_text(&t, p->left), token_text(&t, p->right));
    }
    add_token(&t, (Slice){END_OF_TEXT, strlen(END_OF_TEXT)}, (Slice){"", 0});
    write_json(&t, merges, merge_count);
    free(merges);
    return t;
}
