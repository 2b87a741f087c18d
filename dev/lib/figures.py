"""Writing users' names in a picture, and saving it without writing over anyone else's file."""

import os
from pathlib import Path

from matplotlib.figure import Figure

from lib.trainer_io import ToolError

USAGE_PICTURE = "moe_expert_usage.png"
CREATOR = "train_moe plotting tools"


def literal(text: str) -> str:
    """Keeps matplotlib from reading a name as mathematics, or hiding one that starts with an underscore.

    A folder's name may also hold bytes that are not UTF-8, which no font can draw.
    """
    return " " + os.fsencode(text).decode(errors="replace").replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    """We replace only an earlier picture of ours, known by its name or by the creator in its metadata."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ToolError(f"{path}: a picture's name must end in .png, .svg or .pdf")
    if path.is_file() and path.name != USAGE_PICTURE and CREATOR.encode() not in path.read_bytes():
        raise ToolError(f"{path}: already exists, and was not drawn by this tool. Choose another name")
    figure.savefig(path, metadata={"Creator": CREATOR})
