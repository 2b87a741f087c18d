#include "moe/files/overlap.h"

#include <sys/mman.h>

#include "moe/base/set.h"

// In letters. Of the held-out text's stretches, only one every STRIDE is kept, so a shared passage is sure to
// hold one if it has STRETCH + STRIDE letters. A sampled stretch is longer than that, so none survives the
// cut.
enum { STRETCH = 64, STRIDE = 32, SAMPLED_STRETCH = 128 };
// More held-out text than this gets a longer stride, so that the index fits the cache.
enum { BYTES_AT_STRIDE = 64000000 };
enum { MOST_PARTS = 1000000, SAMPLES = 4096, MOST_SAMPLES = 65536, DIGITS = 16, RELEASE_EVERY = 1 << 20 };

// ----------------------------------------------------------------------------------------------------------
// A rolling hash. Each letter shifts it left by a bit and adds a random number, as in the "gear" hash, so its
// low n bits depend on the last n letters alone.

static Spelling spell(const char *text, size_t size) {
    Spelling s = {0};
    for (size_t i = 0; i < size && s.letters < 32; i++) {
        uint8_t byte = text[i];
        if (byte != ' ' && (byte < '\t' || byte > '\r'))
            s = (Spelling){2 * s.code + (scramble(byte) >> 32), s.letters + 1};
    }
    return s;
}

Spellings spellings_of(const Tokenizer *t, int vocab_size) {
    Spellings s = {.ids = allocate(vocab_size + 1, sizeof(Spelling)), .id_count = vocab_size};
    for (int byte = 0; byte < 256; byte++) s.bytes[byte] = spell(&(char){(char)byte}, 1);
    // An id whose text is not known counts as two letters, unless there are so few that it is a character.
    for (int id = 0; id <= vocab_size; id++) {
        s.ids[id] = id < t->count ? spell(t->bytes + t->offsets[id], t->offsets[id + 1] - t->offsets[id])
                                  : (Spelling){scramble(id) >> 32, vocab_size > 256 ? 2 : 1};
    }
    return s;
}

// Goes through the stretches that end in tokens [at, end) of a file. They may start before those.
typedef struct {
    const DataFile *file;
    const uint8_t *tokens;
    const Spelling *spellings;
    size_t width, last_id, at, end;
    size_t letters, lead_in;  // read so far; and of those, before `at` as it was at first
    __uint128_t hash;
} Walk;

static inline Spelling spelling_at(const Walk *w, size_t at) {
    size_t id = token_in(w->tokens, w->width, at);
    return w->spellings[MIN(id, w->last_id)];
}

static inline void take_token(Walk *w) {
    Spelling s = spelling_at(w, w->at++);
    w->hash = (w->hash << (s.letters & 63)) + s.code;
    w->letters += s.letters;
}

// The token that is this many letters before the walk's place, or else `first`.
static inline size_t letters_back(const Walk *w, size_t letters, size_t first) {
    size_t at = w->at;
    for (size_t passed = 0; at > first && passed < letters;) passed += spelling_at(w, --at).letters;
    return at;
}

static inline Walk walk(const Spellings *s, const DataFile *f, size_t from, size_t to) {
    Walk w = {f,
              data_file_tokens(f),
              f->width == 1 ? s->bytes : s->ids,
              f->width,
              f->width == 1 ? 255 : s->id_count,
              .at = from,
              .end = to};
    for (w.at = letters_back(&w, SAMPLED_STRETCH, 0); w.at < from;) take_token(&w);
    w.lead_in = w.letters;
    return w;
}

// A stretch is shorter than `length` only if it is all of the file so far, and the walk ends there.
static inline bool next_stretch(Walk *w, size_t length) {
    while (w->at < w->end) {
        take_token(w);
        if (w->at % RELEASE_EVERY == 0 || w->at == w->end) data_file_release(w->file, w->at);
        if (w->letters > w->lead_in && (w->letters >= length || w->at == w->end)) return true;
    }
    return false;
}

// ----------------------------------------------------------------------------------------------------------
// Cutting

static Set index_stretches(const Spellings *s, const Data *data, size_t stride) {
    uint64_t *hashes = NULL;
    size_t count = 0, room = 0;
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        Walk w = walk(s, f, f->skipped, f->skipped + f->count);
        for (size_t next = 0; next_stretch(&w, STRETCH);) {
            if (w.letters < next && w.at < w.end) continue;
            hashes = with_room(hashes, &room, count + 1, sizeof(uint64_t));
            hashes[count++] = (uint64_t)w.hash;
            next = w.letters + stride;
        }
    }
    Set index = set_with_room(count);
    for (size_t i = 0; i < count; i++) set_add(&index, hashes[i]);
    free(hashes);
    return index;
}

