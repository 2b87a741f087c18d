// Reading Hugging Face's tokenizer.json into the tables that bpe.c works from. Nothing in it is trusted.

#include "moe/files/bpe_tables.h"
#include "moe/files/json.h"

enum { LONGEST_ADDED = 256, MOST_ADDED_BYTES = 1 << 21, MOST_IN_STAGE = 10000 };

// Llama 3's with "{1,3}", and Qwen's with "".
#define PATTERN_WITH(digits)                                                   \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}" digits \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static __attribute__((noreturn)) void refuse(const BpeFile *file, const char *what, const char *which) {
    fail(
        "%s: cannot encode text, because its tokenizer.json has %s '%.200s'. Give token ids instead: "
        "--prompt-ids, or shards from data/prepare.py",
        file->path, what, which);
}

static Slice text_of(const JsonValue *value) {
    return value ? value->text : (Slice){"", 0};
}

static bool has(const JsonValue *object, const char *key, const char *value) {
    return json_is(json_get(object, key), value);
}

static int32_t read_id(const BpeFile *file, const JsonValue *value) {
    Slice text = text_of(value);
    bool is_number = text.size > 0 && text.size < 10 && strspn(text.at, "0123456789") == text.size;
    long id = is_number ? strtol(text.at, NULL, 10) : NONE;
    if (id < 0 || id >= file->count) refuse(file, "an id outside its vocabulary,", text.at);
    return (int32_t)id;
}

static const JsonValue *get_stage(const BpeFile *file, const JsonValue *root, const char *name) {
    const JsonValue *stage = json_get(root, name);
    if (stage && stage->span > MOST_IN_STAGE) refuse(file, "over 10,000 values in", name);
    return stage;
}

// A stage is missing, or one step, or a Sequence with a list of steps under `list`.
static const JsonValue *next_step(const JsonValue *stage, const char *list, const JsonValue *step) {
    return has(stage, "type", "Sequence") ? json_child(json_get(stage, list), step) : step ? NULL : stage;
}

static __attribute__((noreturn)) void refuse_step(const BpeFile *file, const char *what,
                                                  const JsonValue *step) {
    const JsonValue *pattern = json_child(json_get(step, "pattern"), NULL);
    refuse(file, what, text_of(pattern ? pattern : json_get(step, "type")).at);
}

static void read_normalizer(Bpe *b, const JsonValue *stage) {
    for (const JsonValue *step = NULL; (step = next_step(stage, "normalizers", step));) {
        if (has(step, "type", "NFC")) {
            b->nfc = true;
        } else if (has(step, "type", "Prepend") && has(step, "prepend", SPACE_MARK) && !b->prepend_mark) {
            b->prepend_mark = true;
        } else if (has(step, "type", "Replace") && has(json_get(step, "pattern"), "String", " ") &&
                   has(step, "content", SPACE_MARK)) {
            b->mark_spaces = true;
        } else {
            refuse_step(&b->file, "an unsupported normalizer,", step);
        }
    }
}

// Takes a step that may come before ByteLevel, if it is one.
static bool read_outer_split(Bpe *b, const JsonValue *step) {
    if (has(step, "type", "Metaspace") && has(step, "replacement", SPACE_MARK)) {
        bool never = has(step, "prepend_scheme", "never") || has(step, "add_prefix_space", "false");
        b->metaspace = never ? NEVER : has(step, "prepend_scheme", "first") ? FIRST : ALWAYS;
        b->outer = has(step, "split", "false") ? UNSPLIT : BEFORE_MARKS;
        return true;
    }
    if (has(step, "type", "Digits")) b->outer = has(step, "individual_digits", "true") ? DIGITS : NUMBERS;
    // These patterns leave no gaps, so dropping the gaps is the same as keeping them.
    if (has(step, "type", "Split") &&
        has(step, "behavior", has(step, "invert", "true") ? "Removed" : "Isolated")) {
        if (has(json_get(step, "pattern"), "Regex", PATTERN_WITH("{1,3}"))) b->outer = LLAMA3;
        if (has(json_get(step, "pattern"), "Regex", PATTERN_WITH(""))) b->outer = QWEN;
    }
    return b->outer != UNSPLIT;
}

static void read_pre_tokenizer(Bpe *b, const JsonValue *stage) {
    const JsonValue *step = next_step(stage, "pretokenizers", NULL);
    if (read_outer_split(b, step)) step = next_step(stage, "pretokenizers", step);
    if (has(step, "type", "ByteLevel")) {
        b->byte_level = true;
        b->prefix_space = has(step, "add_prefix_space", "true");
        b->inner = has(step, "use_regex", "false") ? UNSPLIT : GPT2;
        step = next_step(stage, "pretokenizers", step);
    }
    if (step) refuse_step(&b->file, "an unsupported pre-tokenizer,", step);
}

