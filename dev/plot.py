#!/usr/bin/env python3
"""Draws the training and the routing of runs that are finished or in progress.

The top panels overlay the runs. Below them, each layer of each run has a panel of its experts' shares.
For a run with --keep-every, the trainer also measures how far each kept step routes as the last one does.
"""

import argparse
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lib.agreement import Agreement, kept_weights, measure_agreement
from lib.figures import USAGE_PICTURE, literal, save_figure
from lib.metrics import Floats, Metrics
from lib.trainer_io import ROOT, ToolError, note, run_tool

POINTS = 160  # along a curve; each is the mean of the steps that it stands for
MOST_LINES = 10  # with more experts than this, lines tangle, and a layer is drawn as a heat map
MOST_PANELS = 256
COLUMNS = 4
AXES = {"step": "step", "tokens": "tokens", "seconds": "seconds of training"}
DOTS: dict[str, Any] = {"marker": "o", "markersize": 3}
THIN: dict[str, Any] = {"linewidth": 0.7, "alpha": 0.5}
DASHED: dict[str, Any] = {"linestyle": "--", "linewidth": 1}
ROUTER_CURVES: list[tuple[str, Callable[[Metrics], Floats], float | None]] = [  # title, values, mark
    ("Largest share over an even one, worst layer", lambda run: run.share.max((1, 2)) * run.experts, 1),
    ("aux, worst layer (dashed: balanced)", lambda run: run.aux.max(1), 1),
    ("Router entropy in nats, mean of the layers", lambda run: run.entropy.mean(1), None),
    ("% of picks dropped, worst layer (dashed: 5%)", lambda run: 100 * run.dropped.max(1), 5),
]


def smooth(values: Floats) -> Floats:
    return np.array([part.mean(0) for part in np.array_split(values, min(POINTS, len(values)))])


@dataclass(frozen=True)
class Series:
    """A run as the top panels draw it."""

    run: Metrics
    x: Floats
    color: str
    agreement: Agreement | None

    def curve(self, values: Floats, **style: Any) -> Line2D:
        """Of a figure that every step has."""
        return Line2D(smooth(self.x), smooth(values), color=self.color, **style)

    def line(self, steps: Iterable[float], values: Iterable[float], **style: Any) -> Line2D:
        return Line2D(np.interp([*steps], self.run.step, self.x), [*values], color=self.color, **style)

    def dots(self, by_step: Mapping[int, float]) -> Line2D:
        return self.line(by_step, by_step.values(), **DOTS)

    def agreement_lines(self) -> Iterator[Line2D]:
        if found := self.agreement:
            yield self.line(found.step, 100 * found.share.mean(1), **DOTS)
            yield from (self.line(found.step, 100 * layer, **THIN) for layer in found.share.T)
            yield self.line(found.step, 100 * found.chance.mean(1), **DASHED)


@dataclass(frozen=True)
class Panel:
    title: str
    lines: list[Line2D]
    mark: float | None = None  # the height of a dashed line
    scale: str = "linear"
    limits: tuple[float, float] | None = None

    @property
    def shown(self) -> list[Line2D]:
        """A line of zeros, such as the drops of a run that has none, says nothing."""
        return [line for line in self.lines if np.any(line.get_ydata())]

    def draw(self, axes: Axes) -> None:
        for line in self.shown:
            axes.add_line(line)
        if self.mark:
            axes.axhline(self.mark, color="black", **DASHED)
        axes.autoscale()
        axes.set(yscale=self.scale, ylim=self.limits)
        axes.set_title(self.title, fontsize=10)


