"""The models and texts that the commands are timed on. Each is made when a row first asks for it."""

from argparse import Namespace
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import hf
from lib.token_table import load_tokenizer
from lib.trainer_io import CHECKPOINT, ToolError, flags, read_tensors
from waits.timing import run

PROMPT = "Chapter 1. The history of the city begins"


class Inputs:
    """Those of one size. The small model is the `tiny` preset's, and the large one is --model."""

    def __init__(self, size: str, args: Namespace, folder: Path) -> None:
        self.args, self.folder, self.is_small = args, folder, size == "small"
        self.preset = "tiny" if self.is_small else "small"
        self.model_name = "`tiny`" if self.is_small else Path(args.model).name

    def command(self, name: str, options: Mapping[str, object]) -> list[object]:
        return [self.args.trainer.absolute(), name, *flags({**options, "threads": self.args.threads})]

    def training(self, options: Mapping[str, object]) -> list[object]:
        """All of the command but the folder's name."""
        given = {"preset": self.preset, "data": self.args.text, **self.args.shape, **options}
        return [*self.command("train", given), "--out"]

    def greedy(self, length: int) -> list[object]:
        options = {"checkpoint": self.checkpoint, "prompt": PROMPT, "temperature": 0, "length": length}
        return self.command("sample", options)

    def trained(self, name: str, options: Mapping[str, object]) -> Path:
        """A checkpoint of the preset."""
        if not (self.folder / name).exists():
            run([*self.training(options), self.folder / name])
        return self.folder / name / CHECKPOINT

    @property
    def preset_checkpoint(self) -> Path:
        """After one step, with the preset's own batch and context."""
        return self.trained("preset", {"steps": 1, "eval-batches": 1})

    @cached_property
    def source(self) -> str:
        """The model, as transformers names it."""
        if not self.is_small:
            return str(self.args.model)
        hf.export_model(self.preset_checkpoint, self.folder / "exported", as_gguf=False)
        return str(self.folder / "exported")

    @cached_property
    def checkpoint(self) -> Path:
        """The model's weights alone."""
        hf.import_model(self.source, self.folder / CHECKPOINT, experts=None, top_k=2)
        return self.folder / CHECKPOINT

    @cached_property
    def transformers_model(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32)

    @cached_property
    def text(self) -> str:
        """Its start is enough."""
        with self.args.text.open(encoding="utf-8", errors="replace") as file:
            return str(file.read(1 << 24))

    def token_file(self, checkpoint: Path, least: int) -> tuple[Path, int]:
        """Whole windows of the text, which repeats if it must. Also returns a window's length."""
        seq_len = int(read_tensors(checkpoint, ())[1]["seq-len"])
        ids = load_tokenizer(str(checkpoint))[0].encode(self.text[: 8 * least]).ids
        if not ids:
            raise ToolError(f"{self.args.text}: has no text")
        path = self.folder / f"tokens-{least}.npy"
        np.save(path, np.resize(np.array(ids, np.int32), -(-least // seq_len) * seq_len + 1))
        return path, seq_len
