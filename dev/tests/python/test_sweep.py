"""dev/sweep.py, dev/plot.py and the JSON that they read, on real runs of a very small model."""

import fcntl
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from safetensors.numpy import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sweep as sweeper
from conftest import trainer
from lib import event_files
from lib.agreement import measure_agreement
from lib.figures import save_figure
from lib.metrics import Metrics
from lib.trainer_io import ROOT, ToolError, read_tensors
from plot import draw
from sweep import MACHINE_OPTIONS, paired_difference, pick, table_row

MODEL = "--layers 2 --dim 16 --heads 2 --experts 4 --expert-dim 8 --batch 2 --seq-len 16"
COMMON = ["--data", ROOT / "train_moe.c", *f"{MODEL} --steps 12 --warmup 12 --threads 1".split()]


def tool(name, *arguments):
    command = [sys.executable, ROOT / "dev" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def sweep(out, *arguments, extra=""):
    return tool("sweep.py", "--out", out, "--seeds", "1", "2", *arguments, "--", *COMMON, *extra.split())


def write_run(folder, loads, dropped=0.0, tail="", first=0, loss=2.5):
    """A run of 60 steps whose layers have these loads throughout."""
    folder.mkdir()
    router = {"aux": 1.5, "entropy": 0.5, "dropped": dropped, "unserved": dropped / 5}
    layers = [{"layer": first + index, **router, "load": load} for index, load in enumerate(loads)]
    each = {"loss": 3, "lr": 0.01, "grad_norm": 2, "step_ms": 100, "layers": layers}
    steps = [{"step": s, "tokens": 50 * s, **each} for s in range(1, 61)]
    lines = [*steps, {"step": 60, "val_loss": loss, "val_bits_per_byte": 1.25}]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)
    return folder


def test_a_sweep_carries_on_where_it_stopped(tmp_path):
    settings = ["--vary", "aux-weight", "0", "0.1", "--also", "dense/wide: --experts 1"]
    first = sweep(tmp_path, *settings)
    assert first.returncode == 0, first.stderr
    heading, _, moe, _, dense = (line.split("|") for line in (tmp_path / "table.md").read_text().splitlines())
    # 8,192 in embed and head, 16 in norm, and in each layer 1,056, 64 for a router and 384 an expert
    sizes = [[cell.strip() for cell in row[-3:-1]] for row in (heading, moe, dense)]
    assert sizes == [["Parameters", "Active"], ["13,520", "11,984"], ["11,088", "11,088"]]
    assert (tmp_path / "moe_expert_usage.png").read_bytes().startswith(b"\x89PNG")
    runs = sorted(tmp_path.glob("*/checkpoint.safetensors"))
    weights = [path.read_bytes() for path in runs]
    assert len(set(weights)) == 6

    # One run never started, and one stopped half-way. The warm-up keeps the rate independent of --steps.
    for path in runs[:2]:
        path.unlink()
        path.with_name("metrics.jsonl").unlink()
    half = [*COMMON, "--aux-weight=0", "--seed=2", "--steps=6", f"--out={runs[1].parent}"]
    subprocess.run([ROOT / "train_moe", *half], check=True, capture_output=True)
    tensors, metadata = read_tensors(runs[1])
    save_file(tensors, runs[1], metadata | {"steps": "12"})
    untouched = [path.stat().st_mtime_ns for path in runs[2:]]
    assert sweep(tmp_path, *settings).returncode == 0
    assert [path.read_bytes() for path in runs] == weights
    assert [path.stat().st_mtime_ns for path in runs[2:]] == untouched

    changed = sweep(tmp_path, *settings, extra="--lr 0.5")
    assert changed.returncode == 1 and "other options, data or trainer" in changed.stderr


