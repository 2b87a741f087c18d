"""Turns a stream of documents into token ids, on every core and in flat memory.

A long document is encoded in pieces, yet must get the ids of its whole text. No place is safe to cut for
every tokenizer, so the pieces overlap. Near its edges a piece may be encoded wrongly: a word is cut in two,
or a space is put in front. In the middle of the overlap both give the same ids, and there they are stitched.

    piece      ... The quick brown fox ju
    next piece          ick brown fox jumps over ...
    stitched   ... The quick brown|fox jumps over ...
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import NamedTuple

from tokenizers import Tokenizer

from sources import Stream

# In characters
PIECE = 1 << 15
OVERLAP = 1 << 8
BATCH = 1 << 20

Ids = list[int]


class Piece(NamedTuple):
    text: str
    continues: bool  # it starts with the last OVERLAP characters of the piece before


def pieces(stream: Stream) -> Iterator[Piece]:
    rest, continues = "", False
    for part in chain(stream, [None]):
        if part is None:
            if rest:
                yield Piece(rest, continues)
            rest, continues = "", False
            continue
        rest, start = rest + part, 0
        while len(rest) - start > PIECE:
            yield Piece(rest[start : start + PIECE], continues)
            start, continues = start + PIECE - OVERLAP, True
        rest = rest[start:]


def batches(stream: Stream) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces(stream):
        batch.append(piece)
        if (size := size + len(piece.text)) >= BATCH:
            yield batch
            batch, size = [], 0
    yield batch


def encode_pieces(stream: Stream, tokenizer: Tokenizer) -> Iterator[tuple[Piece, Ids]]:
    """The library's threads encode one batch while Python hands on the last and reads the next."""

    def encode_batch(batch: list[Piece]) -> Iterable[tuple[Piece, Ids]]:
        encodings = tokenizer.encode_batch_fast([piece.text for piece in batch], add_special_tokens=False)
        return zip(batch, (encoding.ids for encoding in encodings), strict=True)

    with ThreadPoolExecutor(1) as worker:
        last = worker.submit(encode_batch, [])
        for batch in batches(stream):
            ready, last = last, worker.submit(encode_batch, batch)
            yield from ready.result()
        yield from last.result()


def agree(before: Ids, overlap: Ids, after: Ids) -> bool:
    """Whether two pieces agree on the middle half of their overlap. Its own ids show how they line up."""
    edge = len(overlap) // 4
    tail, head = overlap[edge:], overlap[:-edge]
    is_run = len(set(overlap[edge:-edge])) < 2  # one token repeated would line up anywhere
    return not is_run and before[-len(tail) :] == tail and after[: len(head)] == head


def encode(stream: Stream, tokenizer: Tokenizer, opening: Ids) -> Iterator[Ids]:
    """Each document's ids in parts, with `opening` ahead of them."""
    special = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items()}

    def between(before: str, after: str) -> Ids:
        """A document may spell out its own <s> and </s>, which must not come twice."""
        missing = []
        for token in opening:
            if token in special and after.lstrip().startswith(special[token]):
                after = after.lstrip().removeprefix(special[token])
            elif token not in special or not before.rstrip().endswith(special[token]):
                missing.append(token)
        return missing

    def ids_of(text: str) -> Ids:
        ids: Ids = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    # `held` waits for the piece after it. `ids` encodes its first `encoded` characters, and `sent` have gone.
    held, encoded, sent = "", 0, 0
    ids: Ids = []
    for piece, piece_ids in encode_pieces(stream, tokenizer):
        overlap = ids_of(piece.text[:OVERLAP]) if piece.continues else []
        if not piece.continues:
            yield (ids if encoded == len(held) else ids_of(held))[sent:]
            yield between(held, piece.text)
            sent = 0
        elif encoded == len(held) and agree(ids, overlap, piece_ids):
            middle = len(overlap) // 2
            yield ids[sent : middle - len(overlap)]
            sent = middle
        else:
            # In a long run such as 00000..., the tokens depend on where the run began, so the pieces are
            # joined. Trying again only when the text has doubled keeps the time linear.
            held += piece.text[OVERLAP:]
            if len(held) >= 2 * encoded:
                ids, encoded = ids_of(held), len(held)
            continue
        held, ids, encoded = piece.text, piece_ids, len(piece.text)
    yield (ids if encoded == len(held) else ids_of(held))[sent:]
