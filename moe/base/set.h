// A set of 64-bit hashes, which is quickest at saying that one is absent.
#pragma once

#include <stdlib.h>

#include "moe/base/util.h"

typedef struct {
    size_t size;
    uint64_t *slots;   // [size] with linear probing. 0 marks an empty one
    uint16_t *filter;  // [size] a Bloom filter: it fits the cache, and turns away 99% of absent hashes
} Set;

static inline Set set_with_room(size_t count) {
    size_t size = 2 * count + 256;
    return (Set){size, allocate(size, sizeof(uint64_t)), allocate(size, sizeof(uint16_t))};
}

static inline void set_free(Set *set) {
    free(set->slots);
    free(set->filter);
}

// Returns whether the hash was there, and adds it if asked to.
static inline bool set_find(const Set *set, uint64_t hash, bool add) {
    uint64_t key = hash * 0x9E3779B97F4A7C15 | 1;
    size_t slot = (size_t)((__uint128_t)key * set->size >> 64);
    unsigned bits = 1U << (key >> 28 & 15) | 1U << (key >> 32 & 15) | 1U << (key >> 36 & 15);
    if (add) set->filter[slot] |= bits;
    if ((set->filter[slot] & bits) != bits) return false;
    while (set->slots[slot] && set->slots[slot] != key) slot = (slot + 1) % set->size;
    bool found = set->slots[slot] == key;
    if (add) set->slots[slot] = key;
    return found;
}

static inline bool set_has(const Set *set, uint64_t hash) {
    return set_find(set, hash, false);
}

static inline bool set_add(Set *set, uint64_t hash) {  // false if it was there already
    return !set_find(set, hash, true);
}
