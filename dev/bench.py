"""Times whole training steps beside PyTorch (dev/peers/peer.py), on equal threads. Needs Linux.

Unless --peers names some, it tries every peer briefly. The best hand-tuned one and the best Mixtral then
take turns with the trainer. Every figure comes from the median step.
On a CPU the trainer runs in its default precision and in fp32, and the peers in fp32 and, if the processor
has bf16, in that too. On a GPU all are in bf16, and large models go one after another.

`--parts waits` times the other commands and tools, each beside a peer or a baseline (dev/waits/).
"""

import os
import platform
import re
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from threadpoolctl import threadpool_info

from lib.trainer_io import (
    ROOT,
    ToolError,
    describe,
    flags,
    note,
    positive,
    print_table,
    read_tensors,
    run_tool,
    run_trainer,
    trainer_parser,
)
from peers.peer import PEERS, SHAPE, VARIANTS
from peers.race import Runner, Schedule, race

PRESETS = ["tiny", "small", "fine", "base", "nano"]
PARTS = ["peers", "router", "waits"]
WAITS = ["eval", "sample", "inspect", "start-up", "save", "resume", "prepare", "import", "export"]
SHARES_A_CARD = 2e9  # the bytes of the largest model that races all its peers at once on a GPU
ENDLESS = {"lr": 3e-4, "steps": 10**9}  # a race ends its runners itself

Options = dict[str, Any]  # of a run. The peers take only its shape, data, threads, recipe and precision


def preset_options(preset: str, args: Namespace) -> Options:
    """The preset's shape, with the command line's changes."""
    given = {"vocab-size": args.vocab_size, "data": args.data, "threads": args.threads, "recipe": args.recipe}
    given |= {"precision": args.precision} if args.precision else {}
    options = describe(args.trainer, flags({"preset": preset} | given | args.shape))["options"]
    return {name: int(options[name]) for name in SHAPE} | given


def shape_words(options: Options) -> str:
    return " ".join(flags({name: options[name] for name in (*SHAPE, "vocab-size")}))


def random_tokens(folder: Path, vocab_size: int) -> Path:
    path = folder / f"random-{vocab_size}.bin"
    np.random.default_rng(0).integers(vocab_size, size=1 << 22, dtype=np.uint16).tofile(path)
    return path


def trainer_runner(name: str, options: Options, args: Namespace) -> Runner:
    only_steps = {"warmup": 0, "eval-every": 0, "save": "no", "kernels": args.kernels[-1]}
    command = [str(args.trainer.absolute()), *flags(ENDLESS | only_steps | options)]
    return Runner(name, command, options["batch"] * options["seq-len"], is_trainer=True)


def peer_runner(name: str, options: Options, args: Namespace) -> Runner:
    how = {"impl": name, "device": args.device}
    command = [sys.executable, str(ROOT / "dev/peers/peer.py"), *flags(how | options | ENDLESS)]
    return Runner(name, command, options["batch"] * options["seq-len"], is_trainer=False)


def require_success(runners: list[Runner]) -> None:
    for runner in runners:
        if runner.failure:
            raise ToolError(f"{runner.name} failed: {runner.failure}")


def race_alone(runner: Runner, schedule: Schedule) -> None:
    race([runner], schedule)
    note(f"  {runner.name}: {runner.failure or f'{runner.tokens_per_second:,.0f} tokens/s'}")


def fastest(runners: list[Runner]) -> Runner | None:
    """The best of those that finished, if any did."""
    return max((r for r in runners if not r.failure), key=lambda r: r.tokens_per_second, default=None)


# ---- Against PyTorch


def blas() -> str:
    """PyTorch's library for fp32 products and, for OpenBLAS, the processor whose kernels it runs."""
    library = re.findall(r"BLAS_INFO=(\w+)", torch.__config__.show())
    kernels = [f"OpenBLAS for {pool['architecture']}" for pool in threadpool_info() if "architecture" in pool]
    return "MKL" if library == ["mkl"] else ", ".join(dict.fromkeys(kernels or library))


def describe_machine(args: Namespace) -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    return f"{names[0]}, {args.threads} threads, PyTorch {torch.__version__} ({blas()})"


def handicap() -> str:
    """Whatever slows PyTorch on this CPU and so flatters us, to be printed beside each ratio."""
    if forced := os.environ.get("OPENBLAS_CORETYPE"):
        return f". UNFAIR: OPENBLAS_CORETYPE forces PyTorch onto the kernels for {forced}"
    if blas() == "MKL" and "GenuineIntel" not in Path("/proc/cpuinfo").read_text():
        return ". UNFAIR: PyTorch has MKL, which keeps its fastest code for Intel's processors"
    return ""


