"""Where text comes from: named data sets, and the user's own files."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from http.client import HTTPException
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TextIO
from urllib.request import urlopen

from lib.trainer_io import ROOT, ToolError, note, require_no_lfs_pointer
from tables import table_records

SHAKESPEARE_URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
HUB_SETS = {
    "tinystories": {"path": "roneneldan/TinyStories"},
    "fineweb-edu": {"path": "HuggingFaceFW/fineweb-edu", "name": "sample-10BT"},
}
NAMES = ["tinyshakespeare", *HUB_SETS]
SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt", ".md"}
PICTURES = {".png", ".jpg", ".jpeg", ".gif", ".pdf", ".mp4"}
DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: import_module("pyarrow").input_stream(file, "zstd"),
}
BLOCK = 1 << 16  # characters

Records = Iterable[tuple[str, Any]]  # each with its place in the file, such as "line 7"
# The text of many documents, in parts. None starts a document, and no document is empty.
Stream = Iterable[str | None]


def download_shakespeare(folder: Path) -> Path:
    try:
        with urlopen(SHAKESPEARE_URL, timeout=60) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise ToolError(f"{SHAKESPEARE_URL}: cannot download it: {error}") from error
    if (found := hashlib.sha256(content).hexdigest()) != SHAKESPEARE_SHA256:
        raise ToolError(f"{SHAKESPEARE_URL}: expected SHA-256 {SHAKESPEARE_SHA256}, found {found}")
    (folder / "input.txt").write_bytes(content)
    return folder / "input.txt"


class File(NamedTuple):
    path: str | Path  # or the name of a data set on the hub
    source: int  # which of the sources that were given led to it
    identity: object  # equal for two names of one file
    is_users: bool  # so its name may mark a split


def list_files(path: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The file itself, or every file under a folder that is not hidden. A link that leads back is skipped."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above:
        above = (*above, path.resolve())
        for name in sorted(child.name for child in path.iterdir() if not child.name.startswith(".")):
            yield from list_files(path / name, above)


def is_readable(path: Path) -> bool:
    """False for a picture, a PDF or a stray binary."""
    if path.suffix.lower() not in PICTURES:
        require_no_lfs_pointer(path)
    with path.open("rb") as file:
        start = file.read(8192)
    is_text = b"\0" not in start and not start.startswith((b"%PDF-", b"version https://git-lfs."))
    return is_text or any(suffix.lower() in (*SUFFIXES, *DECOMPRESSORS) for suffix in path.suffixes)


def find(names: Iterable[str], downloads: Path) -> Iterator[File]:
    for source, name in enumerate(names):
        if name in NAMES:
            yield File(name if name in HUB_SETS else download_shakespeare(downloads), source, name, False)
            continue
        listed = list(list_files(Path(name)))
        if not (paths := list(filter(is_readable, listed))):
            raise ToolError(f"{name}: expected text, a folder with some, or one of {', '.join(NAMES)}")
        if len(paths) < len(listed):
            note(f"note: skipped {len(listed) - len(paths)} of the files in {name}, as they are not text")
        for path in paths:
            status = path.stat()
            yield File(path, source, (status.st_dev, status.st_ino), True)


def split_by_name(files: list[File]) -> dict[File, str]:
    """Whether each is for "train", "val" or "test", by the trainer's rule. A lone file is trained on."""
    if len(files) < 2:
        return {}
    paths = b"".join(os.fsencode(file.path) + b"\0" for file in files)
    try:
        printed = subprocess.check_output([ROOT / "train_moe", "split"], input=paths)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ToolError(f"cannot ask the trainer which files are held out; run `make`. {error}") from error
    return dict(zip(files, printed.decode().split(), strict=True))


def choose(files: list[File], pool_validation: bool) -> tuple[list[File], list[File], list[File]]:
    """The files for training, for validation and for testing, each once."""
    splits = split_by_name([file for file in files if file.is_users])
    sides: dict[str, dict[object, File]] = {"train": {}, "val": {}, "test": {}}
    for file in files:
        split = splits.get(file, "train")
        sides["train" if split == "val" and pool_validation else split].setdefault(file.identity, file)
    train, val, test = (list(side.values()) for side in sides.values())
    if not train:
        raise ToolError(
            "nothing is left to train on: each file is named for validation or testing. "
            "To split it otherwise, rename such files and folders, or give --val-fraction"
        )
    return train, val, test


