"""--train-bpe: learns a byte-level BPE, from text that is not held out."""

import sys
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, pre_tokenizers, trainers

from encoding import encode
from lib.token_table import END_OF_TEXT, byte_alphabet, byte_tokenizer, tokenizer_tensors
from lib.trainer_io import Arrays
from sources import File, Stream, read

CHARACTERS = 100_000_000
LONGEST_WORD = 256  # bytes, while a BPE is trained
MARGIN = 0.95  # a source's last tenth in tokens may be somewhat more than its last tenth in bytes


def train_bpe(stream: Stream, vocab_size: int) -> Tokenizer:
    def sample() -> Iterator[str]:
        seen = 0
        for text in filter(None, stream):
            yield text
            if (seen := seen + len(text)) >= CHARACTERS:
                return

    tokenizer = byte_tokenizer()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT[0]],
        initial_alphabet=list(byte_alphabet()),
        show_progress=sys.stderr.isatty(),
    )
    # Training takes time in the square of a word's length, and a genome is one word.
    words = tokenizer.pre_tokenizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.FixedLength(LONGEST_WORD)])
    tokenizer.train_from_iterator(sample(), trainer)
    tokenizer.pre_tokenizer = words
    return tokenizer


def first_bytes(stream: Stream, size: int) -> Iterator[bytes]:
    """Here a text's size leaves out its separators, whether or not it spells them out."""
    for piece in (text.encode() for part in filter(None, stream) for text in part.split(END_OF_TEXT[0])):
        yield piece[:size]
        if (size := size - len(piece)) <= 0:
            return


def token_sizes(table: Arrays, separator: int) -> NDArray[np.int64]:
    sizes = np.diff(table["tokenizer.offsets"]).astype(np.int64)
    sizes[[0, separator]] = 0  # ours has the end of a text as token 0
    return sizes


def tokens_to_hold(size: int, parts: Iterable[NDArray[np.integer]], sizes: NDArray[np.int64]) -> int:
    """How many of these tokens it takes to spell their first `size` bytes."""
    count = 0
    for ids in parts:
        starts = np.cumsum(sizes[ids]) - sizes[ids]
        count += int(np.count_nonzero(starts < size))
        if (size := size - int(sizes[ids].sum())) <= 0:
            break
    return count


def bytes_in_tokens(limit: int, stream: Stream, tokenizer: Tokenizer) -> int:
    sizes, size = token_sizes(tokenizer_tensors(tokenizer, []), 0), 0
    for ids in encode(stream, tokenizer, [0]):
        size += int(sizes[ids[:limit]].sum())
        if (limit := limit - len(ids)) <= 0:
            break
    return size


def train_on_starts(
    files: list[File], field: str, vocab_size: int, fraction: float, limit: int | None
) -> tuple[Tokenizer, dict[int, int]]:
    """Learns from what comes before the `fraction` of each source that is held out. With no tokens yet, bytes
    must do. Also returns how many of each source's bytes that was."""
    share = MARGIN * (1 - fraction)
    room = int(CHARACTERS / share)
    if limit and limit < room:  # a trial tokenizer shows where the text will be cut off
        room = min(
            room, bytes_in_tokens(limit, read(files, field), train_bpe(read(files, field), vocab_size))
        )
    learnt, starts = {}, []
    for source, group in groupby(files, lambda file: file.source):
        if room > 0:
            its_files = list(group)
            size = sum(map(len, first_bytes(read(its_files, field), room)))
            learnt[source], room = int(share * size), room - size
            starts.append(first_bytes(read(its_files, field), learnt[source]))
    texts = (piece.decode(errors="ignore") for start in starts for piece in start)
    return train_bpe(texts, vocab_size), learnt
