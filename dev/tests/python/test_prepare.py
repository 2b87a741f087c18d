"""data/prepare.py. Its downloads come from a server on loopback."""

import csv
import gzip
import hashlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path
from random import Random
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer, decoders, models

import bpe
import encoding
import prepare
import sources
from conftest import SMALL, llama_2_tokenizer, trainer
from lib.token_table import byte_tokenizer, token_bytes
from lib.trainer_io import ROOT, flags, read_tensors

DOCUMENTS = ["Once upon a time,\nthere was a café.", "日本語 🙂", "2024-01-02", 'The "end".'] * 3
LINES = "".join(json.dumps({"id": i, "text": t}, ensure_ascii=False) + "\n" for i, t in enumerate(DOCUMENTS))
JOINED = "".join("<|endoftext|>" + document for document in DOCUMENTS)


def table(delimiter=","):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows([("id", "text"), *enumerate(DOCUMENTS)])
    return output.getvalue()


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def read_shards(folder):
    arrays = []
    for path in [*sorted(folder.glob("train_*.bin")), folder / "val_000000.bin"]:
        magic, version, size, *padding = np.fromfile(path, "<i4", 256)
        arrays.append(
            np.fromfile(path, {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version], offset=1024)
        )
        assert len(arrays[-1]) == size
        assert not any(padding)
    return arrays


def decoded(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.decode(np.concatenate(read_shards(folder)).tolist(), skip_special_tokens=False)


def texts_in(path):
    return list(filter(None, sources.read(sources.find([path], path.parent), "text")))


@pytest.fixture
def run(tool, tmp_path):
    """Prepares into a new folder, and returns it."""
    numbers = count()

    def prepared(*arguments):
        out = tmp_path / "out" / str(next(numbers))
        tool(prepare, *arguments, "--out", out, *([] if "--tokenizer" in arguments else ["--train-bpe", 320]))
        return out

    return prepared


class Hub(BaseHTTPRequestHandler):
    """As much of the Hugging Face hub as it takes to stream from a repository that holds `server.files`."""

    def answer(self, path):
        files, commit = self.server.files, "c" * 40
        if not path.startswith("/api/"):
            return next((content for name, content in files.items() if path.endswith(f"/{name}")), None)
        entries = [{"type": "file", "path": name, "size": len(files[name]), "oid": commit} for name in files]
        if "/tree/" in path and path.endswith((commit, "main")):
            return json.dumps(entries).encode()
        return None if "/tree/" in path else json.dumps({"id": "any/name", "sha": commit}).encode()

    def do_GET(self):
        self.server.requests.append(self.path)
        content = self.answer(unquote(urlsplit(self.path).path))
        self.send_response(404 if content is None else 200)
        if content is None:
            content = b""
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_HEAD = do_GET


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as http:
        http.files, http.requests, http.url = {}, [], f"http://127.0.0.1:{http.server_port}"
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        yield http
        http.shutdown()


@pytest.mark.parametrize("name", ["{}.jsonl", "data/{}-00000-of-00001.jsonl", "{}/0.jsonl"])
def test_files_named_for_validation_are_held_out(run, tmp_path, name):
    for split, content in {
        "train": LINES,
        "validation": '{"text": "ZZZ"}\n' * 9,
        "test": '{"text": "QQQ"}',
    }.items():
        path = tmp_path / "set" / name.format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content, encoding="utf-8")
    out = run(tmp_path / "set")
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    train, val = (tokenizer.decode(ids.tolist(), skip_special_tokens=False) for ids in read_shards(out))
    assert (train, val) == (JOINED, "<|endoftext|>ZZZ" * 9)
    assert tokenizer.token_to_id("ZZ") is None
    pooled = decoded(run(tmp_path / "set", "--val-fraction", 0.1))
    assert "ZZZ" in pooled
    assert "QQQ" not in pooled


def test_shards_hold_the_tokenizers_own_split(run, text, monkeypatch):
    monkeypatch.setattr(encoding, "PIECE", 600)
    monkeypatch.setattr(encoding, "BATCH", 1000)
    out = run(text, "--shard-tokens", 400)
    *train, val = read_shards(out)
    tokenizer = Tokenizer.from_file(str(out / "tokenizer.json"))
    expected = tokenizer.encode("<|endoftext|>" + text.read_text(encoding="utf-8")).ids
    assert tokenizer.get_vocab_size() == 320
    assert np.concatenate([*train, val]).tolist() == expected
    assert {len(shard) for shard in train[:-1]} == {400}
    assert len(val) == round(len(expected) / 10)

    tokenizer.enable_truncation(4)  # as many a published tokenizer.json has it
    tokenizer.save(str(out / "tokenizer.json"))
    limited = run(text, "--tokenizer", out, "--max-tokens", 500, "--val-fraction", 0.2)
    assert [shard.tolist() for shard in read_shards(limited)] == [expected[:400], expected[400:500]]


