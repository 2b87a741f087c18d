"""The commands and tools other than training, each timed beside a peer or a baseline, as one table."""

import json
import math
import sys
from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers.utils import logging

from hf import export_model, failing_as
from lib.token_table import load_tokenizer
from lib.tokenizer_files import read_tokenizer_json
from lib.trainer_io import ROOT, ToolError, flags, note, print_table
from peers.peer import hold_freed_memory
from waits import rivals
from waits.inputs import PROMPT, Inputs
from waits.timing import Cost, Job, run, run_beyond, run_to_disk, sync_seconds, synced_copy, take_turns

HEADING = ["Task", "Input", "Ours", "Peer or baseline", "Its time", "Ratio", "Our peak MB"]
ROW_SECONDS = 6  # after which a row starts no new round
NEW_TOKENS = 64
DOCUMENT_CHARACTERS = 2000
LEAST_TRAINING = {"batch": 1, "seq-len": 8, "steps": 1, "eval-batches": 20}


@dataclass(frozen=True)
class Contest:
    task: str
    input: str
    ours: Job
    peers: dict[str, Job]


def require_same_loss(costs: list[Cost]) -> None:
    ours, theirs = (json.loads(cost.output)["loss"] for cost in costs)
    if not math.isclose(ours, theirs, rel_tol=1e-3):
        raise ToolError(f"eval's loss is {ours}, and transformers' is {theirs}: they did different work")


def evaluating(x: Inputs) -> Contest:
    chosen = {"precision": x.args.precision} if x.args.precision else {}
    tokens, seq_len = x.token_file(x.checkpoint, 1 << 16 if x.is_small else 1 << 12)
    np.save(x.folder / "pair.npy", np.load(tokens)[:2])
    whole, shortest = (
        x.command("eval", {"checkpoint": x.checkpoint, "data": data, **chosen})
        for data in (tokens, x.folder / "pair.npy")
    )
    peer = partial(rivals.transformers_eval, x.transformers_model, tokens, seq_len)
    name = f"{x.model_name}, {len(np.load(tokens)) - 1:,} tokens"
    ours = partial(run_beyond, whole, shortest)
    task = " ".join(["eval", *flags(chosen)])
    return Contest(f"`{task}`", name, ours, {"transformers": peer})


def sampling(x: Inputs) -> Contest:
    # A few of the small model's tokens would be lost in the noise of starting.
    length = 2048 if x.is_small else NEW_TOKENS
    whole, shortest = x.greedy(1 + length), x.greedy(1)

    def ours() -> Cost:
        cost = run_beyond(whole, shortest)
        return replace(cost, seconds=cost.seconds / length)

    prompt = load_tokenizer(str(x.checkpoint))[0].encode(PROMPT).ids
    generate: Job = partial(rivals.transformers_token, x.transformers_model, prompt, NEW_TOKENS)
    peers = {"transformers": generate}
    if x.args.llama:
        threads = {1, x.args.threads} if x.is_small else {x.args.threads}
        export_model(x.checkpoint, gguf := x.folder / "model.gguf", as_gguf=True)
        peers["llama.cpp"] = partial(rivals.llama_token, x.args.llama, gguf, prompt, NEW_TOKENS, threads)
    else:
        note("  llama.cpp is left out: `make bench` installs it with micromamba, or give --llama")
    return Contest("`sample`, a token", x.model_name, ours, peers)


def inspecting(x: Inputs) -> Contest:
    tokens, _ = x.token_file(x.preset_checkpoint, 1 << 16 if x.is_small else 1 << 13)
    options = {"checkpoint": x.preset_checkpoint, "data": tokens}
    ours, baseline = (partial(run, x.command(name, options)) for name in ("inspect", "eval"))
    name = f"`{x.preset}`, {len(np.load(tokens)) - 1:,} tokens"
    return Contest("`inspect`", name, ours, {"our `eval`": baseline})


def preparing(x: Inputs) -> Contest:
    """On the text in pieces, over and over, with the large model's tokenizer for both sizes."""
    megabytes = 1 if x.is_small else x.args.megabytes
    pieces = [x.text[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(x.text), DOCUMENT_CHARACTERS)]
    count = len(pieces) * megabytes * 1e6 / max(1, len(x.text.encode()))
    documents = list(islice(cycle(pieces), max(1, round(count))))
    tokenizer = read_tokenizer_json(x.args.model)
    saved, records = x.folder / "tokenizer.json", x.folder / "documents.jsonl"
    tokenizer.save(str(saved))
    with records.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)
    command = [sys.executable, ROOT / "data/prepare.py", records, "--tokenizer", saved, "--out"]
    peer = partial(rivals.tokenizers_batches, tokenizer, documents)
    ours = partial(run_to_disk, command, x.folder)
    return Contest("`prepare.py`", f"{megabytes:g} MB of text", ours, {"`tokenizers`' batch call": peer})


def moving_a_model(row: str, x: Inputs) -> Contest:
    """The other rows mostly read or write one file, so their baseline is a copy of it."""
    if row in ("save", "resume"):
        name, file = f"`{x.preset}`", x.trained("shortest", LEAST_TRAINING)
    else:
        name, file = x.model_name, x.checkpoint
    if row == "start-up":
        task, ours = "Start-up, to a first token", partial(run, x.greedy(1))
    elif row == "save":
        task, ours = "A step, from start to save", partial(run_to_disk, x.training(LEAST_TRAINING), x.folder)
    elif row == "resume":
        task, ours = "Resuming", partial(run, x.command("train", {"resume": file.parent}))
    else:
        command = [sys.executable, ROOT / "dev/hf.py", row, x.source if row == "import" else file]
        task, ours = row.capitalize(), partial(run_to_disk, command, x.folder)
    copy = partial(synced_copy, file, x.folder)
    return Contest(task, f"{name}, {file.stat().st_size / 1e6:,.0f} MB", ours, {"a synced copy": copy})


CONTESTS = {"eval": evaluating, "sample": sampling, "inspect": inspecting, "prepare": preparing}


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def table_rows(contest: Contest, costs: list[Cost]) -> list[list[str]]:
    ours, *others = costs
    is_timed = ours.seconds > 0  # one command's time less another's may be only noise
    mine, peak = duration(ours.seconds) if is_timed else "too short", f"{ours.peak_bytes / 1e6:,.0f}"
    rows = []
    for peer, theirs in zip(contest.peers, others, strict=True):
        ratio = f"{theirs.seconds / ours.seconds:.3g}" if is_timed else ""
        rows.append([contest.task, contest.input, mine, peer, duration(theirs.seconds), ratio, peak])
    return rows


def time_waits(args: Namespace) -> None:
    hold_freed_memory()
    torch.set_num_threads(args.threads)
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    rows = [HEADING]
    with TemporaryDirectory(prefix="bench-", dir=args.disk) as folder:
        sizes = {size: Inputs(size, args, Path(folder) / size) for size in args.sizes}
        for row, (size, inputs) in product(args.rows, sizes.items()):
            note(f"timing {row}, {size}")
            inputs.folder.mkdir(exist_ok=True)
            with failing_as(f"cannot make the {size} input of {row}"):
                contest = CONTESTS[row](inputs) if row in CONTESTS else moving_a_model(row, inputs)
            sync_seconds(inputs.folder)  # or the disk would write the inputs in the first job's time
            jobs = [contest.ours, *contest.peers.values()]
            costs = take_turns(jobs, args.rounds, ROW_SECONDS)
            if row == "eval":
                require_same_loss(costs)
            rows += table_rows(contest, costs)
    print_table("Other commands. The ratio is the peer's time over ours", rows)
