"""--train-bpe: learns a byte-level BPE, from text that is not held out."""

import sys
from collections.abc import Iterator
from itertools import groupby

from tokenizers import Tokenizer, pre_tokenizers, trainers

from lib.token_table import END_OF_TEXT, byte_alphabet, byte_tokenizer
from sources import File, Stream, read

CHARACTERS = 100_000_000
LONGEST_WORD = 256  # bytes, while a BPE is trained
MARGIN = 0.95  # a source's last tenth in tokens may be somewhat more than its last tenth in bytes


def first_bytes(stream: Stream, size: int) -> Stream:
    for part in stream if size else []:
        encoded = (part or "").encode()
        yield part and encoded[:size].decode(errors="ignore")
        if (size := size - len(encoded)) <= 0:
            return


def source_starts(files: list[File], field: str, fraction: float, limit: int | None) -> dict[int, Stream]:
    """What comes before the `fraction` of each source that is held out. With no tokens yet, bytes must do."""
    share, starts = MARGIN * (1 - fraction), dict[int, Stream]()
    room = min(int(CHARACTERS / share), limit or sys.maxsize)  # `limit` tokens have at least as many bytes
    for source, its_files in groupby(files, lambda file: file.source):
        text = list(first_bytes(read(its_files, field), room))
        size = sum(len(part.encode()) for part in text if part)
        starts[source] = list(first_bytes(text, int(share * size)))
        room -= size
    return starts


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
