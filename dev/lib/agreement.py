"""How far the routing of a run's kept weights agrees with its last model's, from `train_moe inspect`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lib.metrics import Floats
from lib.trainer_io import CHECKPOINT, ToolError, note, read_tensors, run_trainer


@dataclass(frozen=True)
class Agreement:
    """One row for each checkpoint before the last."""

    step: Floats
    share: Floats  # [steps, layers], of the picks
    chance: Floats  # [steps, layers], what the loads alone would give


def largest_file(metadata: dict[str, str]) -> Path:
    """Of the run's validation files, or else of its data. One file is sample enough."""
    paths = [Path(line) for line in metadata.get("val-data", metadata.get("data", "")).split("\n")]
    if not (files := [path for path in paths if path.is_file()]):
        raise ToolError("its data is no longer where it was. Name some with --data")
    return max(files, key=lambda path: path.stat().st_size)


def measure_agreement(trainer: Path, folder: Path, data: Path | None) -> Agreement | None:
    """Returns None if there are not two steps to compare."""
    names = (re.fullmatch(r"weights-step-(\d+)\.safetensors", path.name) for path in folder.iterdir())
    if not (kept := {int(name[1]): folder / name[0] for name in names if name}):
        return None
    note(f"{folder}: comparing the routing of {len(kept)} kept steps")
    metadata = read_tensors(folder, prefixes=())[1]
    # A run in progress may have kept weights that are later than its checkpoint.
    models = kept | {int(metadata["step"]): folder / CHECKPOINT}
    *earlier, last = sorted(models)
    if not earlier:
        return None
    options = {"checkpoint": models[last], "data": data or largest_file(metadata), "json": "yes"}
    against = [f"--against={models[step]}" for step in earlier]
    others = json.loads(run_trainer(trainer, "inspect", options, *against))["against"]
    share, chance = (
        np.array([[layer[key] for layer in other["layers"]] for other in others])
        for key in ("agreement", "chance")
    )
    return Agreement(np.array([other["step"] for other in others], dtype=np.float64), share, chance)
