"""Export for llama.cpp, judged by the real program. `make check-llama` installs it, and names its folder."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

import hf
import prepare
from bpe import train_bpe
from conftest import assert_close, trainer
from hf_models import ONE_OF_EACH, PUBLISHED, random_options, save_chat_model, save_model
from lib.gguf_vocabulary import LLAMA_3_WORDS
from lib.token_table import byte_tokenizer, stored_tokenizer, token_bytes, tokenizer_tensors
from lib.trainer_io import read_tensors

pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")

PROGRAMS = os.environ.get("LLAMA_BIN")
IN_FP32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1]
SAMPLE = "It's naïve:  12345 words,\n\n\t日本語 (x1=20) I'LL<|endoftext|> end"


def llama(program, file, *arguments):
    command = [Path(PROGRAMS) / f"llama-{program}", "--model", file, *map(str, arguments)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout


def unescaped(output):
    """`sample` prints \\xNN for a byte that is unsafe in a terminal."""
    return re.sub(rb"\\x([0-9a-fA-F]{2})", lambda match: bytes.fromhex(match[1].decode()), output)


def assert_same_text(checkpoint, file, prompt, length=24):
    """llama.cpp prints no NUL, and may exit with its last tokens unprinted. Its session file has all."""
    session = file.with_suffix(".session")
    greedy = ["--prompt", prompt, "--predict", length + 1, "--temp", 0, "--no-conversation", "--special"]
    saving = ["--prompt-cache", session, "--prompt-cache-all", "--no-display-prompt", "--ctx-size", 256]
    printed = llama("completion", file, *greedy, *saving, *IN_FP32)
    _magic, _version, count = np.fromfile(session, np.int32, 3)
    ids = np.fromfile(session, np.int32, count, offset=12).tolist()

    tokenizer = stored_tokenizer(*read_tensors(checkpoint, ("tokenizer.",)))
    start, tokens = len(tokenizer.encode(prompt).ids), token_bytes(tokenizer)
    assert ids[:start] == tokenizer.encode(prompt).ids and len(ids) > start
    theirs = b"".join(tokens[token] for token in ids[start : start + length])
    options = {"checkpoint": checkpoint, "prompt": prompt, "length": length, "temperature": 0, "seq-len": 99}
    assert unescaped(trainer("sample", options).encode()) == prompt.encode() + theirs + b"\n"
    visible = theirs.replace(b"\0", b"")
    assert printed.startswith(visible) or visible.startswith(printed)


def assert_same_last_logits(checkpoint, file, text):
    """For a byte model."""
    ascii_text = file.with_suffix(".txt")
    ascii_text.write_bytes(text.read_bytes().decode().encode("ascii", "ignore"))
    trainer("dump", {"checkpoint": checkpoint, "data": ascii_text, "out": file.with_suffix(".dump")})
    dump = load_file(file.with_suffix(".dump"))
    row = dump["inputs"][0].tolist()
    llama(
        "debug",
        file,
        "--prompt",
        bytes(row).decode(),
        "--save-logits",
        "--logits-output-dir",
        file.parent,
        *IN_FP32,
    )
    assert_close(
        np.fromfile(file.with_name(f"llamacpp-{file.stem}.bin"), np.float32), dump["logits"][len(row) - 1]
    )


def their_ids(file, sample):
    return json.loads(llama("tokenize", file, "--prompt", sample, "--ids", "--log-disable"))


def assert_same_ids(file, tokenizer, sample):
    assert their_ids(file, sample) == tokenizer.encode(sample).ids


def with_tokenizer(checkpoint, tokenizer, stops=()):
    tensors, metadata = read_tensors(checkpoint)
    save_file(tensors | tokenizer_tensors(tokenizer, stops), checkpoint, metadata | {"tokenizer": "table"})


def sentencepiece(merges=(("▁", "a"),), added=(), **parts):
    """The least of Llama 2's kind, with some of its parts replaced."""
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(merges), byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.add_special_tokens([*tokens[:3], *added])
    return tokenizer


def flagged(**flags):
    return sentencepiece(added=[AddedToken("<x>", **flags)])


def metaspace(scheme):
    return sentencepiece(normalizer=None, pre_tokenizer=pre_tokenizers.Metaspace("▁", scheme, split=False))


