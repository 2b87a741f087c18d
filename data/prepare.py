"""Turns text into token shards for train_moe.

A SOURCE is tinyshakespeare, tinystories or fineweb-edu, or your own file or folder: UTF-8 text, .jsonl,
.csv, .tsv or .parquet. DIR gets train_000000.bin and so on, val_000000.bin, and the tokenizer.
"""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save
from tokenizers import Tokenizer
from tqdm import tqdm

sys.path.append(str(Path(__file__).resolve().parent.parent / "dev"))

import sources
from bpe import token_sizes, tokens_to_hold, train_bpe, train_on_starts
from encoding import Ids, encode
from lib.token_table import END_OF_TEXT, end_of_text, leading_ids, load_tokenizer, tokenizer_tensors
from lib.trainer_io import ToolError, escaped, new_output, note, positive, run_tool

SHARD_KINDS = {"<u2": (20240520, 1), "<u4": (20240801, 7)}  # llm.c's magic number and version, by id type
VAL_FRACTION = 0.1


def separator_id(tokenizer: Tokenizer, token: str | None, stop_ids: Ids) -> int:
    """The token that the user named, or the one at which a run's samples stop, or the usual one."""
    if stop_ids and not token:
        return stop_ids[0]
    token = token or end_of_text(tokenizer)
    if token is None or (found := tokenizer.token_to_id(token)) is None:
        missing = token or " or ".join(END_OF_TEXT)
        raise ToolError(f"the tokenizer has no {missing}; name a token to start documents with --separator")
    return int(found)


def write_tokens(file: BinaryIO, parts: Iterator[Ids], dtype: str, limit: int | None) -> int:
    count = 0
    with tqdm(total=limit, unit=" tokens", unit_scale=True, disable=None, delay=1) as progress:
        for ids in parts:
            ids = ids[: limit - count] if limit else ids
            file.write(np.array(ids, dtype).tobytes())
            progress.update(len(ids))
            if (count := count + len(ids)) == limit:
                break
    return count


def cut_shard(file: BinaryIO, start: int, dtype: str, path: Path) -> None:
    """Moves the tokens from `start` on into a shard. Working backwards needs only one shard's spare room."""
    width = np.dtype(dtype).itemsize
    header = np.zeros(256, "<i4")
    header[:3] = *SHARD_KINDS[dtype], file.seek(0, os.SEEK_END) // width - start
    file.seek(start * width)
    with path.open("wb") as shard:
        shard.write(header.tobytes())
        shutil.copyfileobj(file, shard)
    file.truncate(start * width)