@pytest.fixture
def quick_sweep(tmp_path, monkeypatch):
    """One seed, in this process and without the picture. Returns each setting's last validation loss."""

    def run(*arguments, common=COMMON):
        words = ["--out", tmp_path / "out", "--seeds", 1, *arguments, "--", *common, "--length", 0]
        monkeypatch.setattr(sys, "argv", ["sweep.py", *map(str, words)])
        monkeypatch.setattr(sweeper, "draw", lambda *_: Figure())
        sweeper.digest.cache_clear()
        sweeper.main()
        folders = sorted((tmp_path / "out").glob("*-seed1"))
        return {folder.name[:-6]: Metrics(folder).final_loss for folder in folders}

    return run


def test_several_varied_options_make_a_grid(quick_sweep):
    losses = quick_sweep("--vary", "experts", 4, 8, "--vary", "lr", "1e-3", "1e-2")
    assert list(losses) == [f"experts={e}_lr={lr}" for e in (4, 8) for lr in ("1e-2", "1e-3")]
    assert len(set(losses.values())) == 4


@pytest.mark.parametrize("given", [[], ["--eval-batches", 3]])
def test_every_setting_is_scored_on_the_same_tokens(given, quick_sweep):
    """Attention adds nothing to these untrained models, so only the choice of tokens can move the loss."""
    settings = ["--also", "whole: --batch 8", "--also", "split: --batch 1 --grad-accum 8"]
    settings += ["--vary", "seq-len", 6, 64]
    losses = quick_sweep(*settings, common=[*COMMON, "--lr", 0, "--out-std", 0, "--embed-std", 1, *given])
    assert len(losses) == 4 and np.ptp(list(losses.values())) < 1e-6


def test_settings_that_hold_out_different_text_are_refused(quick_sweep, text):
    settings = ["--vary", "data", ROOT / "Makefile", ROOT / "README.md"]
    with pytest.raises(ToolError, match="different tokens"):
        quick_sweep(*settings, common=COMMON[2:])
    assert len(quick_sweep(*settings, common=[*COMMON[2:], "--val-data", text])) == 2


@pytest.mark.parametrize(
    "changed", ["data/deep/a.txt", "data/new.txt", "start/checkpoint.safetensors", "trainer"]
)
def test_a_stale_result_is_never_shown(changed, quick_sweep, tmp_path, text):
    (tmp_path / "data/deep").mkdir(parents=True)
    shutil.copy(text, tmp_path / "data/deep/a.txt")
    shutil.copy(ROOT / "train_moe", tmp_path / "trainer")
    trainer(
        "train", {"data": text, "layers": 1, "dim": 8, "seq-len": 8, "steps": 1, "out": tmp_path / "start"}
    )
    arguments = ["--trainer", tmp_path / "trainer", "--vary", "lr", 0.01]
    common = ["--data", tmp_path / "data", "--init", tmp_path / "start"]
    assert quick_sweep(*arguments, common=common) == quick_sweep(*arguments, common=common)
    path = tmp_path / changed
    path.write_bytes(path.read_bytes()[:-1] + b"!" if path.exists() else b"more text")
    with pytest.raises(ToolError, match="other options, data or trainer"):
        quick_sweep(*arguments, common=common)


def read_table(path):
    heading, _, *rows = ([cell.strip() for cell in line.split("|")] for line in path.read_text().splitlines())
    return [dict(zip(heading, row, strict=True)) for row in rows]


def test_each_setting_gets_the_steps_that_fit_and_keeps_them(quick_sweep, tmp_path, monkeypatch):
    settings = ["--vary", "experts", 4, 8, "--seconds", 0.06]
    common = pick([str(word) for word in COMMON], ("--steps",), wanted=False)
    assert 0 < sweeper.seconds_per_step(ROOT / "train_moe", common, 0.06) < np.inf
    paces = [0.02, 0.01]  # a third trial would find none
    monkeypatch.setattr(sweeper, "seconds_per_step", lambda *_: paces.pop())
    assert quick_sweep(*settings, common=common) == quick_sweep(*settings, common=common)
    assert [row["Steps"] for row in read_table(tmp_path / "out/table.md")] == ["6", "3"]
    assert len(Metrics(tmp_path / "out/experts=8-seed1").step) == 3
    with pytest.raises(ToolError, match="other --seconds"):
        quick_sweep(*settings, "--seconds", 1, common=common)
    with pytest.raises(SystemExit):
        quick_sweep(*settings)  # with --steps


