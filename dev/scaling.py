#!/usr/bin/env python3
"""Draws loss against time beside the best dense model, and loss against the number of experts.

    dev/scaling.py --data my.txt --seconds 100 -- --precision fp32

Each point is a whole run of --preset nano --recipe fast, or of a dense model, on one thread. The middle of a
longer run would be worse, since its rate has not decayed. Whatever follows -- goes to every run, but the
dense models keep their own shapes, batch and rates.
"""

import argparse
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lib.figures import literal, require_picture_place, save_figure
from lib.loss_race import dense_twin, steps_that_fit, train_each
from lib.trainer_io import describe, flags, positive, print_table, run_tool, trainer_parser

COMMON = {"preset": "nano", "recipe": "fast", "threads": 1, "eval-windows": 3000}
# A dense weight sees every token, so a smaller batch suits it. The larger models, which run longer, do best
# with smaller first weights, lower rates and more momentum.
SHORT = {"experts": 1, "batch": 32, "lr": 0.01, "muon-lr-scale": 3}
LONG = SHORT | {"muon-lr-scale": 1.3, "embed-lr-scale": 10, "muon-momentum": 0.9, "beta1": 0.8}
LONG |= {"in-std": 0.06, "embed-std": 0.5, "weight-decay": 0.1}
LADDER = [(2, 64, 192, SHORT), (2, 96, 192, LONG), (3, 96, 192, LONG), (3, 128, 256, LONG)]
DENSE = {
    f"{layers} layers, {dim} x {hidden}": flags(
        rates | {"layers": layers, "dim": dim, "heads": dim // 32, "expert-dim": hidden}
    )
    for layers, dim, hidden, rates in LADDER
}
LENGTHS = (0.1, 0.3, 1, 2)  # of --seconds. Only dense models run the last, to see when they draw level
TRIAL_LENGTH = 0.01
EXPERTS, EXPERTS_LENGTH = (4, 16, 64), 0.15


@dataclass(frozen=True)
class Point:
    """One model at one length."""

    name: str
    steps: int
    seconds: float  # the mean of the seeds
    losses: list[float]  # one for each seed

    @property
    def loss(self) -> float:
        return float(np.mean(self.losses))

    def cells(self) -> list[str]:
        spread = f" ± {np.ptp(self.losses) / 2:.3f}" if len(self.losses) > 1 else ""
        return [self.name, str(self.steps), f"{self.seconds:.1f}", f"{self.loss:.3f}{spread}"]


@dataclass(frozen=True)
class Track:
    """What all the runs have in common."""

    trainer: Path
    words: list[str]
    seconds: float
    at_once: int

    def steps(self, model: Sequence[str], length: float) -> int:
        seconds, trial_seconds = length * self.seconds, TRIAL_LENGTH * self.seconds
        return steps_that_fit(self.trainer, [*self.words, *model], seconds, trial_seconds)

    def train(self, models: Mapping[str, list[str]], steps: Mapping[str, int], seeds: int) -> list[Point]:
        entrants = {
            f"{name}, seed {seed}": [*self.words, *model, f"--steps={steps[name]}", f"--seed={seed}"]
            for name, model in models.items()
            for seed in range(1, seeds + 1)
        }
        runs = iter(train_each(self.trainer, entrants, validations=1, at_once=self.at_once).values())
        points = []
        for name in models:
            seconds, losses = np.array([(r.seconds[-1], r.final_loss) for r in islice(runs, seeds)]).T
            points.append(Point(name, steps[name], seconds.mean(), list(losses)))
        return points

    def train_for(self, length: float, models: Mapping[str, list[str]], seeds: int) -> list[Point]:
        return self.train(models, {name: self.steps(words, length) for name, words in models.items()}, seeds)


def best_dense(track: Track) -> tuple[list[Point], list[Point]]:
    """The best run of each length, and all of them.

    The best size only grows with time, so each length tries the last winner and the next larger model.
    """
    names, place, best, tried = list(DENSE), 0, [], []
    for length in LENGTHS:
        pair = track.train_for(length, {name: DENSE[name] for name in names[place : place + 2]}, seeds=1)
        best.append(min(pair, key=lambda point: point.loss))
        place = min(names.index(best[-1].name), len(names) - 2)
        tried += pair
    return best, tried


def time_to_match(moe: Point, dense: Sequence[Point]) -> str:
    """How many times as long the dense side needs. Between two runs, loss is linear in the log of time."""
    first = next((i for i, point in enumerate(dense) if point.loss <= moe.loss), None)
    if first is None:
        return f"over {dense[-1].seconds / moe.seconds:.2f}x"
    if first == 0:
        return f"under {dense[0].seconds / moe.seconds:.2f}x"
    better, worse = dense[first], dense[first - 1]
    log_seconds = np.interp(moe.loss, [better.loss, worse.loss], np.log([better.seconds, worse.seconds]))
    return f"{np.exp(log_seconds) / moe.seconds:.2f}x"


def draw_line(axes: Axes, x: Sequence[float], points: Sequence[Point], color: str, label: str) -> None:
    """The bars reach from the best seed to the worst."""
    bars = np.abs([[p.loss - min(p.losses) for p in points], [max(p.losses) - p.loss for p in points]])
    axes.errorbar(x, [p.loss for p in points], bars, fmt="o-", ms=4, capsize=3, color=color, label=label)


def write_beside(axes: Axes, x: float, point: Point, text: str, color: str, side: int) -> None:
    """Above and to the right if `side` is 1, and below and to the left if it is -1."""
    ha, va = ("left", "bottom") if side > 0 else ("right", "top")
    style: dict[str, Any] = {"textcoords": "offset fontsize", "color": color, "size": 8, "ha": ha, "va": va}
    axes.annotate(text, (x, point.loss), (side / 2, side / 2), **style)


def finish(axes: Axes, title: str, xlabel: str, ticks: Sequence[float]) -> None:
    axes.set(xscale="log", title=title, xlabel=xlabel, ylabel="validation loss, in nats")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.margins(0.3, 0.2)  # room for the words beside the outermost points
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)


