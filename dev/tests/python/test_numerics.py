"""dev/numerics.py. The CPU trainer stands in for CUDA's, whose numbers have tests of their own."""

import subprocess

import pytest

import numerics
from conftest import SMALL
from lib.trainer_io import ROOT, flags, read_tensors


def test_other_options_choose_the_model(tool, text, tmp_path, capsys):
    ours = ["--data", text, "--cuda", ROOT / "train_moe", "--precision", "fp32", "--steps", 2]
    tool(numerics, *ours, "--keep", tmp_path, *flags(SMALL), "--gate", "sigmoid")
    metadata = read_tensors(tmp_path / "float64.safetensors", prefixes=())[1]
    assert (metadata["gate"], metadata["dim"]) == ("sigmoid", "24")
    tables = capsys.readouterr().out
    assert tables.count("act.1.moe") == 2 and "act.2.moe" not in tables and "bf16" not in tables
    for precision in ("int16", "int8"):
        describe = [ROOT / "train_moe", "describe", "--data", text, "--precision", precision]
        is_built = subprocess.run(describe, capture_output=True).returncode == 0
        assert (f"CPU, {precision}" in tables) == is_built
    with pytest.raises(SystemExit, match="unknown option --step;"):
        tool(numerics, *ours, "--step", 2)
