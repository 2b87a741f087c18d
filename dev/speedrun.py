#!/usr/bin/env python3
"""Trains both recipes, a dense model and transformers' Mixtral in turn, and draws loss against time.

    dev/speedrun.py --data my.txt --picture speedrun.png -- --preset fine

Whatever follows -- goes to every run. The dense model does the arithmetic of the MoE's picked experts, under
the fast recipe. The clock counts training steps, and stops for validation and saving.
"""

import argparse
import os
from pathlib import Path

from lib.loss_race import dense_twin, pick, report, train_each
from lib.trainer_io import ToolError, describe, flags, note, positive, run_tool, trainer_parser
from peers.lineup import SHAPE

CLASSIC = "--recipe classic"


def require_plain_mixtral(trainer: Path, data: Path, o: dict[str, str]) -> None:
    """The peer takes a shape and a schedule, and reads bytes. It must not race a different model."""
    free = (*SHAPE, "preset", "steps", "lr", "warmup", "seed", "eval-windows", "precision")
    taken = {name: o[name] for name in free if name in o}
    plain = describe(trainer, flags(taken | {"data": data}))["options"]
    other = [f"--{name} {value}" for name, value in o.items() if plain.get(name) != value]
    if other or not data.is_file() or o["vocab-size"] != "256" or o["experts"] == "1":
        lacking = other[0] if other else "anything but an MoE on one text file"
        raise ToolError(f"transformers' Mixtral cannot follow {lacking}: give --peer none")


def main() -> None:
    parser = trainer_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="one text file; anything, with --peer none")
    parser.add_argument("--picture", type=Path, default=Path("speedrun.png"), help="(speedrun.png)")
    parser.add_argument("--peer", choices=["hf-grouped", "hf-eager", "none"], default="hf-grouped")
    parser.add_argument("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    parser.add_argument("options", nargs="*", help=argparse.SUPPRESS)
    args = parser.parse_args()
    common = [f"--data={args.data}", f"--threads={args.threads}", *args.options]
    classic, fast = ([*common, f"--recipe={recipe}"] for recipe in ("classic", "fast"))
    description = describe(args.trainer, classic)
    o = description["options"]
    if args.peer != "none":
        require_plain_mixtral(args.trainer, args.data, o)
    dense = [*fast, *flags(dense_twin(o))]
    runs = train_each(args.trainer, {CLASSIC: classic, "--recipe fast": fast, "dense, --recipe fast": dense})
    if args.peer != "none":
        from peers.mixtral_run import repeat_run  # PyTorch takes seconds to load

        note(name := "transformers' Mixtral, AdamW")
        threads = int(pick(common, ["--threads"])[-1].split("=")[-1])  # the last one, as the trainer took it
        runs[name] = repeat_run(runs[CLASSIC], args.data, o, args.peer, threads)
    title = f"{o['preset']} on {args.data.name}. {description['device']}"
    report(runs, runs[CLASSIC].final_loss, title, args.picture)


if __name__ == "__main__":
    run_tool(main)