def against_time(track: Track, shape: Mapping[str, str], axes: Axes) -> None:
    name = f"MoE, top {shape['top-k']} of {shape['experts']}"
    moe = [track.train_for(length, {name: []}, seeds=2)[0] for length in LENGTHS[:-1]]
    best, tried = best_dense(track)
    rows = [[*point.cells(), time_to_match(point, best)] for point in moe]
    rows += [[f"Dense, {point.name}", *point.cells()[1:], ""] for point in tried]
    print_table("At equal time", [["Model", "Steps", "Seconds", "Validation loss", "Dense needs"], *rows])
    draw_line(axes, [point.seconds for point in moe], moe, "C0", name)
    draw_line(axes, [point.seconds for point in best], best, "C1", "The best dense model (dim x FFN width)")
    others = [(point.seconds, point.loss) for point in tried if point not in best]
    axes.plot(*np.transpose(others), "x", color="C1", alpha=0.6, label="The other dense model tried")
    for point in moe:
        write_beside(axes, point.seconds, point, f"dense needs\n{time_to_match(point, best)}", "C0", -1)
    for point in best:
        write_beside(axes, point.seconds, point, point.name.replace(", ", "\n"), "C1", 1)
    finish(axes, "At equal time", "seconds of one core", [length * track.seconds for length in LENGTHS])


def against_experts(track: Track, shape: Mapping[str, str], axes: Axes) -> None:
    counts = [count for count in EXPERTS if count >= int(shape["top-k"])]
    models = {"Dense": flags(dense_twin(shape))} | {f"{n} experts": [f"--experts={n}"] for n in counts}
    steps = track.steps([], EXPERTS_LENGTH)
    points = track.train(models, dict.fromkeys(models, steps), seeds=3)
    title = "At equal active size and tokens"
    print_table(title, [["Model", "Steps", "Seconds", "Validation loss"], *map(Point.cells, points)])
    draw_line(axes, [1, *counts], points, "C0", f"{steps} steps; bars span three seeds")
    for count, point in zip([1, *counts], points, strict=True):
        write_beside(axes, count, point, f"{point.seconds:.0f} s", "C0", 1)
    finish(axes, title, "experts in a layer (1 is dense)", [1, *counts])


def main() -> None:
    parser = trainer_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="best with 20 MB of text or more")
    parser.add_argument("--picture", type=Path, default=Path("scaling.png"), help="(scaling.png)")
    parser.add_argument("--seconds", type=float, default=100, help="of the MoE's longest run (100)")
    parser.add_argument("--at-once", type=positive, default=min(2, len(os.sched_getaffinity(0))), help="runs")
    parser.add_argument("options", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not 0 < args.seconds < np.inf:
        parser.error("--seconds must be above 0")
    require_picture_place(args.picture)
    args.picture.parent.mkdir(parents=True, exist_ok=True)
    words = [f"--data={args.data}", *flags(COMMON), *args.options]
    description = describe(args.trainer, words)
    figure = Figure(figsize=(10, 4.2), dpi=120, layout="constrained")
    figure.suptitle(literal(f"{args.data.name}. {description['device']}"), size=10)
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    track = Track(args.trainer, words, args.seconds, args.at_once)
    against_time(track, description["options"], left)
    against_experts(track, description["options"], right)
    save_figure(figure, args.picture)
    print(f"\nThe picture: {args.picture}")


if __name__ == "__main__":
    run_tool(main)