def best_peers(options: Options, args: Namespace) -> list[str]:
    if args.device == "cuda" and torch.cuda.get_device_capability() >= (9, 0):
        return ["lean-grouped", "lean-grouped-compile-graphs", "lean-grouped-compile-cudnn-graphs"]
    if args.device == "cuda":
        # Before Hopper, torch._grouped_mm is a loop too, which ours may beat and no graph can hold.
        return ["lean-loop", "lean-grouped", "hf-grouped", "lean-grouped-compile"]
    trials = [peer_runner(name, options, args) for name in PEERS]
    for trial in trials:
        race_alone(trial, replace(args.schedule, rounds=2))
    families = ([trial for trial in trials if trial.name.startswith(family)] for family in ("lean", "hf"))
    return [best.name for family in families if (best := fastest(family))]


def cpu_has_bf16() -> bool:
    return bool(re.search(r"\b(avx512_|amx_)?bf16\b", Path("/proc/cpuinfo").read_text()))


def peers_by_precision(options: Options, args: Namespace) -> dict[str, list[Runner]]:
    """PyTorch cannot train in integers, so those meet all that it does have on this machine."""
    usual = ["bf16"] if args.device == "cuda" else ["fp32", "bf16"] if cpu_has_bf16() else ["fp32"]
    peers: dict[str, list[Runner]] = {}
    for name in [args.precision] if args.precision in ("fp32", "bf16") else usual:
        own = options | {"precision": name}
        runners = [peer_runner(impl, own, args) for impl in args.peers or best_peers(own, args)]
        peers[name] = [replace(r, name=f"{r.name} in {name}") for r in runners] if peers else runners
    return peers


def compare_with_peers(preset: str, options: Options, args: Namespace) -> None:
    """The trainer's default meets the fastest peer. On a CPU, its fp32 also meets the fastest in fp32."""
    on_gpu = args.device == "cuda"
    families = peers_by_precision(options, args)
    peers = [peer for family in families.values() for peer in family]
    description = describe(args.trainer, flags(options))
    device = description["device"]
    contests = []  # each has a title, the trainer and its rivals
    for k in args.kernels:
        label, title = ("", preset) if k == "auto" else (f" --kernels {k}", f"{preset}, {k}")
        runner = trainer_runner(args.trainer.name + label, options | {"kernels": k}, args)
        contests.append((title, runner, peers))
    if not on_gpu and not args.precision and (len(families) > 1 or "int16" in device):
        in_fp32 = options | {"precision": "fp32", "kernels": "auto"}
        exact = trainer_runner(f"{args.trainer.name} --precision fp32", in_fp32, args)
        contests.append((f"{preset}, both in fp32", exact, families["fp32"]))
    ours = [runner for _, runner, _ in contests]
    if on_gpu and description["device_bytes"] > SHARES_A_CARD:
        for runner in ours + peers:
            race_alone(runner, args.schedule)
    else:
        race(ours + peers, args.schedule)
    for runner in ours + peers if on_gpu else ():
        if not runner.failure:  # here memory means the card's tensors, without PyTorch's cache
            runner.peak_bytes = (description if runner.is_trainer else runner.steps[-1])["device_bytes"]

    rows = [["Implementation", "Tokens/s", "Peak MB", "Steps timed"]]
    for r in ours + peers:
        if r.failure:
            rows.append([r.name, "failed", "", ""])
        else:
            tokens, megabytes = f"{r.tokens_per_second:,.0f}", f"{r.peak_bytes / 1e6:,.0f}"
            rows.append([r.name, tokens, megabytes, str(len(r.steps))])
    print_table(f"{preset}, on {device}: {shape_words(options)}", rows)
    for peer in peers:
        if peer.failure:
            print(f"\n{peer.name} failed: {peer.failure}")
    require_success(ours)
    for title, runner, rivals in contests:
        if not (best := fastest(rivals)):
            raise ToolError("no peer ran, so there is nothing to compare with")
        speed = runner.tokens_per_second / best.tokens_per_second
        memory = runner.peak_bytes / best.peak_bytes
        verdict = f"{speed:.2f}x the speed of {best.name}, in {memory:.2f} of its memory"
        print(f"\n{title}: {verdict}{'' if on_gpu else handicap()}", flush=True)


# ---- Against itself


def steered_runners(options: Options, args: Namespace, folder: Path) -> list[Runner]:
    """Two frozen models whose routers read each token's experts off the first columns of its embedding."""
    experts, top_k, dim, vocab_size = (options[name] for name in ("experts", "top-k", "dim", "vocab-size"))
    if not 1 < experts <= dim:
        raise ToolError("steering the router needs from 2 to --dim experts; leave it out of --parts")
    frozen = options | {"data": random_tokens(folder, vocab_size), "lr": 0}
    one_step = {"steps": 1, "batch": 1, "eval-batches": 1, "length": 0, "out": folder / "start"}
    run_trainer(args.trainer, "train", frozen | one_step)
    tensors, metadata = read_tensors(folder / "start", ("param.",))
    for layer in range(options["layers"]):
        tensors[f"param.layers.{layer}.router"] = 0.1 * np.eye(experts, dim, dtype=np.float32)
    embed, ids = tensors["param.embed"], np.arange(vocab_size)[:, None]
    runners = []
    for name, stride in (("balanced", top_k), ("collapsed", 0)):
        tensors["param.embed"] = embed.copy()
        tensors["param.embed"][ids, (stride * ids + np.arange(top_k)) % experts] = 10
        save_file(tensors, folder / name, metadata)
        runners.append(trainer_runner(name, frozen | {"init": folder / name}, args))
    return runners


