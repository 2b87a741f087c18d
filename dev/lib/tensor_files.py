"""Files of tensors that may be larger than memory, read and written one tensor at a time."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils.hub import cached_file

from lib.architecture import Shapes, Stream
from lib.trainer_io import Arrays, ToolError, require_no_lfs_pointer

TYPE_NAMES = {"int32": "I32", "uint8": "U8"}
WEIGHT_FILES = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")
]


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def list_tensors(path: Path, pickled: bool = False) -> dict[str, Stored]:
    require_no_lfs_pointer(path)
    if pickled:
        mapped = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        return {name: Stored(tuple(tensor.shape), tensor.clone) for name, tensor in mapped.items()}
    file = safe_open(path, "pt", backend="pread")  # a mapping would keep every page that it had read
    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    return {name: Stored(shape, partial(file.get_tensor, name)) for name, shape in shapes.items()}


def find_file(model: str, name: str) -> str | None:
    """In a model's folder, or else on the hub, from which it is downloaded once."""
    return cached_file(model, name, _raise_exceptions_for_missing_entries=False)


def list_model_tensors(model: str) -> dict[str, Stored]:
    """Of a transformers model, in one file or in shards."""

    def fetch(name: str) -> Path:
        if not (path := find_file(model, name)):
            raise ToolError(f"{model}: has no {name}")
        return Path(path)

    first = fetch(next((name for name in WEIGHT_FILES if find_file(model, name)), WEIGHT_FILES[0]))
    pickled = ".bin" in first.suffixes
    if first.suffix != ".json":
        return list_tensors(first, pickled)
    shards = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
    return {name: stored for shard in shards for name, stored in list_tensors(fetch(shard), pickled).items()}


def require_shapes(model: str, stored: dict[str, Stored], expected: Shapes, whose: str) -> None:
    for kind, names in (("missing", expected.keys() - stored), ("unexpected", stored.keys() - expected)):
        if names:
            raise ToolError(f"{model}: has {kind} tensors, such as {min(names)}")
    for name, shape in expected.items():
        if (found := stored[name].shape) != shape:
            raise ToolError(f"{model}: {name} is {list(found)}, and its {whose} for {list(shape)}")


def write_safetensors(path: Path, weights: Stream, others: Arrays, metadata: dict[str, str]) -> None:
    """The library's own writer wants every tensor in memory at once."""
    others = dict(sorted(others.items(), key=lambda item: -item[1].itemsize))  # so that each is aligned
    entries = [(name, "F32", shape, 4 * math.prod(shape)) for name, shape in weights.shapes.items()]
    entries += [(name, TYPE_NAMES[x.dtype.name], x.shape, x.nbytes) for name, x in others.items()]
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, dtype, shape, size in entries:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensor.contiguous().view(-1).numpy().data for tensor in weights.tensors)
        file.writelines(array.data for array in others.values())