static void read_template(const BpeFile *file, const JsonValue *step, Template *t) {
    int texts = 0;
    JSON_EACH(item, json_get(step, "single")) {
        if (json_get(item, "Sequence")) t->text_at = t->count, texts++;
        const JsonValue *name = json_get(json_get(item, "SpecialToken"), "id");
        if (!name) continue;
        const JsonValue *ids = json_get(json_get(json_get(step, "special_tokens"), name->text.at), "ids");
        if (!json_child(ids, NULL)) refuse(file, "no id for", name->text.at);
        JSON_EACH(id, ids) {
            if (t->count == MOST_IN_TEMPLATE) refuse(file, "too long a template, at", name->text.at);
            t->ids[t->count++] = read_id(file, id);
        }
    }
    if (texts != 1) refuse_step(file, "a template without exactly one text, in", step);
}

// Returns a step that it does not know, or NULL. ByteLevel changes only the offsets that the library reports.
static const JsonValue *read_post_processor(const BpeFile *file, const JsonValue *root, Template *t) {
    const JsonValue *stage = get_stage(file, root, "post_processor");
    bool found = false;
    for (const JsonValue *step = NULL; (step = next_step(stage, "processors", step));) {
        if (has(step, "type", "ByteLevel")) continue;
        if (found || !has(step, "type", "TemplateProcessing")) return step;
        read_template(file, step, t);
        found = true;
    }
    return NULL;
}

static int32_t require_token(const Bpe *b, Slice spelling) {
    int32_t id = find_spelling(b, spelling, NONE);
    if (id == NONE) refuse(&b->file, "no id for", spelling.at);
    return id;
}

static void read_vocab(Bpe *b, const JsonValue *model) {
    const JsonValue *vocab = json_get(model, "vocab"), *unk = json_get(model, "unk_token");
    bool untyped = !json_get(model, "type") && json_get(model, "merges");  // as in GPT-2's own file
    if (!vocab || !(untyped || has(model, "type", "BPE")))
        refuse_step(&b->file, "a model that is not BPE but", model);
    static const char *const unsupported[] = {"dropout", "continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        const char *value = text_of(json_get(model, unsupported[i])).at;
        if (*value && strcmp(value, "0.0") != 0) refuse(&b->file, "the unsupported setting", unsupported[i]);
    }
    b->tokens = allocate(b->file.count, sizeof(Token));
    b->vocab = table_for(b->file.count);
    b->ignore_merges = has(model, "ignore_merges", "true");
    bool fallback = has(model, "byte_fallback", "true");
    JSON_EACH(entry, vocab) {
        int32_t id = read_id(&b->file, entry);
        Slice key = entry->key;
        size_t first = utf8_length(key.at, key.size);
        if (b->tokens[id].spelling.at || find_spelling(b, key, id) != id)
            refuse(&b->file, "a token or an id twice, at", key.at);
        if (first == 0 || first > key.size) refuse(&b->file, "an empty or invalid token,", key.at);
        b->tokens[id] = (Token){key, .head = key.at[first - 1], .tail = key.at[key.size - 1]};
    }
    b->unk = unk ? require_token(b, unk->text) : NONE;
    b->fuse_unk = has(model, "fuse_unk", "true");
    for (int byte = 0; byte < 256; byte++) {
        char name[8];
        Slice spelling = {name, snprintf(name, sizeof name, "<0x%02X>", byte)};
        b->byte_ids[byte] = fallback ? find_spelling(b, spelling, NONE) : NONE;
    }
}

// Each merge is ["a", "b"], or "a b" in older files. Its rank is its place in the list.
static void read_merges(Bpe *b, const JsonValue *merges) {
    size_t count = 0, room = 0;
    JSON_EACH(merge, merges) count++;
    b->merges = table_for(count);
    char *joined = NULL;
    int32_t rank = 0;
    JSON_EACH(merge, merges) {
        Slice left = merge->text, right = left;
        const char *space = memchr(left.at, ' ', left.size);
        if (merge->span == 3) {
            left = merge[1].text, right = merge[2].text;
        } else if (space) {
            left.size = space - left.at, right = slice(right, left.size + 1, right.size);
        } else {
            refuse(&b->file, "a merge that is not a pair,", left.at);
        }
        int32_t left_id = require_token(b, left), right_id = require_token(b, right);
        joined = with_room(joined, &room, left.size + right.size + 1, 1);
        memcpy(joined, left.at, left.size);
        memcpy(joined + left.size, right.at, right.size + 1);
        Slot *slot = find_pair(&b->merges, left_id, right_id, true);
        slot->a = rank++;
        slot->b = require_token(b, (Slice){joined, left.size + right.size});
        b->joins[b->tokens[left_id].tail][b->tokens[right_id].head] = true;
    }
    free(joined);
}

