"""A text that is encoded in pieces gets the ids of the whole, on seeded text that is hard to cut."""

import random

import pytest
from tokenizers import Regex, normalizers, pre_tokenizers, trainers

import encoding
from conftest import llama_2_tokenizer
from lib.token_table import byte_alphabet, byte_tokenizer

WORDS = [
    "the",
    " the",
    " it's",
    " naïve",
    "e\u0301",
    "\n\n",
    "  ",
    "\t",
    "🙂",
    "2024",
    "...",
    "<|endoftext|>",
]
CHINESE = [*"天地玄黄宇宙洪荒", "日月", "盈昃", "</s>", "<|endoftext|>"]
THREE_DIGITS = r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def mixed_text(seed, runs):
    """Words, Chinese without spaces, and if asked, runs that are longer than the overlap."""
    chance = random.Random(seed)
    kinds = [WORDS, CHINESE, *([["0"], ["ab"], [" "], "0123456789"] if runs else [])]
    return "".join(
        "".join(chance.choices(kind, k=chance.randrange(1500))) for kind in chance.choices(kinds, k=12)
    )


def make_tokenizer(kind):
    corpus = mixed_text(0, runs=True) + mixed_text(1, runs=False)
    if kind in ("llama 2", "metaspace"):
        tokenizer = llama_2_tokenizer(corpus, 200)
        if kind == "metaspace":
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer = byte_tokenizer()
        if kind == "llama 3":
            tokenizer.normalizer = normalizers.NFC()
            split = pre_tokenizers.Split(Regex(THREE_DIGITS), "isolated")
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
        options = {"initial_alphabet": list(byte_alphabet()), "max_token_length": 16, "show_progress": False}
        tokenizer.train_from_iterator([corpus], trainers.BpeTrainer(vocab_size=450, **options))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


@pytest.mark.parametrize("kind", ["gpt-2", "llama 3", "llama 2", "metaspace"])
def test_pieces_give_the_ids_of_the_whole(kind, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE", 701)
    monkeypatch.setattr(encoding, "BATCH", 5000)
    tokenizer = make_tokenizer(kind)
    texts = [mixed_text(seed, runs=True) for seed in range(2, 12)] + ["", "a", "a" * 701, "7" * 2000]
    stream = (part for text in texts for part in (None, text[:1000], text[1000:]))
    found = [token for ids in encoding.encode(stream, tokenizer, [-1]) for token in ids]
    wholes = tokenizer.encode_batch(list(filter(None, texts)), add_special_tokens=False)
    assert found == [token for whole in wholes for token in [-1, *whole.ids]]


@pytest.mark.parametrize("kind", ["gpt-2", "llama 2"])
def test_a_long_text_is_never_held_whole(kind, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE", 1000)
    text = "".join(mixed_text(seed, runs=False) for seed in range(3))
    parts = list(encoding.encode(iter([None, text]), make_tokenizer(kind), []))
    assert max(map(len, parts)) < sum(map(len, parts)) / 10


@pytest.mark.parametrize("form", ["{}", "<s>{}</s>", "<s>{}", "{}</s>", "<s>{}</s>\n", "</s><s>{}"])
def test_records_that_spell_out_bos_and_eos_get_one_of_each(form):
    tokenizer = llama_2_tokenizer("some words")
    stream = [part for word in ("some", "words", "some") for part in (form.format(word), None)]
    ids = [token for part in encoding.encode(iter(stream), tokenizer, [2, 1]) for token in part]
    assert [token for token in ids if token in (1, 2)] == [2, 1] * 3 + [2] * ("}</s>" in form)
