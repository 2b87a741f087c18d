"""Held out means held out, in data/prepare.py and the trainer. Each file is one letter, repeated."""

import json
import os
import random
import string
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import prepare
from conftest import SMALL
from lib.token_table import byte_tokenizer
from lib.trainer_io import ROOT, flags, read_tensors

SIZE = 200
LETTERS = string.ascii_uppercase
LINES = (ROOT / "dev/tests/programs/layouts.txt").read_text().splitlines()
LAYOUTS = [line for line in LINES if line and not line.startswith("#")]


def write(path, text):
    if ".jsonl" in path.suffixes:
        text = json.dumps({"text": text})
    elif path.suffix == ".csv":
        text = f"text\n{text}\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pa.compress(text.encode(), "zstd") if path.suffix == ".zst" else text.encode())


def letters_in(ids):
    return Counter(chr(token) for token in ids.ravel().tolist() if chr(token) in LETTERS)


@pytest.fixture
def prepared(tool, tmp_path_factory):
    """The letters in the training shard, and those in the validation shard."""
    tokenizer = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    byte_tokenizer().save(str(tokenizer))

    def run(*arguments):
        out = tmp_path_factory.mktemp("shards")
        tool(prepare, *arguments, "--tokenizer", tokenizer, "--separator", "|", "--out", out)
        return [
            letters_in(np.fromfile(out / f"{s}_000000.bin", "<u2", offset=1024)) for s in ("train", "val")
        ]

    return run


def fate(letter, train, val):
    counts = train[letter], val[letter]
    fates = {(SIZE, 0): "train", (0, SIZE): "val", (0, 0): "unused"}
    return fates.get(counts, "both" if sum(counts) == SIZE else counts)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layouts_that_the_trainers_are_held_to(layout, prepared, tmp_path, monkeypatch):
    sources, files = (side.split() for side in layout.split("|"))
    wanted = {}
    for letter, entry in zip(LETTERS, files, strict=False):
        name, wanted[letter] = entry.split(":")
        write(tmp_path / name, letter * SIZE)
    monkeypatch.chdir(tmp_path / sources.pop(0)[1:] if sources[0].startswith("@") else tmp_path)
    train, val = prepared(*sources)
    assert {letter: fate(letter, train, val) for letter in wanted} == wanted


def random_data_set(rng, root):
    """Each file's path and its part. Names above the data set, and below a part's own name, mislead."""
    spellings = {
        "train": ["train", "Training", "train_set", "wiki.train", "train-00001"],
        "val": ["val", "valid", "VALIDATION", "dev", "val_set"],
        "test": ["test", "testing", "test-set"],
    }
    any_name = ["0", "chunk1", "night_train", "valid_points", "unit_test", "train", "val", "test"]
    files = {}
    for subset in rng.choice([[""], ["de", "en/wiki"]]):
        for part in ["train", *rng.choice([["val"], ["test"], ["val", "test"]])]:
            name = root / subset / rng.choice(spellings[part])
            if rng.random() < 0.3:
                files[Path(f"{name}{rng.choice(['.txt', '.jsonl', '.csv', '.md', '.en', ''])}")] = part
                continue
            for number in range(rng.randint(1, 3)):
                *folders, last = rng.choices(any_name, k=rng.randint(1, 3))
                suffix = rng.choice([".txt", ".jsonl", ".csv", ".md", ".py", ""])
                files[name.joinpath(*folders, f"{last}-{number}{suffix}")] = part
    return files


def random_sources(rng, path):
    """Paths that between them give all that is under `path`."""
    if path.is_file() or rng.random() < 0.4:
        return [path]
    return [source for child in sorted(path.iterdir()) for source in random_sources(rng, child)]