def busiest_load(runner: Runner) -> float:
    """The busiest expert's picks over an even share, averaged over layers and steps."""
    loads = np.array([layer["load"] for step in runner.steps for layer in step["layers"]])
    return float(np.mean(loads.max(1) / loads.mean(1)))


def time_routers(options: Options, args: Namespace) -> list[str]:
    with TemporaryDirectory(prefix="bench-") as folder:
        runners = steered_runners(options, args, Path(folder))
        race(runners, args.schedule)
    require_success(runners)
    balanced, collapsed = (1e6 / runner.tokens_per_second for runner in runners)
    loads = (f"{busiest_load(runner):.2f}x even" for runner in runners)
    return [f"{balanced:.3f}", f"{collapsed:.3f}", f"{collapsed / balanced:.2f}", *loads]


def parse_arguments() -> Namespace:
    parser = trainer_parser(__doc__)
    add = parser.add_argument
    add("--preset", nargs="+", choices=PRESETS, default=["tiny", "small", "fine"])
    add("--parts", nargs="+", choices=PARTS, help="what to measure (all, or on cuda only peers)")
    add("--peers", nargs="+", choices=PEERS + VARIANTS, metavar="NAME", help="see dev/peers/peer.py --help")
    add("--rounds", type=positive, default=4, help="turns for each runner (4)")
    add("--seconds", type=float, default=2, help="of a turn (2)")
    add("--timeout", type=float, default=300, help="seconds for a runner to start and compile (300)")
    kernels = ["auto", "portable", "hopper"]
    add("--kernels", nargs="+", choices=kernels, default=["auto"], help="each races the peers (auto)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="of the peers")
    precisions = ["bf16", "fp32", "int16", "int8"]
    add("--precision", choices=precisions, help="of the trainer and, unless it is an integer, the peers")
    add("--recipe", choices=["classic", "fast"], default="classic", help="fast adds QK-norm and Muon")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    add("--data", type=Path, help="a text file (random tokens)")
    add("--vocab-size", type=positive, default=256, help="any but 256 means random tokens")
    for name in SHAPE:
        add(f"--{name}", type=positive, metavar="N", help="instead of the preset's")
    add = parser.add_argument_group("--parts waits").add_argument
    add("--rows", nargs="+", choices=WAITS, default=WAITS, help="what to time (all)")
    add("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"], help="of inputs (both)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name (%(default)s)")
    add("--megabytes", type=positive, default=200, help="of prepare.py's large input (200)")
    add("--llama", type=Path, metavar="PATH", help="llama.cpp's llama-bench (`make bench` gives it)")
    add("--disk", type=Path, default=ROOT / "build", help="a folder on the disk that is timed (build)")
    args = parser.parse_args()
    args.parts = args.parts or (PARTS if args.device == "cpu" else ["peers"])
    args.text = args.data or ROOT / "train_moe.c"  # for the other commands; steps may take random tokens
    args.shape = {name: value for name in SHAPE if (value := getattr(args, name.replace("-", "_")))}
    if args.vocab_size > 1 << 16:
        parser.error("--vocab-size must be at most 65536")
    if args.data and (args.data.suffix == ".bin" or not args.data.is_file()):
        parser.error(f"--data must be one text file, not {args.data}")
    if not args.seconds >= 0:
        parser.error("--seconds must be 0 or more")
    args.schedule = Schedule(args.rounds, args.seconds, args.timeout)
    return args


def main() -> None:
    args = parse_arguments()
    with TemporaryDirectory(prefix="bench-") as scratch:
        is_text = args.data and args.vocab_size == 256
        print(f"{describe_machine(args)}; {args.data if is_text else 'random tokens'}", flush=True)
        args.data = args.data if is_text else random_tokens(Path(scratch), args.vocab_size)
        presets = {preset: preset_options(preset, args) for preset in args.preset}
        for preset, options in presets.items() if "peers" in args.parts else ():
            note(f"timing {preset}")
            compare_with_peers(preset, options, args)
    if "router" in args.parts:
        heading = ["Preset", "Balanced", "Collapsed", "Ratio", "Top load, balanced", "Top load, collapsed"]
        rows = [[preset, *time_routers(options, args)] for preset, options in presets.items()]
        print_table("A collapsed router, in microseconds a token", [heading, *rows])
    if "waits" in args.parts:
        from waits.table import time_waits  # its libraries are slow to load, and only needed here

        time_waits(args)


if __name__ == "__main__":
    run_tool(main)
