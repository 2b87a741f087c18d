"""That the benchmark compares like with like and reports faithfully. Nothing here judges a speed."""

import json
import re
import sys

import pytest
import torch

import bench
from lib.trainer_io import flags
from peers import peer
from peers.race import Runner, Schedule, race

SHAPE = {"layers": 2, "dim": 32, "heads": 2, "experts": 4, "top-k": 2, "expert-dim": 16, "batch": 2}
SHAPE |= {"seq-len": 16, "head-size": 16, "vocab-size": 256, "threads": 1}
QUICK = ["--preset=tiny", "--rounds=2", "--seconds=0", *flags(SHAPE)]


def losses(text, **options):
    arguments = flags({**SHAPE, "data": text, "steps": 5, "lr": 0.01, **options})
    o = peer.parse_arguments(arguments)
    return list(peer.train(o, peer.build(o)))


@pytest.mark.parametrize("impl", peer.EAGER_PEERS)
def test_peers_train_the_same_model(impl, text):
    expected = losses(text, impl="hf-eager")
    assert expected[-1] < expected[0] - 0.5
    assert losses(text, impl=impl) == pytest.approx(expected, rel=1e-5)
    assert losses(text, impl=impl, precision="bf16") == pytest.approx(expected, rel=5e-3)


def test_the_peers_muon_moves_every_direction_alike(text):
    o = peer.parse_arguments(
        flags({**SHAPE, "data": text, "steps": 1, "lr": 0.01, "impl": "lean-loop", "recipe": "fast"})
    )
    model = peer.build(o)
    before = model.layers[0].attn_out.detach().clone()
    list(peer.train(o, model))
    step = (before * (1 - 0.1 * o.lr) - model.layers[0].attn_out.detach()) / (o.lr * 0.2 * 32**0.5)
    largest = torch.linalg.svdvals(step)[:8]
    assert 0.6 < largest.min() <= largest.max() < 1.4


@pytest.mark.parametrize("forced", ["", "Haswell"])
def test_a_forced_blas_kernel_marks_the_ratio(tool, monkeypatch, capsys, forced):
    monkeypatch.setenv("OPENBLAS_CORETYPE", forced)
    monkeypatch.setattr(bench, "blas", lambda: "OpenBLAS")
    line = json.dumps({"step_ms": 1})
    command = ["sh", "-c", 'while sleep 0.01; do echo "$0"; done', line]
    monkeypatch.setattr(bench, "peer_runner", lambda name, *_: Runner(name, command, 32, is_trainer=False))
    tool(bench, *QUICK, "--parts", "peers", "--peers", "lean-loop")
    ratios = [line for line in capsys.readouterr().out.splitlines() if "x the speed" in line]
    assert ratios
    assert all(("UNFAIR" in line) == bool(forced) for line in ratios)


def test_an_attention_backend_is_forced(text):
    assert losses(text, impl="lean-loop-flash") == pytest.approx(losses(text, impl="lean-loop"), rel=1e-5)
    with pytest.raises(RuntimeError, match="No viable backend"):  # a CPU has no cuDNN
        losses(text, impl="lean-loop-cudnn")


def test_the_whole_report(tool, text, capsys, monkeypatch):
    monkeypatch.setattr(bench, "cpu_has_bf16", lambda: False)
    every_part = ["--parts", *set(bench.PARTS) - {"waits"}]
    tool(bench, *QUICK, "--data", text, "--peers", "lean-loop", *every_part)
    output = capsys.readouterr().out
    assert re.search(r"tiny: [\d.]+x the speed of lean-loop, in 0\.\d+ of its memory", output)
    assert re.search(r"\| 1\.[01]\dx even +\| 2\.00x even", output)


def test_the_best_peers_race(tool, monkeypatch, capsys):
    started = []

    def stand_in(name, options, args):
        started.append(name)
        line = json.dumps({"step_ms": 1 if name in ("lean-grouped", "hf-eager-compile") else 2})
        return Runner(name, ["sh", "-c", 'while sleep 0.01; do echo "$0"; done', line], 32, is_trainer=False)

    monkeypatch.setattr(bench, "peer_runner", stand_in)
    monkeypatch.setattr(bench, "cpu_has_bf16", lambda: False)
    tool(bench, *QUICK, "--parts", "peers")
    assert started == [*peer.PEERS, "lean-grouped", "hf-eager-compile"]
    assert re.search(r"lean-grouped +\| 32,000", capsys.readouterr().out)


def test_the_headline_is_against_autocast_where_that_is_faster(tool, monkeypatch, capsys):
    def stand_in(name, options, args):
        line = json.dumps({"step_ms": {"fp32": 2, "bf16": 1}[options["precision"]]})
        return Runner(name, ["sh", "-c", 'while sleep 0.01; do echo "$0"; done', line], 32, is_trainer=False)

    monkeypatch.setattr(bench, "peer_runner", stand_in)
    monkeypatch.setattr(bench, "cpu_has_bf16", lambda: True)
    tool(bench, *QUICK, "--parts", "peers", "--peers", "lean-loop")
    output = capsys.readouterr().out
    assert re.search(r"tiny: [\d.]+x the speed of lean-loop in bf16,", output)
    assert re.search(r"tiny, both in fp32: [\d.]+x the speed of lean-loop,", output)


def test_a_bench_without_peers_fails(tool, monkeypatch):
    monkeypatch.setattr(bench, "peer_runner", lambda name, *_: Runner(name, ["false"], 32, is_trainer=False))
    with pytest.raises(SystemExit, match="no peer ran"):
        tool(bench, *QUICK, "--parts", "peers", "--peers", "lean-loop")


def test_a_race_leaves_out_pauses_and_outlives_failures():
    def python(name, code):
        return Runner(name, [sys.executable, "-uc", f"import json, time\n{code}"], 1, is_trainer=False)

    steady = "for step in range(10**6): time.sleep(0.005); print(json.dumps({'step': step, 'step_ms': 5}))"
    runners = [python("crash", "raise MemoryError('full')"), python("hang", "time.sleep(60)")]
    runners += [python("small", steady), python("large", f"ballast = b'x' * 10**8\n{steady}")]
    race(runners, Schedule(rounds=3, seconds=0, timeout=3))
    crash, hang, small, large = runners
    assert "MemoryError: full" in crash.failure
    assert "too slow" in hang.failure
    numbers = [step["step"] for step in small.steps]
    assert numbers[-1] - numbers[0] + 1 - len(numbers) == 2  # one step left out for each pause
    assert large.peak_bytes - small.peak_bytes == pytest.approx(1e8, rel=0.05)