def test_the_table_and_the_picture_show_each_source(quick_sweep, tmp_path, monkeypatch):
    """Only the embedding reaches these routers, so a text of one letter has two experts in each layer."""
    monkeypatch.chdir(tmp_path)
    for letter in "ab":
        (tmp_path / f"${letter}.txt").write_text(letter * 400)
    data = ["--data", "$a.txt", "$b.txt", *COMMON[2:], "--lr", 0, "--out-std", 0, "--experts", 16]
    quick_sweep("--vary", "top-k", 2, 16, "--load-distance", common=data)
    few, every = read_table(tmp_path / "out/table.md")
    assert few["Load distance"] in ("50.0%", "75.0%", "100.0%") and every["Load distance"] == "0.0%"
    run = Metrics(tmp_path / "out/top-k=2-seed1")
    assert few["$b.txt"] == f"{run.sources['$b.txt'][12]:.3f}" != few["$a.txt"]
    panel = next(axes for axes in draw({"run": run}).axes if axes.get_title().endswith("$b.txt"))
    assert list(panel.lines[0].get_ydata()) == [run.sources["$b.txt"][12]]


def test_tensorboards_files_follow_a_run_that_is_resumed(tmp_path, monkeypatch):
    last = (
        '{"step": 60, "val_loss": 2, "sources": [{"path": "a", "loss": 1.5}, {"path": "b", "loss": null}]}\n'
    )
    log = write_run(tmp_path / "run", [[5, 0, 3]], first=1) / "metrics.jsonl"
    lines = log.read_text().splitlines(keepends=True)[:60]
    log.write_text("".join(lines[:40]).replace('"loss": 3', '"loss": 9'))
    with log.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        script = [
            lambda: log.write_text("".join(lines[:50]) + lines[50][:20]),
            lambda: log.write_text("".join(lines) + last),
            held.close,
        ]
        monkeypatch.setattr(event_files, "sleep", lambda _: script.pop(0)())
        event_files.write_event_files([log.parent], tmp_path / "events")
    assert not script
    for _ in range(2):  # the second export replaces the first
        events = EventAccumulator(str(tmp_path / "events/run"), purge_orphaned_data=False).Reload()
        assert [(e.step, e.value) for e in events.Scalars("loss/training")] == [(s, 3) for s in range(1, 61)]
        assert [tag for tag in events.Tags()["scalars"] if "source" in tag] == ["source_loss/a"]
        assert events.Scalars("aux/layer_1")[0].value == events.Scalars("source_loss/a")[0].value == 1.5
        assert events.Histograms("load/layer_1")[0].histogram_value.bucket == [5, 0, 3]
        event_files.write_event_files([log], tmp_path / "events")


def test_a_diverged_run_is_reported_and_a_wrong_option_stops_the_sweep(tmp_path):
    result = sweep(tmp_path / "lr", "--vary", "lr", "1e30", "1e-3")
    assert result.returncode == 0 and "lr=1e30 (2 of 2 diverged)" in result.stdout
    result = sweep(tmp_path / "typo", "--vary", "aux", "1")
    assert result.returncode == 1 and "unknown option --aux" in result.stderr


def test_a_resumed_run_keeps_the_options_of_the_machine():
    given = ["--lr", "1", "--precision", "fp32", "--threads=2", "--steps", "3"]
    assert pick(given, MACHINE_OPTIONS) == ["--precision", "fp32", "--threads=2"]