def write_sources(
    train: BinaryIO,
    val: BinaryIO,
    files: list[sources.File],
    learnt: dict[int, int],
    sizes: NDArray[np.int64],
    to_ids: Callable[[sources.Stream], Iterator[Ids]],
    dtype: str,
    args: argparse.Namespace,
) -> None:
    """Writes each source to `train`, then moves its end to `val`, but no bytes that a BPE `learnt` from."""
    width, most = np.dtype(dtype).itemsize, max(args.shard_tokens // len({f.source for f in files}), 1)
    room, fraction = args.max_tokens, args.val_fraction or VAL_FRACTION
    for source, its_files in groupby(files, lambda file: file.source):
        start = train.tell()
        count = write_tokens(train, to_ids(sources.read(its_files, args.text_field)), dtype, room)
        train.seek(start)
        parts = (np.frombuffer(part, dtype) for part in iter(partial(train.read, 1 << 20), b""))
        seen = tokens_to_hold(learnt.get(source, 0), parts, sizes)
        cut = train.seek(-min(round(count * fraction), most, count - seen) * width, os.SEEK_END)
        shutil.copyfileobj(train, val)
        train.truncate(train.seek(cut))
        if room and (room := room - count) == 0:
            break


def prepare(folder: Path, args: argparse.Namespace) -> str:
    found = list(sources.find(args.sources, folder))
    inputs, held_out, tests = sources.choose(found, pool_validation=bool(args.val_fraction))
    read = partial(sources.read, field=args.text_field)

    stop_ids: Ids = []
    learnt: dict[int, int] = {}
    if not args.train_bpe:
        tokenizer, stop_ids = load_tokenizer(args.tokenizer)
    elif held_out:
        tokenizer = train_bpe(read(inputs), args.train_bpe)
    else:
        fraction = args.val_fraction or VAL_FRACTION
        tokenizer, learnt = train_on_starts(
            inputs, args.text_field, args.train_bpe, fraction, args.max_tokens
        )
    separator = separator_id(tokenizer, args.separator, stop_ids)
    table = tokenizer_tensors(tokenizer, [separator])
    (folder / "tokenizer.json").write_bytes(table["tokenizer.json"].tobytes())
    (folder / "tokenizer.safetensors").write_bytes(save(table))
    vocab_size = len(table["tokenizer.offsets"]) - 1

    # A prompt gets the tokenizer's <s>, if it has one, so documents must start with that too.
    opening = [separator, *(token for token in leading_ids(tokenizer) if token != separator)]
    to_ids = partial(encode, tokenizer=tokenizer, opening=opening)
    dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
    # Each side's size is known only at the end, so it is written to one file and then cut up.
    with TemporaryFile(dir=folder) as train, TemporaryFile(dir=folder) as val:
        if held_out:
            val_limit = min(args.shard_tokens, args.max_tokens or args.shard_tokens)
            write_tokens(train, to_ids(read(inputs)), dtype, args.max_tokens)
            write_tokens(val, to_ids(read(held_out)), dtype, val_limit)
        else:
            write_sources(train, val, inputs, learnt, token_sizes(table, separator), to_ids, dtype, args)
        count, held = (file.tell() // np.dtype(dtype).itemsize for file in (train, val))
        origin = sources.describe(held_out) if held_out else "the end of each source"
        counts = f"{count:,} tokens to train on, {held:,} held out from {origin}"
        if min(count, held) < 2:
            advice = ". Names split this data; to ignore them, give --val-fraction" if held_out else ""
            raise ToolError(f"too little text: {counts}{advice}")
        cut_shard(val, 0, dtype, folder / "val_000000.bin")
        for start in reversed(range(0, count, args.shard_tokens)):
            cut_shard(train, start, dtype, folder / f"train_{start // args.shard_tokens:06d}.bin")
        if tests:
            note(f"note: left out {sources.describe(tests)}, named for testing")
        try:  # the trainers cut out of the training text whatever repeats this shard
            if write_tokens(val, to_ids(read(tests)), dtype, args.shard_tokens):
                cut_shard(val, 0, dtype, folder / "test_000000.bin")
        except ToolError as error:
            note(f"note: copies of the test text will be trained on. {error}")
    return f"{counts}, vocabulary {vocab_size:,}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, choose = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("sources", nargs="+", metavar="SOURCE")
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    choose("--tokenizer", default="openai-community/gpt2", help="hub name, tokenizer.json or run (GPT-2)")
    choose("--train-bpe", type=positive, metavar="N", help="train a byte-level BPE of up to N tokens instead")
    add("--separator", metavar="TOKEN", help="starts each document (the tokenizer's end-of-text token)")
    add("--text-field", default="text", metavar="NAME", help="in JSON, CSV and parquet (text)")
    add("--val-fraction", type=float, metavar="X", help="of each source, to hold out (the val files, or 0.1)")
    add("--shard-tokens", type=positive, default=10**8, metavar="N", help="in a shard (100000000)")
    add("--max-tokens", type=positive, metavar="N", help="stop after this many")
    args = parser.parse_args()
    if args.val_fraction is not None and not 0 < args.val_fraction < 1:
        parser.error("--val-fraction must be between 0 and 1")
    if not 2 <= args.shard_tokens < 1 << 31:
        parser.error("--shard-tokens must be from 2 to 2147483647")
    if args.train_bpe and not 257 <= args.train_bpe <= 1 << 20:
        parser.error("--train-bpe must be from 257 (the bytes and a separator) to 1048576")
    return args


def main() -> None:
    args = parse_arguments()
    with new_output(args.out) as folder:
        folder.mkdir()
        summary = prepare(folder, args)
    print(f"{escaped(summary)}. To train:\n./train_moe --data {escaped(shlex.quote(str(args.out)))}")


if __name__ == "__main__":
    run_tool(main)
