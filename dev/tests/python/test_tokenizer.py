"""The trainers' BPE gives the ids that the tokenizers library gives, or refuses."""

import io
import json
import random
import struct
import subprocess
import unicodedata
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

import unicode_tables
from lib.token_table import byte_tokenizer
from lib.trainer_io import ROOT

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
QWEN = LLAMA3.replace("{1,3}", "")
UNKNOWN = "\U00100000"  # not in the training text, and its first byte has no fallback token
ADDED = [
    AddedToken("<s>", special=True),
    AddedToken("<|end|>", special=True),
    AddedToken("<|end|>!", special=True),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("cafe\u0301 noir", normalized=True),
    AddedToken("end|", normalized=True),
]
PLAIN_WORDS = """
the The THE of and unheard It's don't I'M we'Re they'VE you'll he'd '\u017f 'r '' aaaaaaa
0 7 42 1234567 3.14 1,000 ٣٤٥ ४२ ½ ² Ⅷ \u3007 x2 2x
naïve Straße žluť привет Γειά שלום مرحبا नमस्ते สวัสดี 世界 日本語 한국어 Việt ǅ
if(x){y+=1;} a_b->c </div> #!/bin/sh ... ?! — “quoted” \\n $5 <0x41> <unk> Ġ ▁ ▁▁a
😀 👩\u200d👩\u200d👧 👍🏽 🇨🇿 ❤\ufe0f \0 \x04 \x7f \xad \ufeff \U0010ffff
a\u0323\u0307 a\u0307\u0323 \u0301 \u212b \u0958 \u0344 \u1112\u1161\u11ab \u11a8
"""
WORDS = [
    *PLAIN_WORDS.split(),
    *[token.content for token in ADDED],
    *["café noir", "<|end", "<"],
]
GAPS = [" "] * 12 + [""] * 6 + ["\n", "\r\n", "\n\n", "\t", "  ", "     ", " \n ", "\r", "\v", "\f", "\x1c"]
GAPS += ["\x85", "\xa0", "\u2000", "\u2028", "\u3000", "\u180e", "\u200b"]


def seeded_texts(seed, count):
    rng = random.Random(seed)

    def part():
        word = rng.choice(WORDS)
        if rng.random() < 0.1:
            word = chr(rng.choice([rng.randrange(0x3000), rng.randrange(0xE000, 0x20000)]))
        return unicodedata.normalize("NFD", word) if rng.random() < 0.1 else word

    def text():
        return "".join(rng.choice(GAPS) + part() for _ in range(rng.choice([1, 2, 5, 40]))) + rng.choice(GAPS)

    return ["", *GAPS, *(text() + rng.choice(GAPS) for _ in range(count))]


@cache
def trained_model(byte_level):
    """Trained with no pre-split, so that it has merges across every place where a split must prevent one."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = None if byte_level else normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.ByteLevel(False, use_regex=False) if byte_level else None
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        limit_alphabet=256 if byte_level else 150,
        initial_alphabet=pre.ByteLevel.alphabet() if byte_level else [],
        special_tokens=[] if byte_level else ["<unk>", *(f"<0x{byte:02X}>" for byte in range(0xF4))],
        max_token_length=12,
        show_progress=False,
    )
    tokenizer.train_from_iterator(seeded_texts(0, 2000), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def build(byte_level, pre_tokenizer, normalizer=None, template=None, added=ADDED, shuffled=False, **options):
    vocab, merges = trained_model(byte_level)
    if shuffled:  # a merge may then outrank those that make its parts, and some tokens are out of reach
        merges = random.Random(0).sample(merges, len(merges) * 9 // 10)
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_tokens(added)
    if template:
        ids = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "<|end|>")]
        steps = [processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=ids)]
        tokenizer.post_processor = processors.Sequence(steps) if byte_level else steps[1]
    return tokenizer


def by_pattern(pattern, behavior="isolated", invert=False):
    return pre.Sequence([pre.Split(Regex(pattern), behavior, invert), pre.ByteLevel(False, use_regex=False)])


def llama2(pre_tokenizer, normalizer=None, **options):
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True} | options
    return build(False, pre_tokenizer, normalizer, "<s> $A", **options)


def our_own():
    tokenizer = byte_tokenizer()
    trainer = trainers.BpeTrainer(vocab_size=1024, special_tokens=["<|end|>"], show_progress=False)
    tokenizer.train_from_iterator(seeded_texts(0, 300), trainer)  # some bytes get no token, as in SmolLM2
    return tokenizer


KINDS = {
    "gpt2": lambda: build(True, pre.ByteLevel(False)),
    "our own": our_own,
    "prefix space": lambda: build(
        True, pre.Sequence([pre.Digits(), pre.ByteLevel(True)]), None, "$A <|end|>"
    ),
    "smollm2": lambda: build(True, pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(False)])),
    "neox": lambda: build(True, pre.ByteLevel(False), normalizers.NFC(), added=[*ADDED, "  ", "    "]),
    "llama3": lambda: build(True, by_pattern(LLAMA3), None, "<s> $A", shuffled=True, ignore_merges=True),
    "inverted": lambda: build(True, by_pattern(LLAMA3, "removed", invert=True), shuffled=True),
    "qwen": lambda: build(True, by_pattern(QWEN), normalizers.NFC()),
    "llama2": lambda: llama2(
        None, normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "metaspace first": lambda: llama2(pre.Metaspace(prepend_scheme="first", split=False), shuffled=True),
    "metaspace always": lambda: llama2(pre.Metaspace(prepend_scheme="always"), byte_fallback=False),
    "metaspace never": lambda: llama2(pre.Metaspace(prepend_scheme="never"), fuse_unk=False),
}


@pytest.fixture(scope="module")
def encode(tmp_path_factory):
    """Encodes texts with the trainers' own library, which `make` has built."""
    folder = tmp_path_factory.mktemp("encode")
    sources = [ROOT / "dev/tests/python/programs/encode.c", ROOT / "build/libmoe.a"]
    subprocess.run(["cc", "-I", ROOT, *sources, "-lm", "-o", folder / "encode"], check=True)

    def run(description, count, texts):
        tensors = {
            "tokenizer.offsets": np.zeros(count + 1, np.int32),
            "tokenizer.bytes": np.zeros(0, np.uint8),
            "tokenizer.json": np.frombuffer(description.encode(), np.uint8),
        }
        save_file(tensors, folder / "tokenizer")
        stream = b"".join(struct.pack("<Q", len(text)) + text for text in map(str.encode, texts))
        result = subprocess.run([folder / "encode", folder / "tokenizer"], input=stream, capture_output=True)
        if result.returncode:
            raise ValueError(f"status {result.returncode}: {result.stderr.decode()}")
        out = io.BytesIO(result.stdout)
        return [
            np.frombuffer(out.read(4 * struct.unpack("<Q", out.read(8))[0]), "<i4").tolist() for _ in texts
        ]

    return run


