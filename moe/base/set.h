// A set of 64-bit hashes, which is quickest at saying that one is absent.
#pragma once

#include <stdlib.h>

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

typedef struct {
    size_t word;
    uint64_t bits;
} FilterPlace;

static inline FilterPlace filter_place(const Set *set, uint64_t hash) {
    uint64_t key = hash * 0x9E3779B97F4A7C15;
    return (FilterPlace){(size_t)((__uint128_t)key * set->words >> 64),
                         1ULL << (key >> 26 & 63) | 1ULL << (key >> 32 & 63)};
}

static inline bool set_may_have(const Set *set, uint64_t hash) {
    FilterPlace place = filter_place(set, hash);
    return (set->filter[place.word] & place.bits) == place.bits;
}

// Returns whether the hash was there, and adds it if asked to.
static inline bool set_find(const Set *set, uint64_t hash, bool add) {
    FilterPlace place = filter_place(set, hash);
    size_t slot = 4 * place.word;
    hash += !hash;
    while (set->slots[slot] && set->slots[slot] != hash) slot = (slot + 1) % (4 * set->words);
    bool found = set->slots[slot] == hash;
    if (add) set->slots[slot] = hash, set->filter[place.word] |= place.bits;
    return found;
}

static inline bool set_has(const Set *set, uint64_t hash) {
    return set_may_have(set, hash) && set_find(set, hash, false);
}

static inline bool set_add(Set *set, uint64_t hash) {  // false if it was there already
    return !set_find(set, hash, true);
}