def test_the_printed_command_trains_a_model_that_speaks_text(run, text, tmp_path, capsys):
    out = run(text)
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    options = flags({**SMALL, "steps": 2, "out": tmp_path / "run"})
    result = subprocess.run([*command, *options], cwd=ROOT, check=True, capture_output=True, text=True)
    train, val = read_shards(out)
    assert f"{len(train)} tokens to train on, {len(val)} held out, vocabulary 320" in result.stderr
    shutil.rmtree(out)
    prompt = "naïve 日本語 " + text.read_text(encoding="utf-8")[:30]
    assert trainer("sample", {"checkpoint": tmp_path / "run", "prompt": prompt, "length": 0}) == prompt + "\n"


def test_a_large_vocabulary_gets_wide_shards(run, tmp_path):
    vocabulary = {f"<{i}>": i for i in range(70_000)} | {"a": 70_000, "|": 70_001}
    Tokenizer(models.BPE(vocabulary, [])).save(str(tmp_path / "wide.json"))
    (tmp_path / "a.txt").write_text("a" * 199)
    arguments = tmp_path / "a.txt", "--tokenizer", tmp_path / "wide.json"
    with pytest.raises(SystemExit, match="--separator"):
        run(*arguments)
    out = run(*arguments, "--separator", "|")
    assert np.concatenate(read_shards(out)).tolist() == [70_001] + [70_000] * 199
    assert read_tensors(out / "tokenizer.safetensors")[0]["tokenizer.stop_ids"].tolist() == [70_001]


@pytest.mark.parametrize(("arguments", "opening"), [([], [2, 1]), (["--separator", "<s>"], [1])])
def test_documents_start_as_prompts_do(arguments, opening, run, text, tmp_path):
    tokenizer = llama_2_tokenizer(text.read_text(encoding="utf-8"))
    tokenizer.save(str(tmp_path / "llama.json"))
    (tmp_path / "in.jsonl").write_text(LINES, encoding="utf-8")
    out = run(tmp_path / "in.jsonl", "--tokenizer", tmp_path / "llama.json", *arguments)
    expected = [token for document in DOCUMENTS for token in opening[:-1] + tokenizer.encode(document).ids]
    assert np.concatenate(read_shards(out)).tolist() == expected
    assert expected[: len(opening)] == opening


def test_a_text_and_a_record_that_spell_out_bos_get_one(run, tmp_path):
    llama_2_tokenizer("some words").save(str(tmp_path / "llama.json"))
    document = "<s>" + "some words " * 20
    for name, content in {"in.txt": document, "in.jsonl": json.dumps({"text": document})}.items():
        (tmp_path / name).write_text(content)
        train, _ = read_shards(run(tmp_path / name, "--tokenizer", tmp_path / "llama.json"))
        assert [token for token in train if token in (1, 2)] == [2, 1]


def test_a_run_lends_its_tokenizer_and_separator(run, text, tmp_path):
    first = run(text, "--separator", "|")
    trainer("train", {**SMALL, "data": first, "steps": 1, "length": 0, "out": tmp_path / "run"})
    for source in (tmp_path / "run", tmp_path / "run/checkpoint.safetensors"):
        again = run(text, "--tokenizer", source)
        assert all(path.read_bytes() == (again / path.name).read_bytes() for path in first.iterdir())