def test_the_table_gives_the_last_steps_routing(tmp_path):
    run = Metrics(write_run(tmp_path / "run", [[50, 49, 1, 0], [25, 25, 25, 25]], dropped=0.25))
    routing = ["50.0%", "2.0 of 8", "25.0%", "1.50", "5.0%", "1.50"]  # of 100 picks, 50 tokens keep 75
    runs = {1: run}
    row = table_row("x", runs, runs, 1, {"parameters": 1200, "active_parameters": 30})
    assert [*row.values()] == ["x", "2.500", "2.500-2.500", "", *routing, "6.0", "1.250", "1,200", "30"]


def test_the_difference_pairs_runs_by_seed(tmp_path):
    def runs(name, losses):
        return {s: Metrics(write_run(tmp_path / f"{name}{s}", [], loss=x)) for s, x in losses.items()}

    first, other = runs("a", {1: 2.0, 2: 3.0, 4: 9.0}), runs("b", {2: 3.3, 1: 2.1, 3: 7.0})
    assert paired_difference(other, first) == "+0.200 ± 0.100"
    assert paired_difference({1: first[1]}, other) == "-0.100"
    assert paired_difference({3: other[3]}, first) == ""


def test_picks_are_measured(quick_sweep, tmp_path):
    """Four experts with room for 4 of the 32 tokens each can keep 16 picks at most."""
    quick_sweep("--vary", "capacity-factor", 0, 0.25)
    free, capped = read_table(tmp_path / "out/table.md")
    assert (free["Picks a token"], free["Unserved"]) == ("2.00", "0.0%")
    assert 0.25 <= float(capped["Picks a token"]) <= 0.5 and float(capped["Unserved"][:-1]) >= 50


def test_the_picture_shows_each_layer_of_each_run(tmp_path):
    runs = {
        "_few $x^": Metrics(write_run(tmp_path / "a", [[6, 2], [4, 4]], dropped=0.2)),
        "many": Metrics(write_run(tmp_path / "b", [[1] * 64] * 3, first=1)),
        "dense": Metrics(write_run(tmp_path / "c", [])),
    }
    figure = draw(runs, "seconds")
    figure.savefig(tmp_path / "out.png", dpi=20)
    loss, bits, rate, norm, largest, aux, entropy, dropped, *rest = figure.axes
    panels = [axes for axes in rest if "layer" in axes.get_title()]
    assert [axes.get_title()[-1] for axes in panels] == list("01123") and len(loss.lines) == 6
    for axes, value in [(bits, 1.25), (rate, 0.01), (norm, 2), (largest, 1.5), (aux, 1.5), (entropy, 0.5)]:
        assert np.allclose(axes.lines[0].get_ydata(), value), axes.get_title()
    assert len(rate.lines) == 3 and len(entropy.lines) == 2
    assert np.allclose(dropped.lines[0].get_ydata(), 20) and dropped.lines[-1].get_ydata() == [5, 5]
    assert np.allclose(panels[0].lines[0].get_ydata(), 75) and np.isclose(
        panels[0].lines[0].get_xdata()[-1], 6
    )
    assert np.allclose(panels[2].collections[0].get_array(), 1)


def titles(figure):
    return [axes.get_title().split(",")[0].split(":")[0] for axes in figure.axes]


def test_empty_panels_are_left_out(tmp_path):
    dense = draw({"dense": Metrics(write_run(tmp_path / "dense", []))})
    assert titles(dense) == ["Loss", "Validation", "Learning rate", "Gradient norm"]
    # This log is from before bits per byte and the layers' numbers, and its run dropped nothing.
    released = draw({"old": Metrics(ROOT / "dev/tests/programs/format1/tokens")})
    routers = ["Largest share over an even one", "aux", "Router entropy in nats"]
    assert titles(released)[:7] == ["Loss", "Learning rate", "Gradient norm", *routers, "layer 0"]


