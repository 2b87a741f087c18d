// A text goes through five stages. With Llama 3's tokenizer:
//
//   added tokens   "It's unheard<|eot_id|>"    ->  "It's unheard", and the id of <|eot_id|>
//   normalizer     nothing here. Qwen's is NFC, and Llama 2's turns each space into ▁ and puts one in front
//   pre-split      "It's unheard"              ->  the words "It", "'s", " unheard"
//   merges         Ġ u n h e a r d             ->  fewer and longer tokens, the best-ranked pair first
//   template       puts <|begin_of_text|> in front
//
// The stages are below in reverse, so read upwards from bpe_encode.

#include "moe/base/unicode.h"
#include "moe/files/bpe_tables.h"

// ----------------------------------------------------------------------------------------------------------
// Merges

enum { LONGEST_RUN = 1 << 26 };  // symbols that no cut divides, at about 40 bytes each

// A word is a linked list of these. `rank` and `merged` are those of merging it with the next.
typedef struct {
    int32_t id, previous, next, rank, merged;
} Symbol;

typedef struct {
    Bpe *bpe;
    const char *source;
    Tokens out;
    Symbol *symbols;
    Heap heap;  // of rank << 32 | place, so the best merge comes first, and of equal ones the leftmost
    char *spelling;
    size_t symbol_count, out_room, symbol_room, spelling_room;
} Encoder;

static void emit(Encoder *e, int32_t id) {
    e->out.ids = with_room(e->out.ids, &e->out_room, e->out.count + 1, sizeof(int32_t));
    e->out.ids[e->out.count++] = id;
}

static void offer_pair(Encoder *e, int32_t place) {
    Symbol *s = &e->symbols[place];
    s->rank = NONE;
    if (s->next == NONE) return;
    const Slot *merge = find_pair(&e->bpe->merges, s->id, e->symbols[s->next].id, false);
    if (!merge->key) return;
    s->rank = merge->a;
    s->merged = merge->b;
    heap_push(&e->heap, (uint64_t)s->rank << 32 | place);
}

// Merges the waiting symbols as far as they go, and emits what is left.
static void merge_symbols(Encoder *e) {
    if (e->symbol_count == 0) return;
    Symbol *symbols = e->symbols;
    symbols[e->symbol_count - 1].next = NONE;
    for (size_t i = 0; i < e->symbol_count; i++) offer_pair(e, (int32_t)i);
    while (e->heap.count) {
        uint64_t best = heap_pop(&e->heap);
        int32_t place = (int32_t)(uint32_t)best;
        Symbol *s = &symbols[place];
        if (s->rank != (int32_t)(best >> 32)) continue;  // one of the two has merged elsewhere since
        symbols[s->next].rank = NONE;
        s->id = s->merged;
        s->next = symbols[s->next].next;
        if (s->next != NONE) symbols[s->next].previous = place;
        if (s->previous != NONE) offer_pair(e, s->previous);
        offer_pair(e, place);
    }
    for (int32_t i = 0; i != NONE; i = symbols[i].next) emit(e, symbols[i].id);
    e->symbol_count = 0;
}

static void add_symbol(Encoder *e, int32_t id) {
    const Bpe *b = e->bpe;
    if (e->symbol_count &&
        !b->joins[b->tokens[e->symbols[e->symbol_count - 1].id].tail][b->tokens[id].head]) {
        merge_symbols(e);
    }
    if (e->symbol_count == LONGEST_RUN) fail("%s: has a word of over %d characters", e->source, LONGEST_RUN);
    int32_t place = (int32_t)e->symbol_count++;
    e->symbols = with_room(e->symbols, &e->symbol_room, e->symbol_count, sizeof(Symbol));
    e->symbols[place] = (Symbol){.id = id, .previous = place - 1, .next = place + 1};
}