def with_nfc():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


APPENDING = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
# A tokenizer, a text, and export's one note on them. Where that is None, llama.cpp gives the same ids.
DIFFERENCES = [
    (flagged(), " a <x> a<x>a</s>a", None),
    (metaspace("never"), " a</s>a", None),
    (flagged(rstrip=True), "<x> a", "keep the white space after '<x>'"),
    (flagged(lstrip=True), "a <x>", "keep the white space before '<x>'"),
    (flagged(single_word=True), "a<x>a", "inside words for '<x>'"),
    (flagged(normalized=True), "a <x>", "spaces differently around '<x>'"),
    (metaspace("first"), "a</s>a", "after every special token"),
    (metaspace("always"), " a", "before a text that starts with one"),
    (sentencepiece(post_processor=APPENDING), "a", "not put '</s>' after a text"),
    (sentencepiece(merges=[]), "a", "such as '▁' and 'a'"),
    (with_nfc(), "e\u0301", "NFC"),
]


@pytest.fixture
def export_with(make_checkpoint, tool, tmp_path, capsys):
    """Returns the file, and what export says that llama.cpp will do otherwise."""

    def export(tokenizer, stops=()):
        with_tokenizer(checkpoint := make_checkpoint({"vocab-size": 300}), tokenizer, stops)
        tool(hf, "export", checkpoint, tmp_path / "model.gguf")
        return tmp_path / "model.gguf", re.findall("llama.cpp will (.*)", capsys.readouterr().err)

    return export


@pytest.mark.skipif(not PROGRAMS, reason="`make check-llama` runs these")
class TestInLlamaCpp:
    @pytest.mark.parametrize(
        "options",
        [{}, {"recipe": "fast"}, *ONE_OF_EACH.values(), *map(random_options, range(100, 116))],
    )
    def test_byte_models(self, options, make_checkpoint, tool, tmp_path, text):
        checkpoint = make_checkpoint(options)
        tool(hf, "export", checkpoint, tmp_path / "model.gguf")
        assert_same_last_logits(checkpoint, tmp_path / "model.gguf", text)
        assert_same_text(checkpoint, tmp_path / "model.gguf", "naïve \\ words")

    @pytest.mark.parametrize("options", [{}, {"experts": 1, "tie-embeddings": "yes"}, {"vocab-size": 999}])
    def test_our_own_bpe(self, options, make_checkpoint, tool, tmp_path, text):
        tool(prepare, text, "--out", tmp_path / "shards", "--train-bpe", 300)
        checkpoint = make_checkpoint({"data": tmp_path / "shards", **options})
        tool(hf, "export", checkpoint, tmp_path / "model.gguf")
        words = text.read_text(encoding="utf-8")
        tokenizer = Tokenizer.from_file(str(tmp_path / "shards/tokenizer.json"))
        assert_same_ids(tmp_path / "model.gguf", tokenizer, SAMPLE + words[:300])
        assert_same_text(checkpoint, tmp_path / "model.gguf", words[:30])

    @pytest.mark.parametrize(("kind", "changes"), PUBLISHED.values(), ids=PUBLISHED)
    def test_imported_models(self, kind, changes, tool, tmp_path):
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens(["<|endoftext|>"])
        save_model(tmp_path / "hf", kind, vocab_size=260, bos_token_id=None, eos_token_id=256, **changes)
        tokenizer.save(str(tmp_path / "hf/tokenizer.json"))
        tool(hf, "import", tmp_path / "hf", tmp_path / "ours")
        tool(hf, "export", tmp_path / "ours", tmp_path / "model.gguf")
        assert_same_text(tmp_path / "ours", tmp_path / "model.gguf", "some words")

    def test_llama_2s_tokenizer_and_a_chat_template(self, tool, tmp_path, text):
        stops = save_chat_model(tmp_path / "hf", text)
        tool(hf, "import", tmp_path / "hf", tmp_path / "ours")
        tool(hf, "export", tmp_path / "ours", file := tmp_path / "model.gguf")
        words = text.read_text(encoding="utf-8")
        assert_same_ids(
            file, Tokenizer.from_file(str(tmp_path / "hf/tokenizer.json")), words[:300] + "日本語"
        )
        assert_same_text(tmp_path / "ours", file, words[:30])
        fields = {name: field.contents() for name, field in GGUFReader(file).fields.items()}
        assert [fields[f"tokenizer.ggml.{role}_token_id"] for role in ("eot", "eos")] == stops
        assert "<|user|>" in fields["tokenizer.chat_template"] and fields["llama.context_length"] == 999

    @pytest.mark.parametrize("kind", ["digits", "llama 3", "llama 3 by merges", "qwen"])
    def test_other_ways_to_split_words(self, kind, make_checkpoint, tool, tmp_path):
        tokenizer = train_bpe([SAMPLE.replace("<|endoftext|>", ""), "1234 345"], 300)
        pattern = Regex(LLAMA_3_WORDS.replace("{1,3}", "") if kind == "qwen" else LLAMA_3_WORDS)
        first = pre_tokenizers.Digits(True) if kind == "digits" else pre_tokenizers.Split(pattern, "isolated")
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "digits")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, last])
        if kind == "llama 3":
            tokenizer.model.ignore_merges = True
            tokenizer.post_processor = processors.TemplateProcessing(
                "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
            )
        with_tokenizer(checkpoint := make_checkpoint({"vocab-size": 300}), tokenizer)
        tool(hf, "export", checkpoint, tmp_path / "model.gguf")
        assert_same_ids(tmp_path / "model.gguf", tokenizer, SAMPLE)

    @pytest.mark.parametrize(("tokenizer", "sample", "said"), DIFFERENCES)
    def test_ids_differ_just_where_export_says(self, tokenizer, sample, said, export_with):
        file, notes = export_with(tokenizer)
        assert [said in note for note in notes] == ([True] if said else [])
        assert (their_ids(file, sample) != tokenizer.encode(sample).ids) == bool(said)

    def test_a_model_of_bare_ids_loads(self, tool, tmp_path):
        save_model(tmp_path / "hf")
        tool(hf, "import", tmp_path / "hf", tmp_path / "ours")
        tool(hf, "export", tmp_path / "ours", tmp_path / "model.gguf")
        output = llama("bench", tmp_path / "model.gguf", "-p", 0, "-n", 2, "-r", 1, "-t", 1, "-o", "json")
        assert json.loads(output)[0]["n_gen"] == 2


