"""Which files are trained on, and which are held out.

docs/data.md states the rule. moe/files/split.c has it for the trainers, and dev/tests/programs/layouts.txt
holds the two together.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lib.trainer_io import ToolError, note
from sources import File, read

WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
WORDS |= dict.fromkeys(["val", "valid", "validation", "dev"], "val")
# train.py and test.c are programs, not parts of a data set.
SOURCE_CODE = re.compile(r"\.(c|cc|cpp|cu|cuh|h|hpp|go|ipynb|java|jl|js|lua|py|r|rb|rs|sh|toml|ts|yaml|yml)$")
LEAST_COPY = 100  # characters. A shorter text recurs by chance

Names = tuple[str, ...]  # the end of a file's path, in which a folder's name ends with "/"


def split_of(name: str, dev_counts: bool = False) -> str | None:
    """Its last word that names a split decides."""
    words = [] if SOURCE_CODE.search(name.lower()) else re.findall("[a-z]+", name.lower())
    if name.endswith("/") and not dev_counts:
        words = [word for word in words if word != "dev"]
    return next((WORDS[word] for word in reversed(words) if word in WORDS), None)


def read_names(paths: list[Names]) -> list[str | None]:
    folders: dict[Names, set[str]] = defaultdict(set)
    for names in paths:
        for depth, name in enumerate(names):
            folders[names[:depth]].add(name)
    has_training = {folder for folder, names in folders.items() if "train" in map(split_of, names)}
    side_by_side = {f for f in has_training if {split_of(n, True) for n in folders[f]} & {"val", "test"}}
    # A text can be called "validation" or "test" for many reasons, so its words need other signs of a split.
    words_count = has_training or any(split_of(name) == "val" for names in paths for name in names[:-1])

    def decide(names: Names) -> str | None:
        split = None
        for depth, name in enumerate(names):
            if (words_count or name.lower() == "test/") and (not split or names[:depth] in side_by_side):
                split = split_of(name, names[:depth] in has_training)
            # A training folder with nothing held out beside it may have a split inside.
            if split and (split != "train" or names[:depth] in side_by_side):
                break
        return split

    return list(map(decide, paths))


def split_by_name(files: list[Path]) -> list[str | None]:
    """For each file, "train", "val", "test" or None."""
    # Links are not followed: a link's name is the one that the user chose.
    paths = [tuple(re.findall("[^/]*/|[^/]+", os.path.abspath(file))) for file in files]  # noqa: PTH100
    shared = len(Path(os.path.commonpath(["".join(names[:-1]) for names in paths])).parts) if paths else 0
    # Names that hold out every file alike, as test_a/ and test_b/ do, tell nothing apart.
    while set(splits := read_names([names[shared:] for names in paths])) in ({"val"}, {"test"}):
        shared += 1
    return splits


def copies(files: list[File], field: str, least: int) -> Iterator[list[File]]:
    """Each set of files with the same text, of `least` characters or more. Most differ at once."""
    by_start, by_text = defaultdict(list), defaultdict(list)
    for file in files:
        with suppress(ToolError):  # it is reported later, if the file is needed
            if isinstance(file.path, Path):
                by_start[hash(next(filter(None, read([file], field)), "")[:1000])].append(file)
    for file in (file for alike in by_start.values() if alike[1:] for file in alike):
        digest, size = hashlib.sha256(), 0
        with suppress(ToolError):
            for part in read([file], field):
                digest.update((part or "\0").encode())
                size += len(part or "")
            if size >= least:
                by_text[digest.digest()].append(file)
    return (same for same in by_text.values() if same[1:])


def once_each(files: list[File]) -> list[File]:
    first: dict[object, File] = {}
    return [file for file in files if first.setdefault(file.identity, file) is file]


def choose(files: list[File], field: str, by_name: bool) -> tuple[list[File], list[File]]:
    """The files to train on, and those to validate on. It says what it leaves out."""
    own = [file for file in files if file.is_users]
    splits = dict(zip(own, split_by_name([Path(file.path) for file in own]), strict=True))
    val, test = (once_each([file for file in own if splits[file] == split]) for split in ("val", "test"))
    if not by_name and (val or test):
        note(f"note: with --val-fraction names do not count, so {(val + test)[0].path} is trained on too")
        splits, val, test = {}, [], []
    train = once_each([file for file in files if splits.get(file) not in ("val", "test")])

    held = {*val, *test}
    left_out: set[File] = set()
    for same in copies(train + val + test, field, 1) if held else []:
        if not held.isdisjoint(same):
            left_out |= set(same) - held
    if not val and train[1:]:  # any file may then reach into the held-out end of its source
        left_out |= {file for same in copies(train, field, LEAST_COPY) for file in same[:-1]}
    if test:
        note(f"note: left out {describe(test)}, named for testing")
    if left_out:
        copied = describe([file for file in train if file in left_out])
        note(f"note: left out {copied}, with the same text as a file that is or may be held out")
    if len(left_out) == len(train):
        raise ToolError(
            "nothing is left to train on: each file is named for validation or testing, or is a copy of one. "
            "To split it otherwise, rename such files and folders, or give --val-fraction"
        )
    return [file for file in train if file not in left_out], val


def describe(files: list[File]) -> str:
    return f"{files[0].path}" + (f" and {len(files) - 1} more" if files[1:] else "")
