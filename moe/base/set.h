// A set of 64-bit hashes, which is quickest at saying that one is absent.
#pragma once

#include "moe/base/random.h"
#include "moe/base/util.h"

typedef struct {
    size_t words;
    uint64_t
        *filter;  // [words] a Bloom filter, small enough for the cache. It turns away 99% of absent hashes
    uint64_t *slots;  // [4 words] with linear probing. 0 marks an empty one
} Set;

static inline Set set_with_room(size_t count) {
    size_t words = count / 2 + 1024;
    return (Set){words, allocate(words, sizeof(uint64_t)), allocate(4 * words, sizeof(uint64_t))};
}

static inline void set_free(Set *set) {
    free(set->slots);
    free(set->filter);
}

static inline size_t filter_word(const Set *set, uint64_t hash) {
    return (size_t)((__uint128_t)hash * set->words >> 64);
}

// Returns whether the hash was there, and adds it if asked to.
static inline bool set_find(const Set *set, uint64_t hash, bool add) {
    uint64_t *word = &set->filter[filter_word(set, hash)];
    if (add) *word |= 1ULL << (hash & 63) | 1ULL << (hash >> 20 & 63);
    if (!(*word >> (hash & 63) & *word >> (hash >> 20 & 63) & 1)) return false;
    size_t slot = scramble(hash) % (4 * set->words);
    while (set->slots[slot] && set->slots[slot] != hash + !hash) slot = (slot + 1) % (4 * set->words);
    bool found = set->slots[slot];
    if (add) set->slots[slot] = hash + !hash;
    return found;
}

static inline bool set_has(const Set *set, uint64_t hash) {
    return set_find(set, hash, false);
}

static inline bool set_add(Set *set, uint64_t hash) {  // false if it was there already
    return !set_find(set, hash, true);
}
