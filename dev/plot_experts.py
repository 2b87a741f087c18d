#!/usr/bin/env python3
"""Draws which experts take which files, from the output of `train_moe inspect --json`."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from lib.figures import literal, save_figure
from lib.metrics import Floats
from lib.trainer_io import ToolError, run_tool

COLOURS = np.array(colormaps["tab10"](range(10)))[:, :3]


def read_rates(path: Path) -> tuple[list[str], list[int], Floats]:
    """The files, the layers, and the share of a file's tokens that pick an expert: [layer, expert, file]."""
    try:
        report = json.loads(path.read_bytes())
        labels = [f"{file['path'][-24:]}, {file['tokens']:,} tokens" for file in report["files"]]
        rates = []
        for layer in report["layers"]:
            picks = sum(expert["together"][number] for number, expert in enumerate(layer["experts"]))
            by_file = np.array([expert["by_file"] for expert in layer["experts"]])
            rates.append(by_file * picks / report["tokens"])
        return labels, [layer["layer"] for layer in report["layers"]], np.array(rates)
    except (ValueError, KeyError, TypeError) as error:
        raise ToolError(f"{path}: expected the output of `inspect --json`, without --against") from error


def cell_colours(rates: Floats) -> Floats:
    """That of the file which picks the expert most often, paled to white as the next file comes level."""
    ranked = np.sort(rates, axis=-1)
    lead = np.minimum(ranked[..., -1:] - ranked[..., -2:-1], 1)
    return np.asarray(1 - lead * (1 - COLOURS[rates.argmax(-1)]))


def draw(labels: list[str], layers: list[int], rates: Floats) -> Figure:
    figure = Figure(figsize=(8, 6.2), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="expert", ylabel="layer")
    edges = (-0.5, rates.shape[1] - 0.5, layers[-1] + 0.5, layers[0] - 0.5)
    axes.imshow(cell_colours(rates), extent=edges, aspect="auto", interpolation="nearest")
    axes.set_title(
        "Full colour: all of one file's tokens pick the expert, and no others. White: no file leads", size=10
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    patches = [Patch(color=tuple(colour)) for colour in COLOURS[: len(labels)]]
    figure.legend(patches, [*map(literal, labels)], loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, metavar="JSON", help="what `inspect --json` printed")
    parser.add_argument("--out", type=Path, metavar="PICTURE", help="by default, JSON's name with .png")
    args = parser.parse_args()
    labels, layers, rates = read_rates(args.report)
    if not 2 <= len(labels) <= len(COLOURS):
        raise ToolError(f"{args.report}: the picture compares 2 to {len(COLOURS)} files, not {len(labels)}")
    out = args.out or args.report.with_suffix(".png")
    save_figure(draw(labels, layers, rates), out)
    print(out)


if __name__ == "__main__":
    run_tool(main)
