#!/usr/bin/env python3
"""Trains one run for each seed and each value of some options, then writes a table and a picture.

    dev/sweep.py --out runs/lr --vary lr 1e-3 3e-3 1e-2 --seeds 1 2 -- --data my.txt --steps 300

Whatever follows -- goes to every run. All the runs are validated on the same tokens. Given again, the same
command carries on where it stopped, unless the data or the trainer has changed. With several paths in --data,
the table has each one's loss.

Runs with one seed share their batches and first weights, so the table also pairs each with the first
setting's run of that seed, and gives the mean difference in loss with its standard error.
"""

import argparse
import hashlib
import json
import math
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import combinations, product
from pathlib import Path
from typing import Any

import numpy as np

from lib.figures import USAGE_PICTURE, save_figure
from lib.metrics import Metrics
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

LAST_STEPS = 50  # the routing figures are means over these
DEAD_SHARE = 0.1  # of an even share, as in the trainer's own warning
MACHINE_OPTIONS = ("--threads", "--precision", "--kernels", "--expert-parallel")  # not in a checkpoint


def pick(arguments: Sequence[str], names: Sequence[str], wanted: bool = True) -> list[str]:
    """These options with their values, or else the rest."""
    words, option = [], ""
    for word in arguments:
        option = word.split("=")[0] if word.startswith("--") else option
        if (option in names) == wanted:
            words.append(word)
    return words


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


def seconds_per_step(trainer: Path, arguments: list[str], seconds: float) -> float:
    """As --minutes times it. A preset keeps that from choosing another model."""
    preset = [] if pick(arguments, ("--preset", "--init")) else ["--preset=tiny"]
    return float(describe(trainer, [*preset, *arguments, f"--minutes={seconds / 60}"])["step_seconds"])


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
    steps = max(1, round(seconds / seconds_per_step(trainer, arguments, seconds)))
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
        return Metrics(folder)

    folder.mkdir(parents=True, exist_ok=True)
    if started:
        how = [f"--resume={folder}", *pick(arguments, MACHINE_OPTIONS)]
    else:
        how = [*arguments, f"--out={folder}"]
        record.write_text(json.dumps(inputs))
    with log.open("a") as output:
        status = subprocess.run([trainer.absolute(), *how], stdout=output, stderr=output).returncode
    if status == 0 and is_finished(folder):
        return Metrics(folder)
    if (folder / "diverged.json").exists():
        return None
    last_line = "".join(log.read_text(errors="replace").splitlines()[-1:])
    raise ToolError(f"{folder} did not finish: {last_line}")


def mean(values: Sequence[Any], style: str) -> str:
    return f"{np.mean(values):{style}}" if values else ""


def mean_and_deviation(values: Sequence[float], style: str) -> str:
    return mean(values, style) + (f" ± {np.std(values, ddof=1):{style}}" if len(values) > 1 else "")


def final_values(validations: Iterable[dict[int, float]]) -> list[float]:
    return [by_step[max(by_step)] for by_step in validations if by_step]


def paired_difference(runs: Mapping[int, Metrics], first: Mapping[int, Metrics]) -> str:
    differences = [run.final_loss - first[seed].final_loss for seed, run in runs.items() if seed in first]
    if len(differences) < 2:
        return mean(differences, "+.3f")
    return f"{np.mean(differences):+.3f} ± {np.std(differences, ddof=1) / math.sqrt(len(differences)):.3f}"


