"""The same work in transformers, llama.cpp and tokenizers. Only the work is timed, and not their loading."""

import json
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch.nn.functional import cross_entropy

from lib.trainer_io import ToolError
from waits.timing import Cost, run

BATCH_TOKENS = 1024
BATCH_DOCUMENTS = 1000
SPIN_SECONDS = 0.25  # PyTorch's idle threads may hold their cores this long, at the next job's expense


@torch.inference_mode()
def transformers_eval(model: Any, tokens: Path, seq_len: int) -> Cost:
    """Its output is JSON with the loss, as ours is."""
    ids = torch.from_numpy(np.load(tokens)).long()
    rows = max(1, BATCH_TOKENS // seq_len)
    inputs, targets = (part.view(-1, seq_len).split(rows) for part in (ids[:-1], ids[1:]))
    model(inputs[0], use_cache=False)  # so that its memory is there already
    start, nats = time.perf_counter(), 0.0
    for x, y in zip(inputs, targets, strict=True):
        logits = model(x, use_cache=False).logits
        nats += cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum").item()
    seconds = time.perf_counter() - start
    time.sleep(SPIN_SECONDS)
    return Cost(seconds, output=json.dumps({"loss": nats / (len(ids) - 1)}))


@torch.inference_mode()
def transformers_token(model: Any, prompt: list[int], length: int) -> Cost:
    """The mean of `length` greedy tokens after the first."""
    ids, times = torch.tensor([prompt]), []
    # generate() hands a streamer the prompt, and then each new token.
    streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    how = {"max_new_tokens": length + 1, "do_sample": False, "streamer": streamer}
    model.generate(ids, attention_mask=torch.ones_like(ids), **how)
    time.sleep(SPIN_SECONDS)
    _, first, *rest = times
    if len(rest) < length:  # ours is the same text, so it would seem faster than it is
        raise ToolError(f"the model ends its text after {len(rest) + 1} tokens, too soon to time sampling")
    return Cost((rest[-1] - first) / length)


def llama_token(llama_bench: Path, gguf: Path, prompt: list[int], length: int, threads: set[int]) -> Cost:
    """The mean of `length` tokens, on the best of those thread counts."""
    sizes = ["--n-prompt", 0, "--n-depth", len(prompt), "--n-gen", length, "--repetitions", 1]
    counts = ",".join(map(str, sorted(threads)))
    cost = run([llama_bench.absolute(), "--model", gguf, *sizes, "--threads", counts, "--output", "json"])
    return Cost(min(trial["avg_ns"] for trial in json.loads(cost.output)) / 1e9 / length)


def tokenizers_batches(tokenizer: Tokenizer, documents: list[str]) -> Cost:
    """On documents that are in memory already, and with the ids thrown away."""
    start = time.perf_counter()
    for first in range(0, len(documents), BATCH_DOCUMENTS):
        tokenizer.encode_batch_fast(documents[first : first + BATCH_DOCUMENTS], add_special_tokens=False)
    return Cost(time.perf_counter() - start)