static bool add_fallback_bytes(Encoder *e, Slice character) {
    for (size_t i = 0; i < character.size; i++) {
        if (e->bpe->byte_ids[(unsigned char)character.at[i]] == NONE) return false;
    }
    for (size_t i = 0; i < character.size; i++)
        add_symbol(e, e->bpe->byte_ids[(unsigned char)character.at[i]]);
    return true;
}

static void encode_new_word(Encoder *e, Slice word) {
    const Bpe *b = e->bpe;
    if (b->byte_level) {
        e->spelling = with_room(e->spelling, &e->spelling_room, 2 * word.size, 1);
        word = spell_bytes(word, e->spelling);
    }
    int32_t whole = b->ignore_merges ? find_spelling(b, word, NONE) : NONE;
    if (whole != NONE) {
        emit(e, whole);
        return;
    }
    // A character starts as its token, or else its bytes' tokens, or else <unk>, or else nothing.
    bool unk_waits = false;
    for (size_t at = 0, end = 0; at < word.size; at = end) {
        utf8_read(word.at, &end);
        int32_t id = find_spelling(b, slice(word, at, end), NONE);
        if (id == NONE && add_fallback_bytes(e, slice(word, at, end))) continue;
        if (unk_waits && (id != NONE || !b->fuse_unk)) add_symbol(e, b->unk);
        unk_waits = id == NONE && b->unk != NONE;
        if (id != NONE) add_symbol(e, id);
    }
    if (unk_waits) add_symbol(e, b->unk);
    merge_symbols(e);
}

// Most words of a text have come before, so short ones are remembered, until another takes their place.
static void encode_word(Encoder *e, Slice word) {
    uint64_t key = 0;
    for (size_t i = 0; i < word.size; i++) key = key * 257 + (unsigned char)word.at[i];
    KnownWord *known = &e->bpe->known[stir(key) % KNOWN_WORDS];
    if (known->size == word.size && starts_with(word, known->bytes, word.size)) {
        for (int i = 0; i < known->count; i++) emit(e, known->ids[i]);
        return;
    }
    size_t before = e->out.count;
    encode_new_word(e, word);
    size_t count = e->out.count - before;
    if (word.size > sizeof known->bytes || count == 0 || count > COUNT_OF(known->ids)) return;
    *known = (KnownWord){.size = word.size, .count = count};
    memcpy(known->bytes, word.at, word.size);
    memcpy(known->ids, e->out.ids + before, count * sizeof(int32_t));
}

// ----------------------------------------------------------------------------------------------------------
// The pre-split. Nearly all tokenizers use one of three patterns, so each is a function, and not a regex.

enum { OTHER = 0, ANY_CLASS = LETTER | NUMBER | SPACE };

static int class_at(Slice text, size_t at) {
    return at < text.size ? unicode_class(utf8_read(text.at, &at)) & ANY_CLASS : NONE;
}

// Passes up to `most` characters whose class, under this mask, is `class`.
static size_t skip(Slice text, size_t at, int mask, int class, size_t most) {
    for (size_t next = at; at < text.size && most > 0; at = next, most--) {
        if ((unicode_class(utf8_read(text.at, &next)) & mask) != class) break;
    }
    return at;
}

static size_t skip_class(Slice text, size_t at, int class) {
    return skip(text, at, ANY_CLASS, class, SIZE_MAX);
}

static size_t previous_character(Slice text, size_t at) {
    for (at--; (text.at[at] & 0xC0) == 0x80;) at--;
    return at;
}

static bool is_line_end(char c) {
    return c == '\r' || c == '\n';
}