// Nearly all of the time goes here, so this loop does nothing else. It stops short of the walk's next duty.
static inline void skip_absent(Walk *w, const Set *index, size_t width) {
    enum { BLOCK = 64 };  // hashes whose words of the filter are fetched together
    uint64_t hashes[BLOCK + 1];
    size_t end = MIN(w->end - 1, w->at | (RELEASE_EVERY - 1));
    for (size_t passed = BLOCK; passed == BLOCK && w->at + BLOCK <= end; w->at += passed) {
        uint64_t hash = hashes[0] = (uint64_t)w->hash;
#pragma GCC unroll 4
        for (size_t i = 0; i < BLOCK; i++) {
            Spelling s = w->spellings[MIN(token_in(w->tokens, width, w->at + i), w->last_id)];
            hashes[i + 1] = hash = (hash << s.letters) + s.code;
            __builtin_prefetch(&index->filter[filter_word(index, hash)]);
        }
        for (passed = 0; passed < BLOCK && !set_has(index, hashes[passed + 1]);) passed++;
        w->hash = hashes[passed];
    }
}

// A passage may reach a stride beyond the stretches that are found, so a margin goes with each.
static void cut_file(Data *kept, const Spellings *s, const DataFile *f, Set index, size_t margin) {
    size_t from = f->skipped, end = from + f->count;
    size_t cut_until = 0;  // in letters, while a cut is open
    for (Walk w = walk(s, f, from, end); next_stretch(&w, STRETCH) && kept->file_count < MOST_PARTS;) {
        if (set_has(&index, (uint64_t)w.hash)) {
            if (!cut_until) data_append_part(kept, f, from, letters_back(&w, STRETCH + margin, from));
            cut_until = w.letters + margin;
        } else if (cut_until && w.letters >= cut_until) {
            cut_until = 0;
            from = w.at;
        }
        if (!cut_until && f->width == 1) skip_absent(&w, &index, 1);
        if (!cut_until && f->width > 1) skip_absent(&w, &index, f->width);
    }
    if (!cut_until) data_append_part(kept, f, from, end);
}

Data cut_overlap(const Spellings *s, const Data *train, const Data *held_out) {
    size_t stride = STRIDE * (1 + data_bytes(held_out) / BYTES_AT_STRIDE);
    Set index = index_stretches(s, held_out, stride);
    Data kept = {0};
    for (int i = 0; i < train->file_count; i++) cut_file(&kept, s, &train->files[i], index, 2 * stride);
    set_free(&index);
    if (kept.file_count >= MOST_PARTS) data_close(&kept);
    return kept;
}

// ----------------------------------------------------------------------------------------------------------
// Sampling

static uint64_t long_hash(const Walk *w) {
    return (uint64_t)w->hash ^ (uint64_t)(w->hash >> 64) * 0xBF58476D1CE4E5B9;
}

static int by_digits(const void *a, const void *b) {
    return memcmp(a, b, DIGITS);
}

void sample_add(char **sample, const Spellings *s, const Data *data) {
    char *all = NULL;
    size_t size = 0, gap = MAX((size_t)STRIDE, ceil_div(data->count, SAMPLES)), kept = 0;
    FILE *out = open_string(&all, &size);
    if (*sample) fputs(*sample, out);
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        size_t end = f->skipped + f->count;
        bool is_sparse = f->count > gap && gap > 100000;  // reading ahead of each sample would be wasted
        if (is_sparse) madvise(f->map, f->size, MADV_RANDOM);
        for (size_t at = f->skipped + gap - f->first % gap; at < end + gap && f->count; at += gap) {
            Walk w = walk(s, f, MIN(at, end), MIN(at, end));
            bool is_whole = w.letters >= SAMPLED_STRETCH || (w.letters && w.at == f->length);
            if (is_whole && (at <= end || end == f->length)) fprintf(out, "%016" PRIx64, long_hash(&w));
            data_file_release(f, w.at);
        }
        if (is_sparse) madvise(f->map, f->size, MADV_NORMAL);
    }
    close_string(out);
    // In order and once each, so that adding the same data again changes nothing.
    qsort(all, size / DIGITS, DIGITS, by_digits);
    for (size_t i = 0; i < size / DIGITS && kept < MOST_SAMPLES; i++) {
        if (kept && by_digits(all + (kept - 1) * DIGITS, all + i * DIGITS) == 0) continue;
        memmove(all + kept++ * DIGITS, all + i * DIGITS, DIGITS);
    }
    all[kept * DIGITS] = 0;
    free(*sample);
    *sample = all;
}

double sample_share_in(const char *sample, const Spellings *s, const Data *data, size_t thinning) {
    size_t count = strlen(sample) / DIGITS, found = 0;
    Set sampled = set_with_room(count), seen = set_with_room(count);
    for (size_t i = 0; i < count; i++) {
        char digits[DIGITS + 1] = {0};
        set_add(&sampled, strtoull(memcpy(digits, sample + i * DIGITS, DIGITS), NULL, 16));
    }
    for (const DataFile *f = data->files; f < data->files + data->file_count; f++) {
        size_t end = f->skipped + f->count;
        for (Walk w = walk(s, f, end - ceil_div(f->count, thinning), end);
             next_stretch(&w, SAMPLED_STRETCH);) {
            found += set_has(&sampled, long_hash(&w)) && set_add(&seen, long_hash(&w));
        }
    }
    set_free(&sampled);
    set_free(&seen);
    return (double)found / (double)MAX(1, count);
}
