"""Holds one training step of a small model to the counts recorded in counts.jsonl.

counts.py TRAINER            fails if a count is worse than the recorded one
counts.py TRAINER --record   records today's
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

RECORD = Path(__file__).with_name("counts.jsonl")
MODEL = "--layers 4 --dim 128 --heads 2 --experts 8 --top-k 2 --expert-dim 64 --batch 2 --seq-len 64"
# Hopper's run has wider experts, so that it takes both sizes of tile.
RUNS = {
    "bf16": "--kernels portable",
    "hopper": "--kernels hopper --expert-dim 192",
    "fp32": "--precision fp32",
}
# Another nvcc emits slightly other code, and another processor's rounding can move a token to another expert.
SLACK = 0.02

Table = dict[tuple[str, str], Counter[str]]  # by run and kernel


def count(trainer: str, options: str, steps: int) -> dict[str, Counter[str]]:
    """The counts of a whole run, by kernel. The weights hardly move, so its validation is always the same."""
    with tempfile.TemporaryDirectory() as folder:
        text, counts = Path(folder, "text.txt"), Path(folder, "counts")
        text.write_text(" ".join(f"{n:x} squared is {n * n}." for n in range(500)))
        arguments = f"{MODEL} {options} --steps {steps} --lr 1e-12 --eval-batches 1 --length 0".split()
        command = [trainer, "--data", str(text), "--out", f"{folder}/run", *arguments]
        done = subprocess.run(
            command, env={**os.environ, "SIM_COUNTS": str(counts)}, capture_output=True, text=True
        )
        if done.returncode != 0:
            sys.exit(done.stderr)
        rows = [json.loads(line) for line in counts.read_text().splitlines()]
    return {row.pop("kernel"): Counter(row) for row in rows}


def measure(trainer: str) -> Table:
    """A run of two steps less a run of one leaves a step, without the start-up and the validation."""
    table: Table = {}
    for run, options in RUNS.items():
        one, two = (count(trainer, options, steps) for steps in (1, 2))
        for kernel, counts in two.items():
            step = counts - one.get(kernel, Counter())
            if step["launches"]:
                table[run, kernel] = step
    return table


def with_totals(table: Table) -> Table:
    totals: Table = defaultdict(Counter)
    for (run, _), counts in table.items():
        totals[run, "all kernels"] += counts
    return {**table, **totals}


def worse(now: Table, recorded: Table) -> list[str]:
    """A new kernel is judged only through its run's totals."""
    now, recorded = with_totals(now), with_totals(recorded)
    lines = [f"{run}: nothing is recorded" for run in RUNS if (run, "all kernels") not in recorded]
    for key in sorted(now.keys() & recorded.keys()):
        for name, value in now[key].items():
            limit = recorded[key][name] * (1 if name == "launches" else 1 + SLACK)
            if value > limit:
                lines.append(f"{key[0]}, {key[1]}: {name} rose from {recorded[key][name]} to {value}")
    return lines


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["--record"]):
        sys.exit(__doc__)
    now = measure(sys.argv[1])
    if sys.argv[2:]:
        lines = [
            json.dumps({"run": run, "kernel": kernel, **counts}) for (run, kernel), counts in now.items()
        ]
        RECORD.write_text("\n".join(lines) + "\n")
        return
    rows = [json.loads(line) for line in RECORD.read_text().splitlines()]
    recorded = {(row.pop("run"), row.pop("kernel")): Counter(row) for row in rows}
    if lines := worse(now, recorded):
        sys.exit("\n".join([*lines, "If that is the price of something better, run `make record-counts`."]))


if __name__ == "__main__":
    main()
