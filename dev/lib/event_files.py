"""Copies runs' logs into TensorBoard's event files, and follows those that are still being written."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from time import sleep, time
from typing import Any, BinaryIO

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from lib.trainer_io import ToolError, note

SUFFIX = ".train_moe"  # marks the event files that a later export may replace
POLL_SECONDS = 1
TAGS = {
    "loss": "loss/training",
    "val_loss": "loss/validation",
    "val_bits_per_byte": "loss/validation_bits_per_byte",
    "lr": "step/learning_rate",
    "grad_norm": "step/gradient_norm",
    "step_ms": "step/milliseconds",
}
ROUTING = ("aux", "z", "entropy", "max_over_even", "dropped", "unserved")


def write_record(writer: SummaryWriter, record: Any, clock: float) -> None:
    step = record["step"]
    scalars = {tag: record.get(key) for key, tag in TAGS.items()}
    scalars |= {f"source_loss/{source['path']}": source["loss"] for source in record.get("sources", [])}
    for index, layer in enumerate(record.get("layers", [])):
        name, load = f"layer_{layer.get('layer', index)}", layer["load"]
        scalars |= {f"{key}/{name}": layer.get(key) for key in ROUTING}
        experts = np.arange(len(load))  # the load is a histogram of the picks, with a bucket for each expert
        sums, edges = (sum(load), experts @ load, experts**2 @ load), (experts + 0.5).tolist()
        writer.add_histogram_raw(f"load/{name}", -0.5, edges[-1], *sums, edges, load, step, clock)
    for tag, value in scalars.items():
        if value is not None:
            writer.add_scalar(tag, float(value), step, clock)


def is_in_progress(log: BinaryIO) -> bool:
    """A trainer holds a lock on its log for as long as it lives."""
    try:
        fcntl.flock(log, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(log, fcntl.LOCK_UN)
    return False


def copy_log(path: Path, folder: Path) -> Iterator[None]:
    """Yields each time that it has caught up with a run in progress."""
    offset, last_line = 0, b""
    clock = time()  # moves with the steps alone, so TensorBoard's relative time is training's
    with path.open("rb") as log:
        for earlier in folder.glob(f"events.out.tfevents.*{SUFFIX}"):
            earlier.unlink()
        with SummaryWriter(str(folder), purge_step=0, max_queue=1000, filename_suffix=SUFFIX) as writer:
            while os.pread(log.fileno(), len(last_line), offset - len(last_line)) == last_line:
                in_progress = is_in_progress(log)
                log.seek(offset)
                while (line := log.readline()).endswith(b"\n"):
                    offset, last_line = offset + len(line), line
                    try:
                        if line.strip():
                            record = json.loads(line)
                            clock += record["step_ms"] / 1e3 if "step_ms" in record else 0
                            write_record(writer, record, clock)
                    except (ValueError, KeyError, TypeError) as error:
                        raise ToolError(f"{path}: a line is not a train_moe metric: {error!r}") from error
                if not in_progress:
                    return
                writer.flush()
                yield
    # The run was resumed from an earlier step, and dropped what we had copied.
    yield from copy_log(path, folder)


def write_event_files(runs: Sequence[Path], out: Path) -> None:
    """Each run gets a folder in `out`, named by as much of its path as tells it from the others."""
    logs = [(path / "metrics.jsonl" if path.is_dir() else path).resolve() for path in runs]
    places = {log: log.parent if log.name == "metrics.jsonl" else log for log in logs}
    common = os.path.commonpath([place.parent for place in places.values()])
    copies = [copy_log(log, out / place.relative_to(common)) for log, place in places.items()]
    for polls, _ in enumerate(zip_longest(*copies)):
        if polls == 0:
            note("following the runs that are in progress, until they end")
        sleep(POLL_SECONDS)
