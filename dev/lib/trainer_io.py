"""The trainers' command line and files, as the Python tools use them."""

import argparse
import json
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

ROOT = Path(__file__).resolve().parents[2]
CHECKPOINT = "checkpoint.safetensors"
UNFINISHED = ".unfinished-"

Arrays = dict[str, NDArray[Any]]


class ToolError(Exception):
    """A failure that the user can act on. It is printed as one line, with exit status 1."""


def escaped(text: str) -> str:
    """A file's name must not control the terminal. As in C, control characters become \\xNN."""

    def in_hex(found: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors="surrogateescape"))

    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff]", in_hex, text)


def run_tool(main: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
            signal.signal(number, signal.default_int_handler)  # clean up as after Ctrl-C
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a file's name need not be UTF-8
    try:
        main()
    except (ToolError, OSError) as error:
        sys.exit(escaped(f"error: {' '.join(line.strip() for line in str(error).splitlines())}"))
    except KeyboardInterrupt:
        sys.exit("interrupted")


def note(text: str) -> None:
    print(escaped(text), file=sys.stderr, flush=True)


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled)


def print_table(title: str, rows: list[list[str]]) -> None:
    print(f"\n{title}\n\n{markdown_table(rows)}", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def trainer_parser(about: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trainer", type=Path, default=ROOT / "train_moe", help="(train_moe)")
    return parser


def flags(options: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items()]


def run_trainer(trainer: Path, command: str, options: Mapping[str, object], *words: str) -> str:
    """Runs one command to its end, and returns its standard output. `options` beat the other `words`."""
    arguments = [str(trainer.absolute()), command, *words, *flags(options)]
    result = subprocess.run(arguments, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise ToolError(f"{trainer} {command} failed: {result.stderr.strip()}")
    return result.stdout


def describe(trainer: Path, words: Sequence[str]) -> Any:
    """What the trainer makes of a command line: the full set of options, the device, and the model's size."""
    return json.loads(run_trainer(trainer, "describe", {}, *words))


@contextmanager
def new_output(path: Path) -> Iterator[Path]:
    """Yields a hidden place to make a file or folder, which moves to `path` only once it is whole.

    An empty folder at `path` is filled, not replaced: it may be a mount point, or a shell's current folder.
    """

    def require_unused() -> None:
        if path.is_dir() and all(p.name.startswith((UNFINISHED, "lost+found")) for p in path.iterdir()):
            return
        if path.exists():
            raise ToolError(f"{path}: already exists and is not an empty folder. Choose another name")

    require_unused()
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=UNFINISHED, dir=target if target.is_dir() else target.parent) as folder:
        made = Path(folder) / target.name
        yield made
        require_unused()
        if target.is_dir():
            for file in list(made.iterdir()) if made.is_dir() else [made]:
                file.rename(target / file.name)
        else:
            made.rename(target)


def require_no_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    is_small = path.is_file() and path.stat().st_size < 1024
    if is_small and path.read_bytes().startswith(b"version https://git-lfs"):
        raise ToolError(f"{path}: is a Git LFS pointer, not the file itself. Run `git lfs pull` beside it")


def read_tensors(path: Path, prefixes: tuple[str, ...] = ("",)) -> tuple[Arrays, dict[str, str]]:
    """The tensors whose names start with a prefix, and the metadata, of a file or a run folder."""
    if path.is_dir():
        path /= CHECKPOINT
    require_no_lfs_pointer(path)
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names if name.startswith(prefixes)}
            return tensors, file.metadata() or {}
    except (SafetensorError, TypeError) as error:
        raise ToolError(f"{path}: expected a train_moe checkpoint or dump: {error}") from error