def loss_panel(series: list[Series]) -> Panel:
    lines = []
    late: list[float] = []  # the first steps' losses would flatten the rest, where runs differ
    for one in series:
        loss = smooth(one.run.loss)
        lines += [one.curve(one.run.loss, **THIN), one.dots(one.run.validation)]
        late += [*loss[len(loss) // 8 :], *one.run.validation.values()]
    margin = 0.05 * np.ptp(late) + 0.01
    limits = (min(late) - margin, max(late) + margin)
    return Panel("Loss: training (thin) and validation (dots)", lines, limits=limits)


def overview_panels(series: list[Series]) -> Iterator[Panel]:
    yield loss_panel(series)
    yield Panel("Validation, in bits per byte", [one.dots(one.run.bits_per_byte) for one in series])
    for path in dict.fromkeys(path for one in series for path in one.run.sources):
        name = literal(path if len(path) <= 28 else "..." + path[-25:])
        yield Panel(f"Validation loss on{name}", [one.dots(one.run.sources.get(path, {})) for one in series])
    yield Panel("Learning rate", [one.curve(one.run.lr) for one in series])
    yield Panel(
        "Gradient norm, before clipping", [one.curve(one.run.grad_norm) for one in series], scale="log"
    )
    for title, values, mark in ROUTER_CURVES:
        yield Panel(title, [one.curve(values(one.run)) for one in series if one.run.layers], mark)
    lines = [line for one in series for line in one.agreement_lines()]
    yield Panel(
        "% of picks as at the last step\n(thin: each layer, dashed: by chance)", lines, limits=(0, 102)
    )


def draw_overview(figure: SubFigure, panels: list[Panel], series: Mapping[str, Series], x_name: str) -> None:
    rows = math.ceil(len(panels) / COLUMNS)
    for index, panel in enumerate(panels):
        shared = figure.axes[0] if index else None
        axes = figure.add_subplot(rows, math.ceil(len(panels) / rows), index + 1, sharex=shared)
        panel.draw(axes)
        axes.set_xlabel(AXES[x_name])
    lines = [Line2D([], [], color=one.color) for one in series.values()]
    names = [literal(name) for name in series]
    figure.legend(lines, names, loc="outside upper center", ncols=min(5, len(series)), frameon=False)


def draw_lines(axes: Axes, x: Floats, share: Floats, top: float) -> None:
    axes.plot(x, 100 * share, linewidth=1)
    axes.axhline(100 / share.shape[1], color="black", **DASHED)
    axes.set(ylim=(0, 105 * top), ylabel="% of picks")


def draw_heat_map(axes: Axes, x: Floats, share: Floats, with_key: bool) -> None:
    experts = share.shape[1]
    ratio = np.clip(share.T * experts, 1 / 8, 8)
    mesh = axes.pcolormesh(x, np.arange(experts), ratio, cmap="RdBu_r", norm=LogNorm(1 / 8, 8))
    axes.set_ylabel("expert")
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    if with_key:
        key = axes.figure.colorbar(mesh, label="x an even share")
        key.set_ticks([1 / 8, 1 / 2, 1, 2, 8], labels=["dead", "1/2", "1", "2", "8+"])
        key.minorticks_off()


def draw(
    runs: Mapping[str, Metrics],
    x_name: str = "step",
    agreements: Mapping[str, Agreement | None] | None = None,
) -> Figure:
    panels = [(name, run, layer) for name, run in runs.items() for layer in range(len(run.layers))]
    if len(panels) > MOST_PANELS:
        raise ToolError(
            f"these runs have {len(panels)} layers, and a picture holds {MOST_PANELS}: draw fewer"
        )
    rows, columns = math.ceil(len(panels) / COLUMNS), min(COLUMNS, len(panels))
    series = {
        name: Series(run, getattr(run, x_name), f"C{index}", (agreements or {}).get(name))
        for index, (name, run) in enumerate(runs.items())
    }
    overview = [panel for panel in overview_panels(list(series.values())) if panel.shown]
    heights = [3 * math.ceil(len(overview) / COLUMNS) + 0.6, *([2.3 * rows + 0.3] if panels else [])]
    figure = Figure(figsize=(15, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    draw_overview(parts[0], overview, series, x_name)
    if not panels:
        return figure

    parts[1].suptitle("Each expert's share of the picks")
    top = max(smooth(run.share).max() for run in runs.values() if run.layers)
    for index, (name, run, layer) in enumerate(panels):
        axes = parts[1].add_subplot(rows, columns, index + 1)
        x, share = smooth(getattr(run, x_name)), smooth(run.share[:, layer])
        if run.experts <= MOST_LINES:
            draw_lines(axes, x, share, top)
        else:
            draw_heat_map(axes, x, share, with_key=(index + 1) % columns == 0 or index + 1 == len(panels))
        title = f"layer {run.layers[layer]}"
        axes.set_title(f"{literal(name)}, {title}" if len(runs) > 1 else title, fontsize=10)
        if index >= len(panels) - columns:
            axes.set_xlabel(AXES[x_name])
    return figure


def agreement_of(folder: Path, run: Metrics, args: argparse.Namespace) -> Agreement | None:
    """The rest of the picture needs only the log, so it is drawn whatever goes wrong here."""
    if args.no_agreement or not run.layers or not (kept := kept_weights(folder)):
        return None
    note(f"{folder}: comparing the routing of {len(kept)} kept steps")
    try:
        return measure_agreement(args.trainer, folder, args.data)
    except (ToolError, OSError) as error:
        note(f"warning: {folder}: is drawn without its agreement: {error}")
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or its metrics.jsonl")
    add("--out", type=Path, default=Path(USAGE_PICTURE), help="(%(default)s)")
    add("--x", choices=AXES, default="step", help="the horizontal axis (%(default)s)")
    add("--data", type=Path, help="to compare the routing on (a file of the run's own)")
    add("--trainer", type=Path, default=ROOT / "train_moe", help="that compares it (train_moe)")
    add("--no-agreement", action="store_true", help="draw from the log alone, which is quick")
    add(
        "--tensorboard",
        type=Path,
        metavar="DIR",
        help="write TensorBoard's files there and draw nothing; follows runs that are in progress",
    )
    args = parser.parse_args()
    if args.tensorboard:
        from lib.event_files import write_event_files  # it loads PyTorch, which is slow

        write_event_files(args.runs, args.tensorboard)
        print(args.tensorboard)
        return
    folders = [path if path.is_dir() else path.parent for path in args.runs]
    names = [folder.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(path) for path in args.runs]
    runs = {name: Metrics(path) for name, path in zip(names, args.runs, strict=True)}
    agreements = {
        name: agreement_of(folder, runs[name], args) for name, folder in zip(names, folders, strict=True)
    }
    save_figure(draw(runs, args.x, agreements), args.out)
    print(args.out)


if __name__ == "__main__":
    run_tool(main)