def assert_same_ids(encode, tokenizer, texts, description=None):
    found = encode(description or tokenizer.to_str(), tokenizer.get_vocab_size(), texts)
    for text, ids, expected in zip(texts, found, tokenizer.encode_batch_fast(texts), strict=True):
        if ids != expected.ids:
            pytest.fail(f"{text[:300]!a}: {ids[:99]}, expected {expected.ids[:99]}")


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_the_librarys(encode, kind):
    runs = [
        unit * 3001
        for unit in ("a", " ", "\n ", "7", "<", "\u0323\u0307", "世", UNKNOWN, f"{UNKNOWN}\U000f0000a")
    ]
    assert_same_ids(encode, KINDS[kind](), seeded_texts(1, 1500) + runs)


def test_an_older_spelling_of_the_file_reads_the_same(encode):
    tokenizer = KINDS["metaspace always"]()
    old = json.loads(tokenizer.to_str())
    old["model"]["merges"] = [" ".join(merge) for merge in old["model"]["merges"]]
    old["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    del old["model"]["type"]
    assert_same_ids(encode, tokenizer, seeded_texts(2, 200), json.dumps(old, indent=1, sort_keys=True))


def test_nfc_is_the_librarys(encode):
    decomposed = unicode_tables.decompositions()
    marks = [chr(c) for c in range(0x20000) if unicodedata.combining(chr(c))]
    jamo = [chr(c) for c in [*range(0x10FF, 0x1114), *range(0x1160, 0x1177), *range(0x11A7, 0x11C4)]] + [
        "가",
        "각",
    ]
    pools = [list(decomposed), list(decomposed.values()), marks, list("".join(decomposed.values())), jamo]
    rng = random.Random(0)
    mixed = ["".join(rng.choice(rng.choice(pools)) for _ in range(200)) for _ in range(300)]
    texts = [" ".join(pool) for pool in pools] + mixed + ["".join(rng.choices(jamo, k=20000))]
    tokenizer = byte_tokenizer()
    tokenizer.normalizer = normalizers.NFC()
    assert_same_ids(encode, tokenizer, texts)


def test_the_unicode_tables_are_current(capsys):
    unicode_tables.main()
    assert (
        ROOT / "moe/base/unicode_tables.h"
    ).read_text().splitlines() == capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("model.type", "Unigram", "Unigram"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.unk_token", "missing", "no id for 'missing'"),
        ("model.vocab.a", 1 << 32, "outside its vocabulary"),
        ("model.vocab.a", -1, "outside its vocabulary"),
        ("model.vocab.a", 0, "twice"),
        ("model.merges", [["a", "missing"]], "no id for 'missing'"),
        ("normalizer", {"type": "NFKC"}, "normalizer, 'NFKC'"),
        ("normalizer", {"type": "Sequence", "normalizers": [{"type": "NFC"}] * 5000}, "10,000 values"),
        ("pre_tokenizer", {"type": "Whitespace"}, "pre-tokenizer, 'Whitespace'"),
        ("pre_tokenizer", {"type": "Split", "pattern": {"Regex": "a+"}, "behavior": "Isolated"}, "'a[+]'"),
        ("post_processor", {"type": "RobertaProcessing"}, "RobertaProcessing"),
        ("added_tokens", [{"id": 0, "content": "a", "single_word": True}], "single_word"),
        ("added_tokens", [{"id": 0, "content": "a" * 257}], "256 bytes"),
        ("added_tokens", [{"id": 256, "content": "<a>"}], "outside its vocabulary"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(encode, path, value, cause):
    place = description = json.loads(byte_tokenizer().to_str())
    *parents, key = path.split(".")
    for parent in parents:
        place = place[parent]
    place[key] = value
    with pytest.raises(ValueError, match=f"status 1: .*{cause}.*--prompt-ids.*prepare.py"):
        encode(json.dumps(description), 256, ["a"])


@pytest.mark.parametrize(("start", "unit", "cause"), [("", "[", "nesting"), ("[", "0,", "million values")])
def test_json_past_the_limits_is_refused(encode, start, unit, cause):
    with pytest.raises(ValueError, match=f"status 1: .*tokenizer.json is malformed.*{cause}"):
        encode(start + unit * 10_000_001, 256, ["a"])
