"""That the race is fair and its table true. Nothing here judges a speed."""

import re
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import speedrun
from conftest import SMALL, trainer
from lib.loss_race import report
from lib.metrics import read_metrics
from lib.trainer_io import flags
from peers.mixtral_run import validation_windows
from reference import Model

MICRO = SMALL | {"dim": 32, "heads": 2, "expert-dim": 16, "batch": 8, "eval-batches": 2}


def test_the_whole_race(tool, text, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(speedrun, "report", table := Mock(wraps=report))
    options = flags(MICRO | {"steps": 40, "warmup": 10, "threads": 1})
    tool(speedrun, "--data", text, "--threads", 2, "--picture", tmp_path / "race.png", "--", *options)
    assert torch.get_num_threads() == 1  # the peer had as many as the trainer
    losses = dict(re.findall(r"\n\| ([^|]+)\| 40 +\| [\d,]+ +\| (\d\.\d+) ", capsys.readouterr().out))
    classic, fast, dense, mixtral = map(float, losses.values())
    assert mixtral == pytest.approx(classic, abs=0.1)
    assert max(fast, dense) < classic - 0.1
    runs = table.call_args.args[0]  # two runs may well end at one loss, to three digits
    curves = ([*runs[name].validation.values()] for name in ("--recipe fast", "dense, --recipe fast"))
    assert not np.allclose(*curves, atol=1e-3)
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


def test_the_peer_is_scored_on_the_trainers_windows(text, tmp_path):
    trainer(
        "train",
        MICRO | {"data": text, "steps": 20, "length": 0, "precision": "fp32", "out": tmp_path / "run"},
    )
    data = text.read_bytes()
    windows = validation_windows(data[len(data) * 9 // 10 :], MICRO["seq-len"], 16)
    logits, _ = Model(tmp_path / "run").forward(windows[:, :-1])
    loss = cross_entropy(logits, windows[:, 1:].flatten()).item()
    assert read_metrics(tmp_path / "run").validation[20] == pytest.approx(loss, rel=1e-5)


def test_the_peer_refuses_a_model_that_it_lacks(tool, text):
    with pytest.raises(SystemExit, match=r"cannot follow --gate sigmoid.*--peer none"):
        tool(speedrun, "--data", text, "--", *flags(MICRO), "--gate=sigmoid")


def test_the_table_gives_the_first_validation_at_the_goal(tmp_path, capsys):
    log = {"step": [10, 20, 30], "tokens": [6000], "seconds": [1.0, 2, 3]}
    losses = {"a": {10: 3, 20: 1.9, 30: 2.1}, "b": {10: 4, 20: 3, 30: 2.01}}
    runs = {name: Mock(**log, validation=loss) for name, loss in losses.items()}
    report(runs, 2, "$x^$.txt", tmp_path / "a.svg")
    assert "$x^$.txt" in (tmp_path / "a.svg").read_text()  # a name, and not mathematics
    table = re.sub(" +", " ", capsys.readouterr().out)
    assert "| a | 30 | 2,000 | 2.100 | 3.0 | 2.0 |\n| b | 30 | 2,000 | 2.010 | 3.0 | not reached |" in table