def test_the_picture_shows_the_routing_settle(tmp_path, text):
    run, data = tmp_path / "run", tmp_path / "data.txt"
    data.write_bytes(text.read_bytes())
    options = [*MODEL.split(), "--steps=30", "--lr=0.02", "--keep-every=5", f"--data={data}", f"--out={run}"]
    subprocess.run([ROOT / "train_moe", *options], check=True, capture_output=True)
    agreement = measure_agreement(ROOT / "train_moe", run, None)
    assert list(agreement.step) == [5, 10, 15, 20, 25]
    assert (agreement.share[0] < agreement.share[-1]).all() and (agreement.share < 1).all()
    axes = next(
        a
        for a in draw({"run": Metrics(run)}, "tokens", {"run": agreement}).axes
        if "last step" in a.get_title()
    )
    assert np.allclose(axes.lines[0].get_xydata().T, [32 * agreement.step, 100 * agreement.share.mean(1)])

    data.unlink()
    lost = tool("plot.py", run, "--out", tmp_path / "lost.svg")
    assert lost.returncode == 0 and "--data" in lost.stderr
    assert "last step" not in (tmp_path / "lost.svg").read_text()
    assert tool("plot.py", run, "--out", tmp_path / "found.svg", "--data", text).returncode == 0
    assert "last step" in (tmp_path / "found.svg").read_text()


def test_inspects_json_is_valid_for_any_bytes(make_checkpoint, tmp_path):
    model = make_checkpoint({"experts": 64}).rename(tmp_path / os.fsdecode(b'\xff"\\.safetensors'))
    data = tmp_path / os.fsdecode(b'caf\xe9\t"\\\x01.txt')
    data.write_bytes(bytes(range(1, 256)) * 40 + b"\0" * 99)
    command = [ROOT / "train_moe", "inspect", "--checkpoint", model, "--data", data, "--json"]
    found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout.decode())
    assert found["files"] == [{"path": f'{tmp_path}/caf\\xe9\t"\\\\x01.txt', "tokens": 10299}]
    experts = [expert for layer in found["layers"] for expert in layer["experts"]]
    texts = {token["id"]: token["text"] for expert in experts for token in expert["typical"]}
    assert len(texts) > 200 and texts[0] == r"\x00"
    for id, text in texts.items():
        assert text == (chr(id) if 32 <= id < 127 or id in (9, 10) else f"\\x{id:02x}")
    together = np.array([expert["together"] for expert in experts[:64]])
    assert (together == together.T).all() and together.trace() == 2 * 10299 == together.sum() / 2

    compared = json.loads(
        trainer("inspect", {"checkpoint": model, "against": model, "data": data, "json": "yes"})
    )
    assert compared["against"][0]["checkpoint"] == f'{tmp_path}/\\xff"\\.safetensors'


def test_a_run_in_progress_is_drawn_and_a_damaged_one_is_refused(tmp_path):
    running = write_run(tmp_path / os.fsdecode(b"caf\xe9"), [[1, 1]], tail='{"step": 61, "tok')
    assert tool("plot.py", running, "--out", tmp_path / "out.png").returncode == 0
    assert len(Metrics(running).step) == 60
    with pytest.raises(ToolError, match="line 62"):
        Metrics(write_run(tmp_path / "damaged", [[1, 1]], tail="oops\n"))


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_picture_replaces_only_an_earlier_one(suffix, tmp_path):
    ours, theirs = tmp_path / f"ours.{suffix}", tmp_path / f"theirs.{suffix}"
    for _ in range(2):
        save_figure(Figure(), ours)
    Figure().savefig(theirs)
    before = theirs.read_bytes()
    with pytest.raises(ToolError, match="already exists"):
        save_figure(Figure(), theirs)
    assert theirs.read_bytes() == before


def test_a_sweep_leaves_another_table_alone(tmp_path):
    (tmp_path / "table.md").write_text("mine")
    assert "not a sweep's table" in sweep(tmp_path, "--vary", "lr", "1").stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
