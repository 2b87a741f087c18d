"""That the dense side is searched and read off fairly. Nothing here judges a speed."""

import re
from unittest.mock import Mock

import pytest

import scaling
from lib import loss_race
from lib.trainer_io import ROOT
from scaling import DENSE, Point, best_dense, time_to_match


def test_every_model_gets_the_steps_that_fit_and_its_own_seeds(tool, text, tmp_path, capsys, monkeypatch):
    def step_seconds(trainer, words, least):
        return 0.05 if "--experts=1" in words else 0.1

    monkeypatch.setattr(loss_race, "seconds_per_step", step_seconds)
    monkeypatch.setattr(scaling, "EXPERTS", (4,))
    monkeypatch.setattr(scaling, "EXPERTS_LENGTH", 0.2)
    picture = tmp_path / "new" / "scaling.svg"
    small = ["--batch=2", "--seq-len=8", "--eval-windows=4", "--experts=8"]
    tool(scaling, "--data", text, "--seconds=1", "--at-once=2", "--picture", picture, "--", *small)
    rows = re.findall(r"\n\| (\w+)[^|]*\| (\d+) +\|[^|]+\| [\d.]+(?: ± ([\d.]+))?", capsys.readouterr().out)
    assert [int(steps) for _, steps, _ in rows] == [1, 3, 10, 2, 2, 6, 6, 20, 20, 40, 40, 2, 2]
    assert [name for name, _, _ in rows] == ["MoE"] * 3 + ["Dense"] * 9 + ["4"]
    assert sum(float(spread) for _, _, spread in rows if spread) > 0
    assert b"dense needs" in picture.read_bytes()


def test_runs_at_once_keep_their_names(text):
    words = [f"--data={text}", "--preset=nano", "--batch=2", "--eval-windows=1", "--threads=1"]
    entrants = {f"{steps}": [*words, f"--steps={steps}"] for steps in (20, 1, 2)}
    runs = loss_race.train_each(ROOT / "train_moe", entrants, validations=1, at_once=2)
    assert {name: list(run.validation) for name, run in runs.items()} == {"20": [20], "1": [1], "2": [2]}


@pytest.mark.parametrize(("wanted", "winners"), [(0, [0, 0, 0, 0]), (2, [1, 2, 2, 2]), (9, [1, 2, 3, 3])])
def test_the_search_climbs_to_the_best_dense_model(wanted, winners):
    names = list(DENSE)

    def train_for(length, models, seeds):
        return [Point(name, 1, length, [abs(names.index(name) - wanted)]) for name in models]

    best, tried = best_dense(Mock(train_for=train_for))
    assert [names.index(point.name) for point in best] == winners
    assert len(tried) == 2 * len(best)


@pytest.mark.parametrize(
    ("loss", "needs"),
    [(3.5, "under 0.50x"), (2.5, "1.00x"), (2, "2.00x"), (1.5, "4.00x"), (0.9, "over 8.00x")],
)
def test_the_dense_time_is_never_extrapolated(loss, needs):
    dense = [Point("", 1, seconds, [end]) for seconds, end in [(5, 3), (20, 2), (80, 1)]]
    assert time_to_match(Point("", 1, 10, [loss - 0.25, loss + 0.25]), dense) == needs


def test_a_picture_that_is_not_ours_is_refused_before_any_run(tool, text, tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "against_time", Mock(side_effect=AssertionError))
    (tmp_path / "mine.png").write_text("a photograph")
    with pytest.raises(SystemExit, match="already exists"):
        tool(scaling, "--data", text, "--picture", tmp_path / "mine.png")
