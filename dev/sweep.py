#!/usr/bin/env python3
"""Trains one run for each seed and each value of some options, then writes a table and a picture.

    dev/sweep.py --out runs/lr --vary lr 1e-3 3e-3 1e-2 --seeds 1 2 -- --data my.txt --steps 300

Whatever follows -- goes to every run. All the runs are validated on the same tokens. Given again, the same
command carries on where it stopped, unless the data or the trainer has changed. With several paths in --data,
the table has each one's loss.
"""

import argparse
import hashlib
import json
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from itertools import combinations, product
from pathlib import Path

import numpy as np

from lib.figures import USAGE_PICTURE, save_figure
from lib.loss_race import pick, steps_that_fit
from lib.metrics import Metrics, read_metrics
from lib.trainer_io import (
    CHECKPOINT,
    ToolError,
    describe,
    escaped,
    flags,
    markdown_table,
    read_tensors,
    run_tool,
    run_trainer,
    trainer_parser,
)
from plot import draw

TRIAL_SHARE = 0.1  # of --seconds, for which a setting is timed
LAST_STEPS = 50  # the routing figures are means over these
DEAD_SHARE = 0.1  # of an even share, as in the trainer's own warning
MACHINE_OPTIONS = ("--threads", "--precision", "--kernels", "--expert-parallel")  # not in a checkpoint
HEADING = [
    *(
        "Setting",
        "Validation loss",
        "Over seeds",
        "Largest share",
        "Dead experts",
        "Dropped",
        "aux",
        "Seconds",
    ),
    *("Bits per byte", "Parameters", "Active"),
]


@cache
def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fingerprint(trainer: Path, arguments: Sequence[str], options: dict[str, str]) -> list[list[str]]:
    """All that decides a run: its arguments, and the bytes of the trainer and of each file that it reads."""
    data = [Path(line) for name in ("data", "val-data") for line in options.get(name, "").split("\n") if line]
    files = [trainer, *data, *(path.with_name("tokenizer.safetensors") for path in data)]
    for word in pick(arguments, ("--init", "--data", "--val-data")):
        path = Path(word.partition("=")[2] if word.startswith("--") else word)
        files += [path, path / CHECKPOINT]
    return [list(arguments), [digest(path) for path in files if path.is_file()]]


