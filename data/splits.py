"""Which files are trained on, and which are held out, by their names.

moe/files/split.c has the rule for the trainers, and dev/tests/programs/layouts.txt holds the two together.
"""

import os
import re
from collections import defaultdict
from pathlib import Path

from lib.trainer_io import ToolError
from sources import File

WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
WORDS |= dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val")
# train.py and test.c are programs, not parts of a data set.
SOURCE_CODE = re.compile(r"\.(c|cc|cpp|cu|cuh|h|hpp|go|ipynb|java|jl|js|lua|py|r|rb|rs|sh|toml|ts|yaml|yml)$")


def read_name(name: str) -> tuple[str, str]:
    """Its last word that names a split, and its other words apart from extensions."""
    words = [] if SOURCE_CODE.search(name) else re.findall(r"[a-z\x80-\U0010ffff]+|\.", name)
    if (at := max((i for i, word in enumerate(words) if word in WORDS), default=None)) is None:
        return "", ""
    rest = words[: [*words, "."].index(".", at)]
    return words[at], "".join(word for word in rest if word not in (*WORDS, "set", "data", "of", "."))


def read_folder(names: set[str]) -> dict[str, str]:
    """The names that decide. A training folder with nothing held out beside it may be split inside."""
    marked = {name: read for name in names if (read := read_name(name.lower()))[0]}
    seen = {(WORDS[word], rest) for word, rest in marked.values()}
    training = {name: "train" for name, (word, _) in marked.items() if WORDS[word] == "train"}
    held_out = {
        name: WORDS[word]
        for name, (word, rest) in marked.items()
        if name not in training and (training or word not in ("dev", "eval"))
        if not rest or any((other, rest) in seen for other in {"train", "val", "test"} - {WORDS[word]})
    }
    return held_out and held_out | training


def split_by_name(files: list[Path]) -> list[str]:
    """For each file, "train", "val" or "test". Its outermost name decides."""
    # Links are not followed: a link's name is the one that the user chose.
    paths = [tuple(re.findall("[^/]*/|[^/]+", os.path.abspath(file))) for file in files]  # noqa: PTH100
    shared = len(Path(os.path.commonpath(["".join(names[:-1]) for names in paths])).parts) if paths else 0
    folders: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for names in paths:
        for depth in range(shared, len(names)):
            folders[names[:depth]].add(names[depth])
    marks = {
        (*folder, name): s for folder, names in folders.items() for name, s in read_folder(names).items()
    }
    splits = [next((marks[p[:n]] for n in range(len(p) + 1) if p[:n] in marks), "train") for p in paths]
    return splits if len(set(splits)) > 1 else ["train"] * len(splits)


def choose(files: list[File], pool_validation: bool) -> tuple[list[File], list[File], list[File]]:
    """The files for training, for validation and for testing, each once."""
    own = [file for file in files if file.is_users]
    splits = dict(zip(own, split_by_name([Path(file.path) for file in own]), strict=True))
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