@pytest.mark.parametrize("seed", range(40))
def test_no_held_out_file_is_trained_on_and_every_training_file_is(seed, prepared, tmp_path, monkeypatch):
    rng = random.Random(seed)
    root = tmp_path.joinpath(*rng.choices(["test", "val", "training", "data"], k=rng.randint(1, 3)))
    files = random_data_set(rng, root)
    letters = {part: set() for part in ("train", "val", "test")}
    for letter, (path, part) in zip(LETTERS, files.items(), strict=False):
        write(path, letter * SIZE)
        letters[part].add(letter)
    sources = random_sources(rng, root)
    rng.shuffle(sources)
    monkeypatch.chdir(rng.choice([tmp_path, root, rng.choice(list(files)).parent]))
    sources = [rng.choice([str, os.path.relpath])(source) for source in sources]

    train, val = prepared(*sources)
    assert set(train) == letters["train"]
    assert set(val) == letters["val"] if letters["val"] else set(val) <= letters["train"]

    write(other := tmp_path / "other.txt", "." * SIZE)  # a file of one letter repeats its own last tenth
    options = flags({**SMALL, "batch": 400, "seq-len": 4, "val-data": other, "out": tmp_path / "dump"})
    subprocess.run([ROOT / "train_moe", "dump", "--data", *sources, *options], check=True)
    assert set(letters_in(read_tensors(tmp_path / "dump", ("inputs",))[0]["inputs"])) == letters["train"]


def test_each_source_gives_its_own_share_of_the_held_out_text(prepared, tmp_path, capsys):
    write(tmp_path / "big.txt", "A" * 9999)
    write(tmp_path / "empty.txt", "\ufeff")
    write(tmp_path / "mine.txt", "B" * 99)
    sources = sorted(tmp_path.iterdir())
    assert prepared(*sources) == [{"A": 8999, "B": 89}, {"A": 1000, "B": 10}]
    assert "9,090 tokens to train on, 1,010 held out from the end of each source" in capsys.readouterr().out
    assert prepared(*sources, "--val-fraction", 0.5)[1] == {"A": 5000, "B": 50}


def test_the_trainer_cuts_copies_of_held_out_files_from_the_shards(tool, tmp_path):
    rng = random.Random(0)
    own, val, test = ("".join(rng.choices(letters, k=2000)) for letters in ("AB", "CDEF", "GHIJ"))
    for name, text in {"train.txt": own, "val.csv": val, "backup.jsonl.zst": val}.items():
        write(tmp_path / "D" / name, text)
    write(tmp_path / "far/test.txt", test)
    (tmp_path / "D/linked").symlink_to("../far")
    (tmp_path / "D/all.txt").symlink_to("../far/test.txt")
    (tmp_path / "D/loop").symlink_to(".")
    byte_tokenizer().save(str(tmp_path / "bytes.json"))
    shards = tmp_path / "shards"
    tool(prepare, tmp_path / "D", "--tokenizer", tmp_path / "bytes.json", "--separator", "|", "--out", shards)
    options = flags({**SMALL, "batch": 400, "seq-len": 4, "out": tmp_path / "dump"})
    subprocess.run([ROOT / "train_moe", "dump", "--data", shards, *options], check=True)
    assert set(letters_in(read_tensors(tmp_path / "dump", ("inputs",))[0]["inputs"])) == {"A", "B"}


def test_a_split_that_leaves_too_little_is_named_with_the_way_round(prepared, tmp_path, capsys):
    write(tmp_path / "val/0.txt", "A" * SIZE)
    write(tmp_path / "test/0.txt", "B" * SIZE)
    with pytest.raises(SystemExit, match=r"nothing is left to train on.*--val-fraction"):
        prepared(tmp_path)
    write(tmp_path / "train/0.txt", "")
    with pytest.raises(SystemExit, match=r"too little text.*Names split this data.*--val-fraction"):
        prepared(tmp_path)
    assert set(prepared(tmp_path, "--val-fraction", 0.1)[0]) == {"A"}
    assert "0.txt, named for testing" in capsys.readouterr().err


def test_several_files_need_the_trainer_and_one_does_not(prepared, tmp_path, monkeypatch):
    write(tmp_path / "D/train.txt", "A" * SIZE)
    write(tmp_path / "D/val.txt", "B" * SIZE)
    monkeypatch.setattr("sources.ROOT", tmp_path)
    with pytest.raises(SystemExit, match="run `make`"):
        prepared(tmp_path / "D")
    assert set(prepared(tmp_path / "D/val.txt")[0]) == {"B"}