def test_token_bytes():
    assert token_bytes(byte_tokenizer()) == [bytes([byte]) for byte in range(256)]
    llama = Tokenizer(models.BPE({"<0xE6>": 0, "▁the": 1, "é": 2, "▁": 4}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    llama.decoder = decoders.Sequence(steps)
    assert token_bytes(llama) == [b"\xe6", b" the", "é".encode(), b"", b" "]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.jsonl", LINES.encode()),
        ("windows [1].JSONL", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("blanks.jsonl", ("\n" + LINES.replace("\n", '\n\n  \n{"text": ""}\n').rstrip()).encode()),
        ("mixed.jsonl", LINES.replace('"id": 3', '"id": "three"').encode()),
        ("packed.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("frames.jsonl.zst", zstd(LINES[:100]) + zstd(LINES[100:])),
        ("part.jsonl.002", LINES.encode()),
        ("odd.jsonl", LINES.replace('"id": 11', '"id": 1.5, "new": {"x": [NaN, null]}').encode()),
        ("plain.csv", table().encode()),
        ("excel.CSV", ("\r\n" + table(";") + ";\r\n\r\n").encode("utf-8-sig")),
        ("typed.csv", re.sub(r"(?m)^(\d+|id),", r"\1, ", table()).replace("text", "Text").encode()),
        ("tabs.tsv.gz", gzip.compress(table("\t").encode(), mtime=0)),
        ("null.jsonl", ('{"text": null}\n' + LINES + '{"id": 1, "text": null}').encode()),
        ("title.csv", ("Stories, 2024\n\nAll of them;\n" + table(";")).encode()),
        ("title.tsv", ("Stories\t\n" + table("\t")).encode()),
        ("sep.csv", ("sep=;\n" + table(";")).encode("utf-8-sig")),
        ("pipes.csv", ("sep=|\n" + table("|")).encode()),
        ("array.json", json.dumps([{"text": text} for text in DOCUMENTS], indent=1).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_records_as_people_save_them(name, content, run, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert decoded(run(tmp_path / name)) == JOINED


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ('id\ttext\n1\t"Hello," she said.\n2\t"Yes"\n', ['"Hello," she said.', '"Yes"']),
        ('text\tid\n"Hello\t1\nsecond\t2\n', ['"Hello', "second"]),
        ('text\n"Hello," she said.\nWell, well\n', ['"Hello," she said.', "Well, well"]),
        ('id\ttext\n1\t"""Hello,"" she said."\n', ['"Hello," she said.']),
        ('text\n"two\nlines"\n', ["two\nlines"]),
    ],
)
def test_a_tsv_may_quote_its_cells_or_not(content, texts, tmp_path):
    (tmp_path / "in.tsv").write_text(content)
    assert texts_in(tmp_path / "in.tsv") == texts


def test_a_bpe_is_trained_on_words_of_bounded_length():
    """A longer word costs its square. Whole, this one would end as a single token."""
    genome = "".join(Random(0).choices("ACGT", k=4 * bpe.LONGEST_WORD))
    tokenizer = bpe.train_bpe([genome], 2000)
    assert max(map(len, tokenizer.get_vocab())) == bpe.LONGEST_WORD
    assert json.loads(tokenizer.to_str())["pre_tokenizer"]["type"] == "ByteLevel"


@pytest.mark.parametrize("options", [[], ["--val-fraction", 0.4], ["--max-tokens", 700]])
@pytest.mark.parametrize("repeats", [3, 60])
def test_a_bpe_learns_nothing_from_the_ends_that_are_held_out(options, repeats, run, tmp_path, monkeypatch):
    """With many repeats, a source's last tenth in tokens is most of its bytes."""
    for name, numbers in {"a": range(1000, 1200), "b": range(2000, 2100)}.items():
        (tmp_path / name).write_text(" ".join([*map(str, numbers), *[name * 32] * repeats]))
    learnt = []

    def recording(stream, vocab_size, train_bpe=bpe.train_bpe):
        learnt[:] = filter(None, stream)  # of the last tokenizer, which is the one that is kept
        return train_bpe(learnt, vocab_size)

    monkeypatch.setattr(bpe, "train_bpe", recording)
    out = run(tmp_path / "a", tmp_path / "b", *options)
    train, _ = read_shards(out)
    trained_on = Tokenizer.from_file(str(out / "tokenizer.json")).decode(train.tolist())
    assert len(learnt[0]) > 500
    assert all(text in trained_on for text in learnt)


def test_a_limit_that_is_not_reached_leaves_the_bpe_as_it_is(run, tmp_path):
    """The first source has more bytes than the limit, and both together have fewer tokens."""
    (tmp_path / "a").write_text("some words again " * 200)
    (tmp_path / "b").write_text("другие слова " * 200)
    plain, limited = (run(tmp_path / "a", tmp_path / "b", *more) for more in ([], ["--max-tokens", 3000]))
    assert (plain / "tokenizer.json").read_bytes() == (limited / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("record", ["7", "7<|endoftext|>"])
def test_separators_do_not_shrink_what_a_bpe_holds_out(record, run, tmp_path):
    (tmp_path / "in.jsonl").write_text(f'{{"text": "{record}"}}\n' * 3000)
    assert [*map(len, read_shards(run(tmp_path / "in.jsonl", "--max-tokens", 1000)))] == [900, 100]


def test_a_name_cannot_control_the_terminal(run, tmp_path, capsys):
    name, shown = os.fsdecode(b"\x1b[2J\xc2\x9b\xff"), r"\x1b[2J\xc2\x9b\xff"
    for split in ("train", "val", "test"):
        (tmp_path / f"{split}{name}.txt").write_text(f"{split} words")
    run(*tmp_path.iterdir())
    out, err = capsys.readouterr()
    assert f"val{shown}.txt" in out
    assert f"test{shown}.txt" in err
    with pytest.raises(SystemExit, match=re.escape(shown)):
        run(tmp_path / name)


def test_unused_fields_may_change_late_in_a_long_file(tmp_path):
    """A reader that infers a schema does so from its first block, of ten megabytes."""
    line = json.dumps({"text": "a", "score": 1, "note": None, "padding": "x" * 10_000}) + "\n"
    (tmp_path / "in.jsonl").write_text(line * 1200 + '{"text": "b", "score": 1.5, "note": "x", "new": NaN}')
    assert "".join(texts_in(tmp_path / "in.jsonl")) == "a" * 1200 + "b"


def test_the_last_suffix_decides_and_a_file_is_read_once(run, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/notes.json.txt").write_text(LINES, encoding="utf-8")
    (tmp_path / "in/same.txt").symlink_to("notes.json.txt")
    assert decoded(run(tmp_path / "in", tmp_path / "in/notes.json.txt")) == "<|endoftext|>" + LINES


def test_a_csv_with_another_field_and_a_long_cell(run, tmp_path):
    story = " ".join(map(str, range(30_000)))
    (tmp_path / "in.csv").write_text(f"id, story\n1,{story}\n")
    with pytest.raises(SystemExit, match=r"'text'.*'id, story'.*--text-field"):
        run(tmp_path / "in.csv")
    assert decoded(run(tmp_path / "in.csv", "--text-field", "story")) == "<|endoftext|>" + story


def test_a_checkouts_pictures_are_skipped_and_its_lfs_pointers_refused(run, tmp_path, capsys):
    (tmp_path / "in").mkdir()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    files = {"a.jsonl": LINES.encode(), "b.png": b"\x89PNG\0", "c.pdf": b"%PDF-1.4 text", "d.jpg": pointer}
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    assert decoded(run(tmp_path / "in")) == JOINED
    assert "skipped 3 of the files" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=r"c\.pdf: expected text"):
        run(tmp_path / "in/c.pdf")
    (tmp_path / "in/e.jsonl").write_bytes(pointer)
    with pytest.raises(SystemExit, match=r"e\.jsonl: is a Git LFS pointer"):
        run(tmp_path / "in")


def test_a_folder_of_windows_text_files(run, tmp_path):
    (tmp_path / "in").mkdir()
    for number, document in enumerate(DOCUMENTS):
        (tmp_path / f"in/{number:02}.txt").write_text(document, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "in/.DS_Store").write_bytes(b"\0\1")
    (tmp_path / "in/empty.txt").touch()
    assert decoded(run(tmp_path / "in")) == JOINED


def test_parquet_with_another_field(run, tmp_path):
    parquet.write_table(pa.table({"story": [None, *DOCUMENTS]}), tmp_path / "in.parquet")
    with pytest.raises(SystemExit, match=r"has no 'text'.*'story'.*--text-field"):
        run(tmp_path / "in.parquet")
    assert decoded(run(tmp_path / "in.parquet", "--text-field", "story")) == JOINED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("latin.txt", "café au lait".encode("latin-1"), "not UTF-8"),
        ("wide.txt", LINES.encode("utf-16"), "not UTF-8"),
        ("bare.txt", "plain words".encode("utf-16-le"), "NUL"),
        ("wide.jsonl", LINES.encode("utf-16"), "not UTF-8"),
        ("latin.jsonl", '{"text": "café"}\n'.encode("latin-1") * 20, "line 1.* not valid UTF-8"),
        ("half.jsonl", (LINES + '{"text": "\\ud83d"}').encode(), "line 13.* not valid UTF-8"),
        ("cut.jsonl", LINES[:-9].encode(), "line 12, column .* not valid JSON"),
        ("cut.jsonl.zst", zstd(LINES)[:-9], "[Tt]runcated"),
        ("array.json", b'\n[{"text": "a"},\n{"text": "b"]', "line 3, column 13"),
        ("bare.jsonl", b'{"text": "a"}\n\n"b"', "line 3 is of type str"),
        ("comma.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "line 4 .* 3 cells"),
        ("one.csv", b"text\nWell, well\n", "line 2 .* ',' in it must be in double quotes"),
        ("cell.csv", b"id,kind\n1,text\n", "expected one column named 'text'.*'id,kind'"),
        ("line.csv", b'id,story\n1,"a\ntext\nb"\n', "expected one column named 'text'"),
        (
            "inches.tsv",
            b'id\ttext\n1\t"Hello\n2\tsecond\n3\t6 foot 2"\n',
            "ambiguous: it has 3 rows .* and 1",
        ),
        ("quote.csv", b'id,text\n1,"a\n2,b\n', "line 2 .*quotes"),
        ("short.tsv", b"id\ttext\n1\n", "line 2 has no 'text'"),
        ("gap.jsonl", (LINES + '{"id": 1}').encode(), "line 13 has no 'text'.*earlier records"),
        ("list.jsonl", b'{"text": ["a"]}', "of type list"),
        ("fake.parquet", b"PAR1 and nothing more", "[Pp]arquet"),
        ("empty.txt", b"", "too little text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_and_leaves_nothing(name, content, cause, run, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=cause) as stop:
        run(tmp_path / name)
    assert name in stop.value.code or not content
    assert not any((tmp_path / "out").iterdir())


def test_earlier_output_is_kept_and_an_interruption_leaves_none(run, tool, text, monkeypatch):
    out = run(text)
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(SystemExit, match="already exists"):
        tool(prepare, text, "--train-bpe", 260, "--out", out)

    def interrupt(*_):
        assert [path for path in out.parent.iterdir() if not path.name.startswith(".")] == [out]
        raise KeyboardInterrupt

    monkeypatch.setattr(prepare, "cut_shard", interrupt)
    with pytest.raises(SystemExit, match="interrupted"):
        run(text)
    assert list(out.parent.iterdir()) == [out]
    assert before == {path: path.read_bytes() for path in out.iterdir()}


def test_an_empty_folder_is_filled_and_not_replaced(tool, text, tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()  # as at the root of a new file system
    monkeypatch.chdir(tmp_path)
    tool(prepare, text, "--train-bpe", 260, "--out", ".")
    names = ["lost+found", "tokenizer.json", "tokenizer.safetensors", "train_000000.bin", "val_000000.bin"]
    assert sorted(path.name for path in Path().iterdir()) == names


def test_shakespeare_is_checksummed(run, server, monkeypatch):
    content = LINES.encode()
    monkeypatch.setattr(sources, "SHAKESPEARE_URL", f"{server.url}/play.txt")
    monkeypatch.setattr(sources, "SHAKESPEARE_SHA256", hashlib.sha256(content).hexdigest())
    with pytest.raises(SystemExit, match=r"play\.txt.*404"):
        run("tinyshakespeare")
    server.files["play.txt"] = content[:-1]
    with pytest.raises(SystemExit, match="expected SHA-256"):
        run("tinyshakespeare")
    server.files["play.txt"] = content
    out = run("tinyshakespeare")
    assert decoded(out) == "<|endoftext|>" + LINES
    assert (out / "input.txt").read_bytes() == content


@pytest.mark.parametrize(
    ("source", "repository", "config"),
    [
        ("tinystories", "roneneldan/TinyStories", "default"),
        ("fineweb-edu", "HuggingFaceFW/fineweb-edu", "sample-10BT"),
    ],
)
def test_a_data_set_and_the_default_tokenizer_come_from_the_hub(source, repository, config, server, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    parquet.write_table(pa.table({"text": DOCUMENTS}), tmp_path / "rows.parquet")
    server.files = {
        "README.md": f"---\nconfigs:\n- config_name: {config}\n  data_files: rows.parquet\n---\n".encode(),
        "rows.parquet": (tmp_path / "rows.parquet").read_bytes(),
        "tokenizer.json": tokenizer.to_str().encode(),
    }
    # The libraries read their endpoint as they load, and would also ask a second host for a summary.
    script = "import datasets, prepare; datasets.config.USE_PARQUET_EXPORT = False; prepare.main()"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "-c", script, source, "--out", tmp_path / "out"]
    subprocess.run(command, cwd=ROOT / "data", env=environment, check=True, timeout=60)
    assert decoded(tmp_path / "out") == JOINED
    requests = "\n".join(server.requests)
    assert f"/datasets/{repository}/resolve/" in requests
    assert "/openai-community/gpt2/resolve/" in requests