// 's|'t|'re|'ve|'m|'ll|'d, or 0. When case is ignored, the long s counts too.
static size_t contraction(Slice text, bool any_case) {
    if (text.size < 2 || text.at[0] != '\'') return 0;
    if (any_case && starts_with(text, "'\xc5\xbf", 3)) return 3;
    int lower = any_case ? 0x20 : 0, a = text.at[1] | lower, b = text.size > 2 ? text.at[2] | lower : 0;
    if (a == 's' || a == 't' || a == 'm' || a == 'd') return 2;
    return ((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l') ? 3 : 0;
}

// \s+(?!\S)|\s+ for the white space up to `end`: its last character is left for the next word.
static size_t spaces(Slice text, size_t end) {
    size_t last = previous_character(text, end);
    return end < text.size && last > 0 ? last : end;
}

// 's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
size_t bpe_split_gpt2(Slice text) {
    size_t size = contraction(text, false), start = text.at[0] == ' ' && text.size > 1;
    if (size) return size;
    int class = class_at(text, start);
    size = skip_class(text, start, class);
    return class == SPACE ? spaces(text, size) : size;
}

// (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|
// \s+(?!\S)|\s+, in which Qwen has one digit for three.
static size_t split_llama3(Slice text, size_t most_digits) {
    size_t end = contraction(text, true), second = 0;
    if (end) return end;
    int class = unicode_class(utf8_read(text.at, &second)) & ANY_CLASS;
    if (class == NUMBER) return skip(text, 0, ANY_CLASS, NUMBER, most_digits);
    int next = class_at(text, second);
    if (class == LETTER || (next == LETTER && !is_line_end(text.at[0])))
        return skip_class(text, second, LETTER);
    if (class == OTHER || (next == OTHER && text.at[0] == ' ')) {
        for (end = skip_class(text, second, OTHER); end < text.size && is_line_end(text.at[end]);) end++;
        return end;
    }
    end = skip_class(text, second, SPACE);
    for (size_t at = end; at > 0; at--) {
        if (is_line_end(text.at[at - 1])) return at;
    }
    return spaces(text, end);
}

static size_t split_digits(Slice text, size_t most) {
    size_t end = skip(text, 0, NUMERAL, NUMERAL, most);
    return end ? end : skip(text, 0, NUMERAL, 0, SIZE_MAX);
}

static size_t split_before_marks(Slice text) {
    size_t end = 1;
    while (end < text.size && !starts_with(slice(text, end, text.size), SPACE_MARK, MARK_SIZE)) end++;
    return end;
}

static Slice take_piece(Slice *text, Split split) {
    size_t size = text->size;
    if (split == GPT2) size = bpe_split_gpt2(*text);
    if (split == LLAMA3 || split == QWEN) size = split_llama3(*text, split == QWEN ? 1 : 3);
    if (split == DIGITS || split == NUMBERS) size = split_digits(*text, split == DIGITS ? 1 : SIZE_MAX);
    if (split == BEFORE_MARKS) size = split_before_marks(*text);
    Slice piece = slice(*text, 0, size);
    *text = slice(*text, size, text->size);
    return piece;
}

// Replaces `text` with a copy that has a prefix, and perhaps ▁ for each space. Returns the copy, to free.
static char *rewrite(Slice *text, const char *prefix, bool mark_spaces) {
    char *copy = allocate(strlen(prefix) + text->size * (mark_spaces ? MARK_SIZE : 1) + 1, 1);
    char *end = stpcpy(copy, prefix);
    for (size_t i = 0; i < text->size; i++) {
        if (mark_spaces && text->at[i] == ' ') {
            end = stpcpy(end, SPACE_MARK);
        } else {
            *end++ = text->at[i];
        }
    }
    *text = (Slice){copy, end - copy};
    return copy;
}

// A stretch of normalized text with no added token in it. `first` says that nothing at all comes before it.
static void encode_words(Encoder *e, Slice text, bool first) {
    const Bpe *b = e->bpe;
    char *marked = NULL;
    if (b->metaspace) {
        bool has_mark = text.at[0] == ' ' || starts_with(text, SPACE_MARK, MARK_SIZE);
        bool wants_mark = b->metaspace == ALWAYS || (b->metaspace == FIRST && first);
        marked = rewrite(&text, wants_mark && !has_mark ? SPACE_MARK : "", true);
    }
    while (text.size) {
        Slice piece = take_piece(&text, b->outer);
        char *spaced = b->prefix_space && piece.at[0] != ' ' ? rewrite(&piece, " ", false) : NULL;
        while (piece.size) encode_word(e, take_piece(&piece, b->inner));
        free(spaced);
    }
    free(marked);
}

// ----------------------------------------------------------------------------------------------------------
// The normalizer and the added tokens

char *bpe_normalize(const Bpe *b, Slice *text) {
    char *composed = b->nfc ? allocate(text->size, 3) : NULL;
    if (composed) *text = (Slice){composed, unicode_nfc(*text, composed)};
    if (!b->prepend_mark && !b->mark_spaces) return composed;
    char *marked = rewrite(text, b->prepend_mark ? SPACE_MARK : "", b->mark_spaces);
    free(composed);
    return marked;
}

// The longest added token that starts at text[at], and its end; or NONE.
static int32_t match_added(const Trie *trie, Slice text, size_t at, size_t *end) {
    int32_t id = NONE;
    for (int32_t node = 0; at < text.size;) {
        const Slot *edge = find_pair(&trie->edges, node, (unsigned char)text.at[at++], false);
        if (!edge->key) break;
        node = edge->a;
        if (edge->b == NONE) continue;
        id = edge->b;
        *end = at;
    }
    return id;
}

typedef void Stage(Encoder *e, Slice text, bool first);

// Emits the added tokens in a text, and hands each stretch between them to the next stage.
static void split_added(Encoder *e, const Trie *trie, Slice text, bool first, Stage *next) {
    size_t done = 0, spaces_end = 0;
    for (size_t at = 0, end = 0; at < text.size; at = end) {
        end = at + 1;
        int32_t id = trie->starts[(unsigned char)text.at[at]] ? match_added(trie, text, at, &end) : NONE;
        if (id == NONE) continue;
        const Token *token = &e->bpe->tokens[id];
        while (token->lstrip && at > done && class_at(text, previous_character(text, at)) == SPACE) {
            at = previous_character(text, at);
        }
        if (done < at) next(e, slice(text, done, at), first && done == 0);
        emit(e, id);
        if (token->rstrip) spaces_end = skip_class(text, MAX(end, spaces_end), SPACE);
        done = token->rstrip ? spaces_end : end;
    }
    if (done < text.size) next(e, slice(text, done, text.size), first && done == 0);
}

static void encode_raw(Encoder *e, Slice text, bool first) {
    char *copy = bpe_normalize(e->bpe, &text);
    split_added(e, &e->bpe->normalized, text, first, encode_words);
    free(copy);
}

Tokens bpe_encode(Bpe *b, Slice text, const char *source) {
    size_t valid = utf8_valid_size(text);
    if (valid < text.size) {
        fail("%s: expected UTF-8 text for the tokenizer, found 0x%02x at byte %zu", source,
             (unsigned char)text.at[valid], valid);
    }
    Encoder e = {.bpe = b, .source = source};
    const Template *template = &b->template;
    for (int i = 0; i < template->text_at; i++) emit(&e, template->ids[i]);
    split_added(&e, &b->raw, text, true, encode_raw);
    for (int i = template->text_at; i < template->count; i++) emit(&e, template->ids[i]);
    free(e.symbols);
    free(e.heap.entries);
    free(e.spelling);
    return (Tokens){reallocate(e.out.ids, e.out.count, sizeof(int32_t)), e.out.count};
}

void bpe_drop_doubled(const Bpe *b, Tokens *t) {
    size_t before = b->template.text_at, after = b->template.count - before, id = sizeof(int32_t);
    size_t text = t->count - before - after;
    const int32_t *end = t->ids + before + text;
    if (text >= after && memcmp(end - after, end, after * id) == 0) t->count -= after, text -= after;
    if (text >= before && memcmp(t->ids, t->ids + before, before * id) == 0) {
        t->count -= before;
        memmove(t->ids, t->ids + before, t->count * id);
    }
}