def describe(files: list[File]) -> str:
    return f"{files[0].path}" + (f" and {len(files) - 1} more" if files[1:] else "")


# ---- A reader for each format


def numbered(rows: Iterable[Any]) -> Records:
    return ((f"record {number}", row) for number, row in enumerate(rows, 1))


def hub_records(name: str) -> Records:
    from datasets import load_dataset  # slow to load, and only needed here

    return numbered(load_dataset(**HUB_SETS[name], split="train", streaming=True))


def parquet_records(file: Any, field: str) -> Records:
    from pyarrow import parquet  # slow to load, and only needed here

    table = parquet.ParquetFile(file)
    batches = table.iter_batches(1024, columns=[field] if field in table.schema_arrow.names else None)
    return numbered(row for batch in batches for row in batch.to_pylist())


def json_records(file: TextIO) -> Records:
    """Each line is parsed alone, so records need not agree in their other fields. An array is one value."""
    lines = ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
    for index, (number, line) in enumerate(lines):
        is_array = index == 0 and line.lstrip().startswith("[")
        try:
            value = json.loads(line + file.read() if is_array else line.rstrip())
        except json.JSONDecodeError as error:
            place = f"line {number + error.lineno - 1}, column {error.colno}"
            raise ValueError(f"{place} is not valid JSON: {error.msg}") from error
        yield from numbered(value) if is_array else [(f"line {number}", value)]


def documents(records: Records, field: str) -> Stream:
    advice = "; choose with --text-field"
    for place, record in records:
        if not isinstance(record, dict):
            raise ValueError(f"{place} is of type {type(record).__name__}, not an object with fields")
        if field not in record:
            names = ", ".join(map(repr, record))
            raise ValueError(f"{place} has no {field!r}. It has {names}{advice}")
        advice = ", though earlier records have that field"
        if (text := record[field]) is None:
            continue
        if not isinstance(text, str):
            raise ValueError(f"{place}'s {field!r} is of type {type(text).__name__}, not text")
        try:
            text.encode()
        except UnicodeError as error:  # a stray byte, or half of an escaped surrogate pair
            raise ValueError(f"{place}'s {field!r} is not valid UTF-8") from error
        if text.strip():
            yield from (None, text)


def one_document(file: TextIO) -> Stream:
    """In blocks. Each ends with a line if it can, so that --train-bpe counts whole words."""
    for number, block in enumerate(iter(lambda: file.read(BLOCK) + file.readline(BLOCK), "")):
        if "\0" in block:
            raise ValueError("it has NUL bytes, so it is not UTF-8 text")
        yield from [block] if number else [None, block]


# ---- From sources to one stream


def read_file(path: Path, field: str) -> Stream:
    """The last suffix that we know gives the format: notes.json.txt is text, and rows.jsonl.2.gz is JSON."""
    kind = next((s for s in map(str.lower, reversed(path.suffixes)) if s in SUFFIXES), ".txt")
    is_text = kind in (".txt", ".md")
    with ExitStack() as opened:

        def binary() -> Any:
            raw = opened.enter_context(path.open("rb"))
            if raw.peek(2).startswith((b"\xff\xfe", b"\xfe\xff")):
                raise UnicodeError("it starts as UTF-16 does")
            return DECOMPRESSORS.get(path.suffix.lower(), lambda file: file)(raw)

        def text() -> TextIO:
            """A record's bad bytes are let through to `documents`, which knows their line."""
            errors = "strict" if is_text else "surrogateescape"
            return opened.enter_context(io.TextIOWrapper(binary(), "utf-8-sig", errors))

        if is_text:
            yield from one_document(text())
        elif kind == ".parquet":
            yield from documents(parquet_records(binary(), field), field)
        elif kind in (".csv", ".tsv"):
            yield from documents(table_records(text, field, kind == ".tsv"), field)
        else:
            yield from documents(json_records(text()), field)


def read(files: Iterable[File], field: str) -> Stream:
    for path in (file.path for file in files):
        try:
            if isinstance(path, str):
                yield from documents(hub_records(path), field)
            elif path.stat().st_size > 0:
                yield from read_file(path, field)
        except UnicodeError as error:
            raise ToolError(f"{path}: is not UTF-8 ({error}). Save it as UTF-8") from error
        except Exception as error:  # each format's reader has errors of its own
            raise ToolError(f"{path}: cannot read it: {error}") from error
