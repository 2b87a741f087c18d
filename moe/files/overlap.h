// Finding one text in another. Both are read as letters: bytes other than white space, so that line ends and
// indents make no difference. A token counts as the letters that it spells, so shards and text can be
// compared.
#pragma once

#include "moe/files/data.h"

#define MOST_CHECKED_BYTES 25000000000  // of data. Past this there is only the sample

// What a token adds to a rolling hash.
typedef struct {
    uint64_t code, letters;
} Spelling;

typedef struct {
    Spelling bytes[256], *ids;  // the second is to free
    uint32_t id_count;          // ids[id_count] stands for any id beyond the vocabulary
} Spellings;

Spellings spellings_of(const Tokenizer *tokenizer, int vocab_size);

// The parts of `train` that remain without every passage of 96 letters that is also in `held_out`. Some of
// 64 letters go too, and so does a shorter file that is there whole. It gives up, with none, at a million
// parts.
Data cut_overlap(const Spellings *spellings, const Data *train, const Data *held_out);

// A sample is the hashes of some stretches of 128 letters, as a string of hexadecimal digits. This adds 4,096
// from evenly over the data, and the end of each file.
void sample_add(char **sample, const Spellings *spellings, const Data *data);
// The share of the sample that is in the data. It reads the last 1 / `thinning` of each file.
double sample_share_in(const char *sample, const Spellings *spellings, const Data *data, size_t thinning);
