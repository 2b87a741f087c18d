"""A race to a low loss: each model gets the steps that fit in a time, and its losses are set against that."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from lib.figures import literal, save_figure
from lib.metrics import Metrics, read_metrics
from lib.trainer_io import ToolError, describe, note, print_table, run_trainer

ONLY_A_LOG = {"length": 0, "save": "no"}  # no sample, and no checkpoint


def dense_twin(shape: Mapping[str, Any]) -> dict[str, int]:
    """The changes that leave one feed-forward network, as wide as a token's picks together."""
    return {"experts": 1, "top-k": 1, "expert-dim": int(shape["top-k"]) * int(shape["expert-dim"])}


def pick(arguments: Sequence[str], names: Sequence[str], wanted: bool = True) -> list[str]:
    """These options with their values, or else the rest."""
    words, option = [], ""
    for word in arguments:
        option = word.split("=")[0] if word.startswith("--") else option
        if (option in names) == wanted:
            words.append(word)
    return words


def seconds_per_step(trainer: Path, arguments: Sequence[str], least_seconds: float) -> float:
    """From a trial that is at least this long. The first step pays for page faults, and is left out."""
    steps = 4
    while True:
        with TemporaryDirectory() as folder:
            trial = ONLY_A_LOG | {"steps": steps, "out": folder}
            trial |= {"eval-every": 0, "eval-windows": 1, "keep-every": 0}
            try:
                run_trainer(trainer, "train", trial, *pick(arguments, ("--eval-batches",), wanted=False))
            except ToolError:
                if not Path(folder, "diverged.json").exists():
                    raise
            logged = Path(folder, "metrics.jsonl").read_text().count('"step_ms"')
            times = np.diff(read_metrics(Path(folder)).seconds) if logged > 1 else np.array([math.inf])
        if times.sum() >= least_seconds or logged < steps:
            return float(times.mean())
        steps = max(2 * steps, math.ceil(1.2 * least_seconds / times.mean()))


def steps_that_fit(trainer: Path, arguments: Sequence[str], seconds: float, trial_seconds: float) -> int:
    return max(1, round(seconds / seconds_per_step(trainer, arguments, trial_seconds)))


def train_each(
    trainer: Path, entrants: Mapping[str, Sequence[str]], validations: int = 12, at_once: int = 1
) -> dict[str, Metrics]:
    """Each entrant is a command line. Nothing is left of its run but the log that is returned."""
    steps = {name: int(describe(trainer, words)["options"]["steps"]) for name, words in entrants.items()}

    def enter(name: str) -> Metrics:
        note(f"  {name}: training for {steps[name]} steps")
        with TemporaryDirectory(prefix="race-") as out:
            options = {"eval-every": max(1, steps[name] // validations), "out": out}
            run_trainer(trainer, "train", ONLY_A_LOG | options, *entrants[name])
            return read_metrics(Path(out))

    with ThreadPoolExecutor(at_once) as pool:
        each = pool.map if at_once > 1 else map  # a signal stops a run only from the main thread
        return dict(zip(entrants, each(enter, entrants), strict=True))


def report(runs: Mapping[str, Metrics], goal: float, title: str, picture: Path) -> None:
    """Prints a table and draws the curves. A run reaches the goal at a validation, never between two."""
    from matplotlib.figure import Figure  # a benchmark that races no losses runs without it

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    axes.axhline(goal, color="black", linestyle="--", linewidth=0.8)
    rows = [["Run", "Steps", "Tokens/s", "Last validation loss", "Seconds", f"Seconds to {goal:.3f}"]]
    for name, run in runs.items():
        times = np.interp([*run.validation], run.step, run.seconds)
        losses = np.array([*run.validation.values()])
        loss, seconds, reached = losses[-1], times[-1], times[losses <= goal]
        work = [f"{run.step[-1]:.0f}", f"{run.tokens[-1] / seconds:,.0f}"]
        first = f"{reached[0]:.1f}" if len(reached) else "not reached"
        rows.append([name, *work, f"{loss:.3f}", f"{seconds:.1f}", first])
        axes.plot(times, losses, "o-", markevery=[-1], label=f"{name}: {loss:.3f} in {seconds:.0f} s")
    print_table(title, rows)
    axes.set(xlabel="seconds of training", ylabel="validation loss, in nats", xlim=(0, None))
    axes.set_title(literal(title))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    picture.parent.mkdir(parents=True, exist_ok=True)
    save_figure(figure, picture)
    print(f"\nLoss against time: {picture}")
