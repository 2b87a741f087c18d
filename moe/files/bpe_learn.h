// --train-bpe: learning a byte-level BPE from a sample of text.
#pragma once

#include "moe/files/tokenizer.h"

// Ids 0 to 255 are the bytes, the merges follow, and the last is <|endoftext|>. There are `count` in all, or
// fewer if the sample has no more pairs to merge. Bytes that are not UTF-8 are passed over, and so is the
// rest of a sample that has very many different words, so its start should be typical of it.
Tokenizer bpe_learn(Slice sample, int count);
