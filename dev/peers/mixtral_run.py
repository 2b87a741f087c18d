"""A whole run of the classic recipe, repeated in transformers' Mixtral for dev/speedrun.py."""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lib.metrics import Metrics
from lib.trainer_io import flags
from peers import peer
from peers.lineup import SHAPE


def validation_windows(held_out: bytes, length: int, most: int) -> Tensor:
    """Those that the trainer takes, spread evenly: [windows, length + 1]."""
    whole = (len(held_out) - 1) // length
    count = min(whole, most)
    starts = np.arange(count) * whole // count * length
    return torch.from_numpy(np.frombuffer(held_out, np.uint8)[starts[:, None] + np.arange(length + 1)]).long()


@torch.no_grad()
def validate(mixtral: peer.Mixtral, windows: Tensor, batch: int) -> float:
    nats = 0.0
    for rows in windows.split(batch):
        logits = mixtral.model(input_ids=rows[:, :-1]).logits
        nats += cross_entropy(logits.mT, rows[:, 1:], reduction="sum").item()
    return nats / windows[:, 1:].numel()


def repeat_run(run: Metrics, data: Path, o: dict[str, str], impl: str, threads: int) -> Metrics:
    """Follows the run's rates and validates at its steps. Returns it with the peer's times and scores."""
    text, batch = data.read_bytes(), int(o["batch"])
    cut = len(text) * 9 // 10
    windows = validation_windows(text[cut:], int(o["seq-len"]), int(o["eval-windows"]))

    options = {name: o[name] for name in (*SHAPE, "vocab-size", "steps", "lr")}
    settings = peer.parse_arguments(flags({**options, "data": data, "impl": impl, "threads": threads}))
    peer.hold_freed_memory()
    torch.set_num_threads(threads)
    model = peer.build(settings)
    assert isinstance(model, peer.Mixtral)
    with NamedTemporaryFile() as training:
        settings.data = Path(training.name)
        settings.data.write_bytes(text[:cut])
        seconds, validation, start = [], {}, time.perf_counter()
        for step, _ in enumerate(peer.train(settings, model, run.lr.tolist()), 1):
            seconds.append(time.perf_counter() - start)
            if step in run.validation:
                validation[step] = validate(model, windows, batch)
            start = time.perf_counter()
    return replace(run, seconds=np.cumsum(seconds), validation=validation)
