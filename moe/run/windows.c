#include "moe/run/windows.h"

#include "moe/base/random.h"

// Entry `index` of a random permutation of [0, count), which is never stored. A Feistel network permutes
// numbers of an even count of bits, by changing each half by a hash of the other. A result that is too large
// goes through again ("cycle walking"), under four times on average.
static uint64_t shuffled(uint64_t key, uint64_t index, uint64_t count) {
    int half = 1;
    while ((count - 1) >> 2 * half) half++;
    uint64_t mask = ((uint64_t)1 << half) - 1;
    do {
        for (int round = 0; round < 4; round++) {
            uint64_t high = index >> half, low = index & mask;
            index = low << half | (high ^ (hash(hash(key, round), low) & mask));
        }
    } while (index >= count);
    return index;
}

static size_t windows_in_epoch(const Options *o, size_t tokens) {
    return MAX(1, (tokens - o->seq_len) / o->seq_len);
}

size_t window_start(const Options *o, size_t tokens, const Mix *mix, Drawn drawn, uint64_t row) {
    uint64_t seed = o->seed, index = drawn.windows + row;
    Range from = {.count = tokens};
    if (o->mix) {
        index = drawn.windows % MIX_ROUND + row;
        int source = mix_source(mix, &index);
        seed = hash(hash(seed, drawn.windows / MIX_ROUND), source);
        from = mix->sources[source].range;
    }
    size_t T = o->seq_len, starts = from.count - T;
    if (o->windows == RANDOM_WINDOWS) return from.first + hash(hash(seed, drawn.batches + 1), row) % starts;
    // Shuffled windows lie end to end, and an epoch takes each once. Each epoch cuts them at another offset.
    size_t windows = windows_in_epoch(o, from.count), slack = starts - (windows - 1) * T;
    uint64_t key = hash(seed, index / windows);
    return from.first + key % slack + T * shuffled(key, index % windows, windows);
}

uint64_t window_order(const Options *o, uint64_t training_hash) {
    return hash(hash(hash(hash(o->seed, o->seq_len), o->windows), training_hash), o->mix != NULL);
}

void finish_epoch(const Options *o, size_t tokens, Drawn *drawn) {
    uint64_t windows = o->mix ? MIX_ROUND : windows_in_epoch(o, tokens);
    if (o->windows == SHUFFLED_WINDOWS) drawn->windows = ceil_div(drawn->windows, windows) * windows;
}

EvenWindows even_windows(size_t tokens, size_t length, size_t group, size_t most) {
    size_t available = (tokens - 1) / (group * length);
    return (EvenWindows){length, group, group * MIN(available, MAX(1, most / group)), available};
}

EvenWindows validation_windows(const Options *o, size_t held_out_tokens, int parts) {
    size_t group = o->eval_span == UNSET ? 1 : o->eval_span / o->seq_len;
    return even_windows(held_out_tokens, o->seq_len, group, o->eval_windows / parts);
}

size_t even_window_start(EvenWindows w, size_t index) {
    size_t span = spread(index / w.group, w.count / w.group, w.available);
    return (span * w.group + index % w.group) * w.length;
}
