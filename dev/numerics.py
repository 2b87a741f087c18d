"""Runs one batch through each trainer and precision, and tabulates the errors against float64.

The weights come from a short run on the CPU, as a fresh router's scores are all nearly tied.
Any other option goes to that run, and so chooses the model: --experts 16 --gate sigmoid
"""

import argparse
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from compare import Difference, compare
from lib.trainer_io import ROOT, ToolError, print_table, read_tensors, run_tool, run_trainer

# With equal routes. bf16 rounds by up to 2^-8 at each of the few dozen stores between a token and a gradient.
TOLERANCES = {"fp32": 1e-4, "int16": 1.5e-3, "bf16": 3e-2, "int8": 0.15}


def column(rows: list[Difference]) -> dict[str, str]:
    shown = [row for row in rows if row.name.endswith((".moe", "logits", "loss"))]
    cells = {f"`{row.name}`": f"{row.error:.1e}" for row in shown}
    gradients = sorted(row.error for row in rows if row.name.startswith("grad."))
    cells["Median gradient"] = f"{gradients[len(gradients) // 2]:.1e}"
    cells["Worst gradient"] = f"{gradients[-1]:.1e}"
    if flips := [str(row.flips) for row in rows if row.flips is not None]:
        cells["Flipped picks, by layer"] = ", ".join(flips)
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cuda", type=Path, required=True, help="train_moe_cuda, or train_moe_emu")
    parser.add_argument("--steps", type=int, default=100, help="of training first (100)")
    parser.add_argument("--batch", type=int, default=4, help="sequences in the batch that is compared (4)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the dumps here, for dev/compare.py")
    parser.add_argument("--precision", choices=["fp32"], help="leave out bf16, which takes only some shapes")
    args, model = parser.parse_known_args()
    cuda = "CUDA (emulated)" if "emu" in args.cuda.name else "CUDA (GPU)"
    trainers = []
    for precision in ("fp32", "int16", "int8"):
        with suppress(ToolError):  # which is a processor without it
            run_trainer(ROOT / "train_moe", "describe", {"data": args.data, "precision": precision})
            trainers.append(("CPU", ROOT / "train_moe", precision))
    trainers.append((cuda, args.cuda, "fp32"))
    if not args.precision:
        trainers.append((cuda, args.cuda, "bf16"))

    faults = []
    with TemporaryDirectory() as scratch:
        run, folder = Path(scratch) / "run", args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        training = {"data": args.data, "steps": args.steps, "precision": "fp32", "out": run}
        run_trainer(ROOT / "train_moe", "train", training, *model)
        batch = {"data": args.data, "checkpoint": run, "batch": args.batch}
        exact = folder / "float64.safetensors"
        run_trainer(ROOT / "train_moe_f64", "dump", batch | {"out": exact})
        for routing, routes in (("free", {}), ("forced", {"routes": exact})):
            columns = {}
            for label, trainer, precision in trainers:
                out = folder / f"{label.split()[0].lower()}-{precision}-{routing}.safetensors"
                run_trainer(trainer, "dump", {**batch, **routes, "precision": precision, "out": out})
                rows = compare(read_tensors(exact)[0], read_tensors(out)[0])
                columns[f"{label}, {precision}"] = cells = column(rows)
                over = [row.name for row in rows if routes and not row.error <= TOLERANCES[precision]]
                faults += [f"{label} {precision}, first at {name}" for name in over[:1]]
            table = [[name, *(figures[name] for figures in columns.values())] for name in cells]
            print_table(f"Error against float64, with {routing} routing", [["", *columns], *table])
    if faults:
        raise ToolError(f"errors are too large even with forced routing: {'; '.join(faults)}")


if __name__ == "__main__":
    run_tool(main)
