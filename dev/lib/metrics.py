"""A run's metrics.jsonl, as arrays."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lib.trainer_io import ToolError

Floats = NDArray[np.float64]

STEP_KEYS = ("step", "tokens", "step_ms", "loss", "lr", "grad_norm")
LAYER_KEYS = ("aux", "entropy", "dropped", "unserved")


class Metrics:
    """One row a step. Only the layers that have a router are here."""

    def __init__(self, path: Path) -> None:
        """`path` is the file or its run folder. A last line that is still being written is left out."""
        path = path / "metrics.jsonl" if path.is_dir() else path
        self.validation: dict[int, float] = {}  # by step
        self.bits_per_byte: dict[int, float] = {}  # of the validations that have it
        self.sources: dict[str, dict[int, float]] = {}  # validation by path and step
        rows = []
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if "val_loss" in (record := json.loads(line)):
                        self.add_validation(record["step"], record)
                        continue
                    layers = record["layers"]
                    routers = np.array([[layer[key] for layer in layers] for key in LAYER_KEYS])
                    load = np.array([layer["load"] for layer in layers], dtype=np.float64)
                    rows.append(([record[key] for key in STEP_KEYS], routers, load))
                except (ValueError, KeyError, TypeError) as error:
                    if line.strip() and line.endswith(b"\n"):
                        raise ToolError(f"{path}: line {number} is not a metric: {error!r}") from error
        if not rows:
            raise ToolError(f"{path}: has no steps yet")
        steps, routers, load = (np.array(column, dtype=np.float64) for column in zip(*rows, strict=True))
        self.step, self.tokens, milliseconds, self.loss, self.lr, self.grad_norm = steps.T
        self.seconds = np.cumsum(milliseconds) / 1e3  # of training steps. Like the tokens, it is a total
        self.layers = [layer.get("layer", index) for index, layer in enumerate(layers)]  # their numbers
        # Each is [steps, layers]. `unserved` is a share of the tokens.
        self.aux, self.entropy, self.dropped, self.unserved = routers.swapaxes(0, 1)
        load = load if layers else np.zeros((len(rows), 0, 1))
        self.experts = load.shape[2]
        self.share = load / load.sum(2, keepdims=True)  # [steps, layers, experts], of the picks
        # The picks that a token keeps, on average.
        self.picks = load.sum(2) * (1 - self.dropped) / np.diff(self.tokens, prepend=0)[:, None]
        self.sources = self.sources if len(self.sources) > 1 else {}  # a lone one is the validation

    def add_validation(self, step: int, record: Any) -> None:
        self.validation[step] = record["val_loss"]
        if "val_bits_per_byte" in record:
            self.bits_per_byte[step] = record["val_bits_per_byte"]
        for source in record.get("sources", []):
            if source["loss"] is not None:
                self.sources.setdefault(source["path"], {})[step] = source["loss"]

    @property
    def final_loss(self) -> float:
        return self.validation[max(self.validation)]