static void trie_add(Trie *trie, Slice text, int32_t id) {
    trie->starts[(unsigned char)text.at[0]] = true;
    int32_t node = 0;
    for (size_t i = 0; i < text.size; i++) {
        Slot *edge = find_pair(&trie->edges, node, (unsigned char)text.at[i], true);
        if (edge->a == 0) *edge = (Slot){edge->key, ++trie->nodes, NONE};
        if (i == text.size - 1 && edge->b == NONE) edge->b = id;
        node = edge->a;
    }
}

static void read_added_tokens(Bpe *b, const JsonValue *list) {
    size_t bytes = 0;
    JSON_EACH(added, list) {
        Slice text = text_of(json_get(added, "content"));
        if (has(added, "single_word", "true")) refuse(&b->file, "a single_word token,", text.at);
        if (utf8_valid_size(text) < text.size) refuse(&b->file, "an invalid token,", text.at);
        if (text.size > LONGEST_ADDED) refuse(&b->file, "an added token of over 256 bytes,", text.at);
        if ((bytes += text.size + 1) > MOST_ADDED_BYTES)
            refuse(&b->file, "over 2 MB of added tokens, at", text.at);
    }
    b->raw.edges = table_for(bytes);
    b->normalized.edges = table_for(3 * bytes);
    JSON_EACH(added, list) {
        Slice text = text_of(json_get(added, "content"));
        if (text.size == 0) continue;
        int32_t id = find_spelling(b, text, NONE);
        if (id == NONE) id = read_id(&b->file, json_get(added, "id"));
        b->tokens[id].lstrip = has(added, "lstrip", "true");
        b->tokens[id].rstrip = has(added, "rstrip", "true");
        bool normalized = has(added, "normalized", "true");
        char *copy = normalized ? bpe_normalize(b, &text) : NULL;
        trie_add(normalized ? &b->normalized : &b->raw, text, id);
        free(copy);
    }
}

Bpe *bpe_load(BpeFile file) {
    Json tree = json_parse(file.path, "tokenizer.json", file.json);
    Bpe *b = allocate(1, sizeof(Bpe));
    b->file = file;
    b->known = allocate(KNOWN_WORDS, sizeof(KnownWord));
    b->strings = tree.strings;
    const JsonValue *model = json_get(tree.root, "model");
    read_vocab(b, model);
    read_merges(b, json_get(model, "merges"));
    read_normalizer(b, get_stage(&file, tree.root, "normalizer"));
    read_pre_tokenizer(b, get_stage(&file, tree.root, "pre_tokenizer"));
    read_added_tokens(b, json_get(tree.root, "added_tokens"));
    const JsonValue *unknown = read_post_processor(&file, tree.root, &b->template);
    if (unknown) refuse_step(&file, "an unsupported post-processor,", unknown);
    free(tree.root);
    return b;
}

int32_t bpe_bos(BpeFile file) {
    if (!strstr(file.json.at, "\"TemplateProcessing\"")) return NONE;  // most need not be parsed
    Json tree = json_parse(file.path, "tokenizer.json", file.json);
    Template template = {0};
    read_post_processor(&file, tree.root, &template);
    json_free(&tree);
    return template.text_at ? template.ids[template.text_at - 1] : NONE;
}

bool *bpe_special_tokens(BpeFile file) {
    bool *special = allocate(file.count, sizeof(bool));
    if (!strstr(file.json.at, "\"added_tokens\"")) return special;
    Json tree = json_parse(file.path, "tokenizer.json", file.json);
    JSON_EACH(added, json_get(tree.root, "added_tokens")) {
        const JsonValue *value = json_get(added, "id");
        long id = value ? strtol(text_of(value).at, NULL, 10) : NONE;
        if (id >= 0 && id < file.count) special[id] = has(added, "special", "true");
    }
    json_free(&tree);
    return special;
}

void bpe_free(Bpe *b) {
    if (!b) return;
    void *parts[] = {
        b->strings, b->tokens, b->vocab.slots, b->merges.slots, b->raw.edges.slots, b->normalized.edges.slots,
        b->known,   b};
    for (size_t i = 0; i < COUNT_OF(parts); i++) free(parts[i]);
}
