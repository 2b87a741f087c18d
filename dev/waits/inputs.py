"""The models and texts that the commands are timed on. Each is made when a row first asks for it."""

from argparse import Namespace
from collections.abc import Mapping
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import hf
from lib.token_table import load_tokenizer
from lib.trainer_io import CHECKPOINT, ToolError, flags, read_tensors
from waits.timing import run

DOCUMENT_CHARACTERS = 2000
LEAST_TRAINING = {"batch": 1, "seq-len": 8, "steps": 1, "eval-batches": 20}


class Inputs:
    """Those of one size. The small model is the `tiny` preset's, and the large one is --model."""

    def __init__(self, size: str, args: Namespace, folder: Path) -> None:
        self.args, self.folder, self.is_small = args, folder, size == "small"
        self.preset = "tiny" if self.is_small else "small"
        self.model_name = "`tiny`" if self.is_small else Path(args.model).name
        self.megabytes = min(1, args.megabytes) if self.is_small else args.megabytes

    def command(self, name: str, options: Mapping[str, object]) -> list[object]:
        return [self.args.trainer.absolute(), name, *flags({**options, "threads": self.args.threads})]

    def training(self, options: Mapping[str, object]) -> list[object]:
        """All of the command but the folder's name."""
        given = {"preset": self.preset, "data": self.args.text, **self.args.shape, **options}
        return [*self.command("train", given), "--out"]

    @cached_property
    def shortest_run(self) -> Path:
        run([*self.training(LEAST_TRAINING), self.folder / "shortest"])
        return self.folder / "shortest"

    @cached_property
    def preset_checkpoint(self) -> Path:
        """After one step, with the preset's own batch and context."""
        run([*self.training({"steps": 1, "eval-batches": 1}), self.folder / "preset"])
        return self.folder / "preset" / CHECKPOINT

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
    def gguf(self) -> Path:
        hf.export_model(self.checkpoint, self.folder / "model.gguf", as_gguf=True)
        return self.folder / "model.gguf"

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

    @cached_property
    def documents(self) -> list[str]:
        """The text in pieces, over and over."""
        starts = range(0, len(self.text), DOCUMENT_CHARACTERS)
        pieces = [self.text[start : start + DOCUMENT_CHARACTERS] for start in starts]
        count = len(pieces) * self.megabytes * 1e6 / max(1, len(self.text.encode()))
        return list(islice(cycle(pieces), max(1, round(count))))
