"""A transformers model as one of ours."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lib.architecture import Architecture, Model, layer_and_role, part_shapes
from lib.hf_names import OUTER, all_names, factor, parts
from lib.tensor_files import Stored, list_model_tensors, require_shapes

(EMBED,), (HEAD,) = OUTER["embed"], OUTER["head"]


def stored_weights(name: str) -> dict[str, Stored]:
    """A model that was saved without its head has no prefix. Older files hold RoPE's table too."""
    return {
        key if key.startswith(("model.", HEAD)) else f"model.{key}": stored
        for key, stored in list_model_tensors(name).items()
        if not key.endswith("rotary_emb.inv_freq")
    }


def is_tied(stored: dict[str, Stored]) -> bool:
    """Whatever the config says, transformers leaves the two apart if the file has both and they differ."""
    if EMBED in stored and HEAD in stored and not torch.equal(stored[EMBED].read(), stored[HEAD].read()):
        return False
    if HEAD in stored:
        stored.setdefault(EMBED, stored.pop(HEAD))
    return True


def open_model(name: str, config: Any, a: Architecture) -> Model:
    stored = stored_weights(name)
    a = replace(a, tie_embeddings=a.tie_embeddings and is_tied(stored))
    names = all_names(config.model_type, in_memory=any(key.endswith(".gate_up_proj") for key in stored))
    shapes, fields = a.shapes(), config.to_dict()
    their_parts = partial(parts, config.model_type, names, a)

    def read(ours: str) -> Tensor:
        weight = torch.empty(shapes[ours])
        for theirs, view in their_parts(ours, weight).items():
            view.copy_(stored[theirs].read())
        return weight.div_(factor(fields, a, ours))

    require_shapes(name, stored, part_shapes(a, their_parts), "config calls")
    return Model(a, read)


def upcycle(dense: Model, experts: int, top_k: int) -> Model:
    """A token's gates sum to 1, so with equal experts any router keeps the dense model's output."""
    a, random = dense.architecture, torch.Generator().manual_seed(0)

    def read(name: str) -> Tensor:
        _, role = layer_and_role(name)
        if role == "router":
            return 0.02 * torch.randn(experts, a.dim, generator=random)
        return dense.read(name).repeat(experts, 1, 1) if role in ("up", "down") else dense.read(name)

    return Model(replace(a, experts=experts, top_k=top_k, aux_weight=0.01 * top_k / a.layers), read)