def test_export_says_where_llama_cpp_stops_otherwise(export_with):
    _, notes = export_with(sentencepiece(added=["<x>", "<|im_end|>"]), stops=[2, 0, 1, 262])
    assert notes == ["not stop at '<x>'", "also stop at '<|im_end|>'"]


def test_glm4moe_has_the_scale_that_older_builds_need(make_checkpoint, tool, tmp_path):
    tool(hf, "export", make_checkpoint({"gate": "sigmoid", "gate-scale": 2}), file := tmp_path / "model.gguf")
    assert GGUFReader(file).fields["glm4moe.expert_weights_scale"].contents() == 1


def test_what_llama_cpp_lacks_is_refused(make_checkpoint, tool, tmp_path):
    for options, cause in [({"routing": "expert"}, "--routing expert"), ({"experts": 513}, "--experts 513")]:
        with pytest.raises(SystemExit, match=f"llama.cpp cannot express {cause}"):
            tool(hf, "export", make_checkpoint(options), tmp_path / "model.gguf")
    spaced = byte_tokenizer()
    spaced.pre_tokenizer = pre_tokenizers.Whitespace()
    endless = byte_tokenizer()
    endless.add_tokens(["word"])
    pieces = Tokenizer(models.WordPiece({"a": 0, "[UNK]": 1}))
    for tokenizer, cause in [
        (spaced, "pre_tokenizer.*Whitespace"),
        (endless, "no end-of-text"),
        (pieces, "WordPiece"),
    ]:
        with_tokenizer(checkpoint := make_checkpoint({"vocab-size": 300}), tokenizer)
        with pytest.raises(SystemExit, match=cause):
            tool(hf, "export", checkpoint, tmp_path / "model.gguf")
    assert not any(path.is_file() for path in tmp_path.iterdir())


def test_a_file_is_never_overwritten(make_checkpoint, tool, tmp_path):
    (file := tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(SystemExit, match="already exists"):
        tool(hf, "export", make_checkpoint({}), file)
    assert file.read_text() == "mine"