def table_row(
    name: str, by_seed: Mapping[int, Metrics], first: Mapping[int, Metrics], seeds: int, description: Any
) -> dict[str, str]:
    """A setting's cells, by heading. `by_seed` has its runs that did not diverge, as `first` has for the
    first setting."""
    runs = list(by_seed.values())
    losses = [run.final_loss for run in runs]
    routed = [run for run in runs if run.layers]
    shares = [run.share[-LAST_STEPS:].mean(0) for run in routed]  # each is [layers, experts]
    dead = [(share < DEAD_SHARE / share.shape[1]).sum() for share in shares]
    return {
        "Setting": name if len(runs) == seeds else f"{name} ({seeds - len(runs)} of {seeds} diverged)",
        "Validation loss": mean(losses, ".3f"),
        "Over seeds": f"{min(losses):.3f}-{max(losses):.3f}" if runs else "",
        "Difference from the first": "" if by_seed is first else paired_difference(by_seed, first),
        "Largest share": mean([share.max() for share in shares], ".1%"),
        "Dead experts": f"{np.mean(dead):.1f} of {shares[0].size}" if routed else "",
        "Dropped": mean([run.dropped[-LAST_STEPS:] for run in routed], ".1%"),
        "Picks a token": mean([run.picks[-LAST_STEPS:] for run in routed], ".2f"),
        "Unserved": mean([run.unserved[-LAST_STEPS:] for run in routed], ".1%"),
        "aux": mean([run.aux[-LAST_STEPS:] for run in routed], ".2f"),
        "Seconds": mean([run.seconds[-1] for run in runs], ".1f"),
        "Bits per byte": mean(final_values(run.bits_per_byte for run in runs), ".3f"),
        "Parameters": f"{description['parameters']:,}",
        "Active": f"{description['active_parameters']:,}",
    }


def load_distance(trainer: Path, folder: Path, paths: Sequence[str], machine: Sequence[str]) -> float:
    """The share of one source's picks that would have to move to give it another's load.

    That is their total variation distance. This is its mean over the layers and the pairs of sources.
    """
    loads = []
    for path in paths:
        report = run_trainer(trainer, "inspect", {"checkpoint": folder, "data": path}, "--json", *machine)
        layers = json.loads(report)["layers"]
        loads.append(np.array([[expert["share"] for expert in layer["experts"]] for layer in layers]))
    return float(np.mean([np.abs(a - b).sum(1) / 2 for a, b in combinations(loads, 2)]))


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
    for name, arguments in settings.items() if args.seconds else ():
        if pick(arguments, ("--minutes",)):
            arguments.append(f"--minutes={args.seconds / 60}")
        else:
            steps = recorded_steps(args.trainer, args.out, name, arguments, args.seconds)
            arguments.append(f"--steps={steps}")
    distances: dict[str, list[float]] = {name: [] for name in settings}
    described = {name: describe(args.trainer, arguments) for name, arguments in settings.items()}
    finished: dict[str, dict[int, Metrics]] = {name: {} for name in settings}  # by seed
    for seed in args.seeds:
        for name, arguments in settings.items():
            folder = args.out / f"{folder_name(name)}-seed{seed}"
            run = train(args.trainer, folder, [*arguments, f"--seed={seed}"], described[name]["options"])
            print(f"{name}, seed {seed}: {f'{run.final_loss:.4f}' if run else 'diverged'}", file=sys.stderr)
            if run:
                finished[name][seed] = run
            if args.load_distance and run and run.layers:
                if not run.sources:
                    raise ToolError("--load-distance needs 2 to 32 paths that each have held-out data")
                machine = pick(arguments, ("--threads", "--precision", "--kernels"))
                distances[name].append(load_distance(args.trainer, folder, list(run.sources), machine))

    paths = dict.fromkeys(path for runs in finished.values() for run in runs.values() for path in run.sources)
    lengths = {run.step[-1] for runs in finished.values() for run in runs.values()}
    same_steps = len(lengths) == 1 and not args.seconds
    rows = []
    for name in settings:
        runs = list(finished[name].values())
        row = table_row(name, finished[name], next(iter(finished.values())), len(args.seeds), described[name])
        if not same_steps:
            row["Steps"] = mean([run.step[-1] for run in runs], ".0f")
        if args.load_distance:
            row["Load distance"] = mean_and_deviation(distances[name], ".1%")
        by_source = [final_values(run.sources.get(path, {}) for run in runs) for path in paths]
        rows.append([*row.values(), *(mean_and_deviation(losses, ".3f") for losses in by_source)])
    table = markdown_table([[*row, *(escaped(path).replace("|", r"\|") for path in paths)], *rows])
    table_path.write_text(table + "\n", errors="replace")
    print(f"\n{table}\n\n{table_path}")
    first_seed = {name: runs[args.seeds[0]] for name, runs in finished.items() if args.seeds[0] in runs}
    if first_seed:
        save_figure(draw(first_seed, "step" if same_steps else "seconds"), args.out / USAGE_PICTURE)
        print(args.out / USAGE_PICTURE)


if __name__ == "__main__":
    run_tool(main)
