"""--train-bpe, beside the tokenizers library's own learner."""

import random

import pytest
from gguf import GGUFReader
from transformers import AutoTokenizer

import hf
from bpe import train_bpe
from conftest import SMALL, evaluate, trainer
from lib.token_table import stored_tokenizer, token_bytes
from lib.trainer_io import ROOT, read_tensors


def learn(text, size, folder):
    (data := folder / "data.txt").write_text(text)
    options = {"data": data, "val-data": ROOT / "LICENSE", "train-bpe": size, "steps": 1, "length": 0}
    trainer("train", SMALL | options | {"out": folder / "run"})
    return read_tensors(folder / "run", ("tokenizer.",))


def seeded_words():
    """Runs of one letter, where pairs overlap, and characters of several bytes."""
    rng = random.Random(0)
    words = ["".join(rng.choices("aaab é世\"\\'s1\n", k=rng.randint(1, 12))) for _ in range(3000)]
    return " ".join(rng.choices(words, [1 / n for n in range(1, 3001)], k=20000))


@pytest.mark.parametrize(("kind", "size"), [("code", 400), ("code", 2000), ("seeded", 1000)])
def test_it_compresses_as_the_library_does(kind, size, tmp_path):
    text = seeded_words() if kind == "seeded" else (ROOT / "train_moe.c").read_text()
    tensors, metadata = learn(text, size, tmp_path)
    ours = stored_tokenizer(tensors, metadata)
    ids = ours.encode(text).ids
    assert ours.get_vocab_size() == size and ours.decode(ids) == text
    assert len(ids) == pytest.approx(len(train_bpe([text], size).encode(text).ids), rel=0.01)
    assert b"".join(token_bytes(ours)) == tensors["tokenizer.bytes"].tobytes()
    assert evaluate(tmp_path / "run", tmp_path / "data.txt")["tokens"] == len(ids) - 1


def test_it_is_exported(tool, text, tmp_path):
    ours = stored_tokenizer(*learn(text.read_text(), 300, tmp_path))
    tool(hf, "export", tmp_path / "run", tmp_path / "hf")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "hf")
    assert theirs.encode(text.read_text()) == ours.encode(text.read_text()).ids and theirs.eos_token_id == 299
    tool(hf, "export", tmp_path / "run", tmp_path / "model.gguf")
    fields = GGUFReader(tmp_path / "model.gguf").fields
    assert fields["tokenizer.ggml.pre"].contents() == "gpt-2"
    assert len(fields["tokenizer.ggml.merges"].contents()) == 300 - 257