def on_the_same_tokens(trainer: Path, settings: dict[str, list[str]]) -> dict[str, list[str]]:
    """If the settings would be validated on different tokens, gives them all the largest validation."""
    described = [describe(trainer, arguments) for arguments in settings.values()]
    if len({run["validation"]["hash"] for run in described}) == 1:
        return settings
    lengths = [int(run["options"]["seq-len"]) for run in described]
    span = math.lcm(*lengths)
    spans = math.ceil(max(run["validation"]["tokens"] for run in described) / span)
    settings = {
        name: [
            *pick(arguments, ("--eval-batches",), wanted=False),
            *flags({"eval-span": span, "eval-windows": spans * span // length}),
        ]
        for (name, arguments), length in zip(settings.items(), lengths, strict=True)
    }
    if len({describe(trainer, arguments)["validation"]["hash"] for arguments in settings.values()}) > 1:
        raise ToolError(
            "the settings hold out different tokens, so losses would not compare: give one --val-data"
        )
    return settings


def recorded_steps(trainer: Path, out: Path, name: str, arguments: list[str], seconds: float) -> int:
    """The answer is kept beside the runs, so that all seeds, and the same command again, get the same one."""
    record = out / f"{folder_name(name)}.steps.json"
    question = [seconds, arguments, digest(trainer)]
    if record.exists() and (kept := json.loads(record.read_text()))["for"] == question:
        return int(kept["steps"])
    if any(out.glob(f"{folder_name(name)}-seed*/{CHECKPOINT}")):
        raise ToolError(
            f"{out} has runs of {name} with other --seconds, options or trainer: give another --out"
        )
    steps = steps_that_fit(trainer, arguments, seconds, TRIAL_SHARE * seconds)
    out.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps({"steps": steps, "for": question}))
    return steps


def is_finished(folder: Path) -> bool:
    if not (folder / CHECKPOINT).exists():
        return False
    metadata = read_tensors(folder, prefixes=())[1]
    return metadata["step"] == metadata["steps"]


def train(trainer: Path, folder: Path, arguments: list[str], options: dict[str, str]) -> Metrics | None:
    """Starts, resumes or skips one run. Returns None if it diverged."""
    record, log = folder / "arguments.json", folder / "log.txt"
    started = (folder / CHECKPOINT).exists()
    inputs = fingerprint(trainer, arguments, options)
    if started and (not record.exists() or json.loads(record.read_text()) != inputs):
        raise ToolError(
            f"{folder} came from other options, data or trainer: remove it, or give another --out"
        )
    if is_finished(folder):
        return read_metrics(folder)

    folder.mkdir(parents=True, exist_ok=True)
    if not started:
        record.write_text(json.dumps(inputs))
    how = (
        [f"--resume={folder}", *pick(arguments, MACHINE_OPTIONS)]
        if started
        else [*arguments, f"--out={folder}"]
    )
    with log.open("a") as output:
        status = subprocess.run([trainer.absolute(), *how], stdout=output, stderr=output).returncode
    if status == 0 and is_finished(folder):
        return read_metrics(folder)
    if (folder / "diverged.json").exists():
        return None
    last_line = "".join(log.read_text(errors="replace").splitlines()[-1:])
    raise ToolError(f"{folder} did not finish: {last_line}")


def table_row(name: str, outcomes: Sequence[Metrics | None], parameters: Sequence[int]) -> list[str]:
    runs = [run for run in outcomes if run]
    if len(runs) < len(outcomes):
        name += f" ({len(outcomes) - len(runs)} of {len(outcomes)} diverged)"
    sizes = [f"{count:,}" for count in parameters]
    if not runs:
        return [name, *[""] * (len(HEADING) - 1 - len(sizes)), *sizes]
    losses = [run.final_loss for run in runs]
    routing = [""] * 4
    if runs[0].layers:
        share = np.array([run.share[-LAST_STEPS:].mean(0) for run in runs])  # [seeds, layers, experts]
        routing = [
            f"{share.max((1, 2)).mean():.1%}",
            f"{(share < DEAD_SHARE / runs[0].experts).sum((1, 2)).mean():.1f} of {share[0].size}",
            f"{np.mean([run.dropped[-LAST_STEPS:] for run in runs]):.1%}",
            f"{np.mean([run.aux[-LAST_STEPS:] for run in runs]):.2f}",
        ]
    seconds = np.mean([run.seconds[-1] for run in runs])
    bits = [run.bits_per_byte.get(max(run.validation), np.nan) for run in runs]
    return [
        name,
        f"{np.mean(losses):.3f}",
        f"{min(losses):.3f}-{max(losses):.3f}",
        *routing,
        f"{seconds:.1f}",
        "" if np.isnan(bits).any() else f"{np.mean(bits):.3f}",
        *sizes,
    ]


def load_distance(trainer: Path, folder: Path, paths: Sequence[str], machine: Sequence[str]) -> float:
    """The share of one source's picks that would have to move to give it another's load.

    That is their total variation distance. This is its mean over the layers and the pairs of sources.
    """
    loads = []
    for path in paths:
        found = json.loads(
            run_trainer(trainer, "inspect", {"checkpoint": folder, "data": path}, "--json", *machine)
        )
        loads.append(
            np.array([[expert["share"] for expert in layer["experts"]] for layer in found["layers"]])
        )
    return float(np.mean([np.abs(a - b).sum(1) / 2 for a, b in combinations(loads, 2)]))


def over_seeds(values: Sequence[float], style: str) -> str:
    if not values:
        return ""
    return f"{np.mean(values):{style}}" + (f" ± {np.std(values, ddof=1):{style}}" if len(values) > 1 else "")


def source_columns(outcomes: dict[str, list[Metrics | None]]) -> dict[str, list[str]]:
    finished = [[run for run in runs if run] for runs in outcomes.values()]
    paths = dict.fromkeys(path for runs in finished for run in runs for path in run.sources)
    return {
        escaped(path).replace("|", r"\|"): [
            over_seeds([run.sources[path][max(run.validation)] for run in runs if path in run.sources], ".3f")
            for runs in finished
        ]
        for path in paths
    }


def folder_name(setting: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", setting).lstrip(".")


def parse_arguments() -> tuple[argparse.Namespace, dict[str, list[str]]]:
    """Also returns each setting's name, with its arguments for the trainer."""
    parser = trainer_parser(__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for the runs, table.md and moe_expert_usage.png")
    add(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar=("OPTION", "VALUE"),
        help="an option, without its dashes, and values; repeat it for a grid",
    )
    add("--also", action="append", default=[], metavar="'NAME: OPTIONS'", help="one more setting; repeatable")
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], help="(1 2 3)")
    add("--seconds", type=float, metavar="S", help="give each setting the steps that fit in S seconds")
    add("--load-distance", action="store_true", help="also measure how far the sources' loads differ")
    add("common", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()

    varied = {option: values for option, *values in args.vary}
    if len(varied) < len(args.vary):
        parser.error("give each option to --vary once, with all its values")
    grid = product(*([f"{option}={value}" for value in values] for option, values in varied.items()))
    settings = [(", ".join(point), [f"--{word}" for word in point]) for point in grid if point]
    for text in args.also:
        name, colon, options = text.partition(":")
        if not colon:
            parser.error(f"--also takes 'NAME: OPTIONS', not {text!r}")
        settings.append((name.strip(), shlex.split(options)))
    if not settings or not all(varied.values()):
        parser.error("give --vary an option and its values, or give --also")
    if any(pick(args.common + options, ("--seed",)) for _, options in settings):
        parser.error("seeds go in --seeds")
    if args.seconds is not None and not 0 < args.seconds < math.inf:
        parser.error("--seconds must be above 0")
    if args.seconds and any(pick(args.common + options, ("--steps",)) for _, options in settings):
        parser.error("--seconds chooses the steps: leave --steps out")
    folders = [(folder_name(name), seed) for name, _ in settings for seed in args.seeds]
    if len(set(folders)) < len(folders):
        parser.error("two settings or seeds have the same name")
    return args, {name: args.common + options for name, options in settings}


def main() -> None:
    args, settings = parse_arguments()
    table_path = args.out / "table.md"
    if table_path.exists() and not table_path.read_bytes().startswith(b"| Setting "):
        raise ToolError(f"{table_path}: already exists, and is not a sweep's table. Give another --out")
    settings = on_the_same_tokens(args.trainer, settings)
    columns: dict[str, list[str]] = {}  # that follow the usual ones
    if args.seconds:
        for name, arguments in settings.items():
            steps = recorded_steps(args.trainer, args.out, name, arguments, args.seconds)
            settings[name] = [*arguments, f"--steps={steps}"]
            columns.setdefault("Steps", []).append(str(steps))
    distances: dict[str, list[float]] = {name: [] for name in settings}
    described = {name: describe(args.trainer, arguments) for name, arguments in settings.items()}
    outcomes: dict[str, list[Metrics | None]] = {name: [] for name in settings}
    for seed in args.seeds:
        for name, arguments in settings.items():
            folder = args.out / f"{folder_name(name)}-seed{seed}"
            run = train(args.trainer, folder, [*arguments, f"--seed={seed}"], described[name]["options"])
            outcomes[name].append(run)
            print(f"{name}, seed {seed}: {f'{run.final_loss:.4f}' if run else 'diverged'}", file=sys.stderr)
            if args.load_distance and run and run.layers:
                if not run.sources:
                    raise ToolError("--load-distance needs 2 to 32 paths that each have held-out data")
                machine = pick(arguments, ("--threads", "--precision", "--kernels"))
                distances[name].append(load_distance(args.trainer, folder, list(run.sources), machine))

    if args.load_distance:
        columns["Load distance"] = [over_seeds(values, ".1%") for values in distances.values()]
    more = [*columns.items(), *source_columns(outcomes).items()]
    rows = [HEADING + [heading for heading, _ in more]]
    for index, (name, runs) in enumerate(outcomes.items()):
        parameters = [described[name][key] for key in ("parameters", "active_parameters")]
        rows.append(table_row(name, runs, parameters) + [cells[index] for _, cells in more])
    table = markdown_table(rows)
    table_path.write_text(table + "\n", errors="replace")
    print(f"\n{table}\n\n{table_path}")
    first_seed = {name: runs[0] for name, runs in outcomes.items() if runs[0]}
    if first_seed:
        save_figure(draw(first_seed, "seconds" if args.seconds else "step"), args.out / USAGE_PICTURE)
        print(args.out / USAGE_PICTURE)


if __name__ == "__main__":
    run_tool(main)
