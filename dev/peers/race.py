"""Times training processes against each other.

A machine's speed drifts, so the runners take short turns. Each is started and warmed up once, and is stopped
by a signal between its turns. All of them log a line of JSON, with step_ms, for each step.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

WARMUP_STEPS = 2
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Schedule:
    rounds: int
    seconds: float  # of a turn, which also lasts for at least one whole step
    timeout: float  # for a turn, or for starting and compiling


@dataclass
class Runner:
    name: str
    command: list[str]
    tokens: int  # in a step
    is_trainer: bool  # a trainer logs to its run folder, and a peer to standard output
    steps: list[dict[str, Any]] = field(default_factory=list)  # the timed ones
    peak_bytes: float = 0  # resident
    failure: str = ""

    @property
    def tokens_per_second(self) -> float:
        return 1e3 * self.tokens / statistics.median(float(step["step_ms"]) for step in self.steps)


class Lane:
    """A runner's process, in a group of its own, and its files. `cleanup` ends and removes them."""

    def __init__(self, runner: Runner, cleanup: ExitStack) -> None:
        self.runner = runner
        folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="bench-")))
        self.log, self.errors = folder / "metrics.jsonl", folder / "stderr"
        command = [*runner.command, f"--out={folder}"] if runner.is_trainer else runner.command
        with self.log.open("w") as log, self.errors.open("w") as errors:
            output = subprocess.DEVNULL if runner.is_trainer else log
            self.process = subprocess.Popen(command, stdout=output, stderr=errors, process_group=0)
        cleanup.callback(self.process.wait)
        cleanup.callback(self.send, signal.SIGKILL)

    def send(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def lines(self) -> list[str]:
        return [line for line in self.log.read_text().split("\n")[:-1] if "step_ms" in line]

    def advance(self, steps: int, seconds: float, timeout: float) -> list[dict[str, Any]]:
        """Runs for at least that many steps and seconds, and returns the steps, or none after a failure."""
        runner, before, start = self.runner, len(self.lines()), time.monotonic()
        self.send(signal.SIGCONT)
        time.sleep(seconds)
        while len(self.lines()) < before + steps and self.process.poll() is None:
            if time.monotonic() - start > seconds + timeout:
                runner.failure = f"too slow for --timeout {timeout:g}"
                self.send(signal.SIGKILL)
                return []
            time.sleep(POLL_SECONDS)
        self.send(signal.SIGSTOP)
        if self.process.poll() is not None:
            lines = self.errors.read_text(errors="replace").strip().splitlines()
            causes = [line for line in lines if re.match(r"\S*[eE]rror:", line)] or lines or [""]
            runner.failure = f"exit status {self.process.returncode}: {causes[-1][:300]}"
            return []
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        runner.peak_bytes = 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", status)))
        return [json.loads(line) for line in self.lines()[before:]]


def race(runners: list[Runner], schedule: Schedule) -> None:
    """Fills in each runner's timed steps and peak memory, or its failure."""
    with ExitStack() as cleanup:
        lanes = [Lane(runner, cleanup) for runner in runners]  # so that they compile side by side
        for lane in lanes:
            lane.advance(WARMUP_STEPS, 0, schedule.timeout)
        for lane in lanes * schedule.rounds:
            if not lane.runner.failure:
                # A turn's first step began in the turn before, so its time includes the pause.
                lane.runner.steps += lane.advance(2, schedule.seconds, schedule.timeout)[1:]
