#!/usr/bin/env python3
"""Draws the training and the routing of runs that are finished or in progress.

The top panels overlay the runs. Below them, each layer of each run has a panel of its experts' shares.
For a run with --keep-every, the trainer also measures how far each kept step routes as the last one does.
"""

import argparse
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lib.agreement import Agreement, measure_agreement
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

Agreements = Mapping[str, Agreement | None]  # by run


class Panel(NamedTuple):
    title: str
    mark: float | None = None  # the height of a dashed line
    scale: str = "linear"
    limits: tuple[float, float] | None = None
    source: str = ""  # a path, whose end follows the title


def smooth(values: Floats) -> Floats:
    return np.array([part.mean(0) for part in np.array_split(values, min(POINTS, len(values)))])


def overview_lines(run: Metrics, x: Floats, agreement: Agreement | None) -> Iterator[tuple[Panel, Line2D]]:
    """What a run adds to the top panels."""

    def curve(values: Floats, **style: Any) -> Line2D:
        return Line2D(smooth(x), smooth(values), **style)

    def line(steps: Iterable[float], values: Iterable[float], **style: Any) -> Line2D:
        return Line2D(np.interp([*steps], run.step, x), [*values], **style)

    def dots(by_step: Mapping[int, float]) -> Line2D:
        return line(by_step, by_step.values(), **DOTS)

    loss = Panel("Loss: training (thin) and validation (dots)")
    yield loss, curve(run.loss, **THIN)
    yield loss, dots(run.validation)
    yield Panel("Validation, in bits per byte"), dots(run.bits_per_byte)
    for path, by_step in run.sources.items():
        yield Panel("Validation loss on", source=path), dots(by_step)
    yield Panel("Learning rate"), curve(run.lr)
    yield Panel("Gradient norm, before clipping", scale="log"), curve(run.grad_norm)
    if run.layers:
        largest = run.share.max((1, 2)) * run.experts
        yield Panel("Largest share over an even one, worst layer", mark=1), curve(largest)
        yield Panel("aux, worst layer (dashed: balanced)", mark=1), curve(run.aux.max(1))
        yield Panel("Router entropy in nats, mean of the layers"), curve(run.entropy.mean(1))
        yield Panel("% of picks dropped, worst layer (dashed: 5%)", mark=5), curve(100 * run.dropped.max(1))
    if agreement:
        panel = Panel(
            "% of picks as at the last step\n(thin: each layer, dashed: by chance)", limits=(0, 102)
        )
        yield panel, line(agreement.step, 100 * agreement.share.mean(1), **DOTS)
        yield from ((panel, line(agreement.step, 100 * layer, **THIN)) for layer in agreement.share.T)
        yield panel, line(agreement.step, 100 * agreement.chance.mean(1), **DASHED)


def loss_limits(runs: Iterable[Metrics]) -> tuple[float, float]:
    late: list[float] = []  # the first steps' losses would flatten the rest, where runs differ
    for run in runs:
        loss = smooth(run.loss)
        late += [*loss[len(loss) // 8 :], *run.validation.values()]
    margin = 0.05 * np.ptp(late) + 0.01
    return min(late) - margin, max(late) + margin


def draw_overview(figure: SubFigure, panels: Mapping[Panel, list[Line2D]], x_name: str) -> None:
    rows = math.ceil(len(panels) / COLUMNS)
    for index, (panel, lines) in enumerate(panels.items()):
        shared = figure.axes[0] if index else None
        axes = figure.add_subplot(rows, math.ceil(len(panels) / rows), index + 1, sharex=shared)
        for line in lines:
            axes.add_line(line)
        if panel.mark:
            axes.axhline(panel.mark, color="black", **DASHED)
        axes.autoscale()
        axes.set(yscale=panel.scale, ylim=panel.limits, xlabel=AXES[x_name])
        path = panel.source if len(panel.source) <= 28 else "..." + panel.source[-25:]
        axes.set_title(panel.title + (path and literal(path)), fontsize=10)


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


def draw(runs: Mapping[str, Metrics], x_name: str = "step", agreements: Agreements | None = None) -> Figure:
    panels = [(name, run, layer) for name, run in runs.items() for layer in range(len(run.layers))]
    if len(panels) > MOST_PANELS:
        raise ToolError(
            f"these runs have {len(panels)} layers, and a picture holds {MOST_PANELS}: draw fewer"
        )
    rows, columns = math.ceil(len(panels) / COLUMNS), min(COLUMNS, len(panels))
    all_lines: dict[Panel, list[Line2D]] = {}
    for index, (name, run) in enumerate(runs.items()):
        for panel, line in overview_lines(run, getattr(run, x_name), (agreements or {}).get(name)):
            line.set_color(f"C{index}")
            # A line of zeros, such as the drops of a run that has none, says nothing.
            all_lines.setdefault(panel, []).extend([line] if np.any(line.get_ydata()) else [])
    overview = {panel: lines for panel, lines in all_lines.items() if lines}
    heights = [3 * math.ceil(len(overview) / COLUMNS) + 0.6, *([2.3 * rows + 0.3] if panels else [])]
    figure = Figure(figsize=(15, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), 1, height_ratios=heights, squeeze=False)[:, 0]
    draw_overview(parts[0], overview, x_name)
    parts[0].axes[0].set_ylim(loss_limits(runs.values()))
    keys, names = [Line2D([], [], color=f"C{index}") for index in range(len(runs))], [*map(literal, runs)]
    parts[0].legend(keys, names, loc="outside upper center", ncols=min(5, len(runs)), frameon=False)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, or its metrics.jsonl")
    add("--out", type=Path, default=Path(USAGE_PICTURE), help="(%(default)s)")
    add("--x", choices=AXES, default="step", help="the horizontal axis (%(default)s)")
    add("--data", type=Path, help="to compare the routing on (a file of the run's own)")
    add("--trainer", type=Path, default=ROOT / "train_moe", help="that compares it (train_moe)")
    add("--no-agreement", action="store_true", help="draw from the log alone, which is quick")
    add("--tensorboard", type=Path, metavar="DIR", help="write its files instead, until the runs end")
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
    runs, agreements = {}, {}
    for name, path, folder in zip(names, args.runs, folders, strict=True):
        runs[name] = Metrics(path)
        try:
            if runs[name].layers and not args.no_agreement:
                agreements[name] = measure_agreement(args.trainer, folder, args.data)
        except (ToolError, OSError) as error:  # the rest of the picture needs only the log
            note(f"warning: {folder}: is drawn without its agreement: {error}")
    save_figure(draw(runs, args.x, agreements), args.out)
    print(args.out)


if __name__ == "__main__":
    run_tool(main)
