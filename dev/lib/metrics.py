"""A run's metrics.jsonl, as arrays."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lib.trainer_io import ToolError

Floats = NDArray[np.float64]

STEP_KEYS = ("step", "tokens", "step_ms", "loss", "lr", "grad_norm")
LAYER_KEYS = ("aux", "entropy", "dropped", "unserved")


@dataclass(frozen=True)
class Metrics:
    """One row a step. Only the layers that have a router are here."""

    step: Floats
    tokens: Floats  # so far
    seconds: Floats  # of training steps, so far
    loss: Floats
    lr: Floats
    grad_norm: Floats
    aux: Floats  # [steps, layers]
    entropy: Floats  # [steps, layers]
    dropped: Floats  # [steps, layers]
    unserved: Floats  # [steps, layers], of the tokens
    picks: Floats  # [steps, layers], that a token keeps, on average
    share: Floats  # [steps, layers, experts], of the picks
    validation: dict[int, float]  # by step
    bits_per_byte: dict[int, float]  # of the validations that have it
    layer_numbers: list[int]
    sources: dict[str, dict[int, float]]  # validation by path and step, if several paths have one

    @property
    def layers(self) -> int:
        return int(self.share.shape[1])

    @property
    def experts(self) -> int:
        return int(self.share.shape[2])

    @property
    def final_loss(self) -> float:
        return self.validation[max(self.validation)]


def read_metrics(path: Path) -> Metrics:
    """`path` is the file or its run folder. A last line that is still being written is left out."""
    if path.is_dir():
        path /= "metrics.jsonl"
    rows, loads, routers, validation, bits_per_byte, layer_numbers = [], [], [], {}, {}, []
    sources: dict[str, dict[int, float]] = {}
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                if "val_loss" in record:
                    validation[record["step"]] = record["val_loss"]
                    if "val_bits_per_byte" in record:
                        bits_per_byte[record["step"]] = record["val_bits_per_byte"]
                    for source in record.get("sources", []):
                        if source["loss"] is not None:
                            sources.setdefault(source["path"], {})[record["step"]] = source["loss"]
                    continue
                rows.append([record[key] for key in STEP_KEYS])
                routers.append(np.array([[layer[key] for key in LAYER_KEYS] for layer in record["layers"]]))
                loads.append(np.array([layer["load"] for layer in record["layers"]], dtype=np.float64))
                layer_numbers = [layer.get("layer", index) for index, layer in enumerate(record["layers"])]
            except (ValueError, KeyError, TypeError) as error:
                if line.endswith(b"\n"):
                    raise ToolError(f"{path}: line {number} is not a train_moe metric: {error!r}") from error
    if not rows:
        raise ToolError(f"{path}: has no steps yet")
    step, tokens, milliseconds, loss, lr, grad_norm = np.array(rows, dtype=np.float64).T
    layers = len(loads[0])
    by_layer = np.array(routers).reshape(len(rows), layers, len(LAYER_KEYS))
    aux, entropy, dropped, unserved = by_layer.transpose(2, 0, 1)
    load = np.array(loads) if layers else np.zeros((len(rows), 0, 1))
    share = load / load.sum(2, keepdims=True)
    picks = load.sum(2) * (1 - dropped) / np.diff(tokens, prepend=0)[:, None]
    seconds = np.cumsum(milliseconds) / 1e3
    by_step = (step, tokens, seconds, loss, lr, grad_norm, aux, entropy, dropped, unserved, picks, share)
    return Metrics(*by_step, validation, bits_per_byte, layer_numbers, sources if len(sources) > 1 else {})
