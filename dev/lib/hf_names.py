"""Between our weights and a family's: which part of ours has which name, and by what factor they differ."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lib.architecture import Architecture, layer_and_role
from lib.hf_families import FAMILIES, Names, ffn

OUTER = {"embed": ("model.embed_tokens.weight",), "norm": ("model.norm.weight",), "head": ("lm_head.weight",)}
INNER = {
    "attn_norm": ("input_layernorm.weight",),
    "qkv": tuple(f"self_attn.{part}_proj.weight" for part in "qkv"),
    "q_norm": ("self_attn.q_norm.weight",),
    "k_norm": ("self_attn.k_norm.weight",),
    "attn_out": ("self_attn.o_proj.weight",),
    "ffn_norm": ("post_attention_layernorm.weight",),
    **ffn("dense_", "mlp"),
}


def all_names(model_type: str, in_memory: bool = False) -> Names:
    family = FAMILIES[model_type]
    inner = {**INNER, **family.names, **(family.in_memory if in_memory else {})}
    return OUTER | {role: tuple("model.layers.{l}." + n for n in names) for role, names in inner.items()}


def views(names: Names, a: Architecture, name: str, weight: Tensor) -> dict[str, Tensor]:
    """Their tensors, as views of our weight: export reads them, and import fills them."""
    layer, role = layer_and_role(name)
    if role in ("up", "down") and not a.has_router(layer):
        role, weight = f"dense_{role}", weight[0]
    named: dict[str, Tensor] = {}
    for expert, whole in enumerate(weight if "{e}" in names[role][0] else [weight]):
        if role == "qkv":
            parts = whole.split([heads * a.head_size for heads in (a.heads, a.kv_heads, a.kv_heads)])
        else:
            parts = whole.chunk(2, dim=-2) if len(names[role]) == 2 else (whole,)
        named |= {n.format(l=layer, e=expert): part for n, part in zip(names[role], parts, strict=True)}
    return named


def interleave_pairs(rows: Tensor, a: Architecture) -> Tensor:
    """Our RoPE turns elements i and i + size / 2 of a head together. Some turn 2i and 2i + 1."""
    return rows.view(-1, 2, a.head_size // 2, a.dim).transpose(1, 2).reshape(rows.shape)


def idle_parts(names: Names, a: Architecture, layer: int, shared_dim: int | None) -> dict[str, Tensor]:
    """Zeros for what they must have beside a router, and we do not. A shared expert would be that wide."""
    idle = {}
    if "router_bias" in names and not a.router_bias:
        idle["router_bias"] = torch.zeros(a.experts)
    if "shared_up" in names and not a.shared_experts and shared_dim is not None:
        idle["shared_up"] = torch.zeros(2 * shared_dim, a.dim)
        idle["shared_down"] = torch.zeros(a.dim, shared_dim)
    if "shared_gate" in names:
        idle["shared_gate"] = torch.zeros(1, a.dim)
    cut = (views(names, a, f"layers.{layer}.{role}", zeros) for role, zeros in idle.items())
    return {name: part for named in cut for name, part in named.items()}


def parts(model_type: str, names: Names, a: Architecture, name: str, weight: Tensor) -> dict[str, Tensor]:
    """Only for a family that cannot be imported are any of these copies."""
    layer, role = layer_and_role(name)
    if model_type == "qwen3_next" and role.endswith("norm"):
        weight = weight - 1  # its norms multiply by 1 + weight
    if model_type == "ernie4_5_moe" and role == "router_bias":
        weight = weight[None]
    named = views(names, a, name, weight)
    if role == "qkv":
        q, k, _ = named
        if model_type == "ernie4_5_moe":
            named |= {part: interleave_pairs(named[part], a) for part in (q, k)}
        if model_type == "qwen3_next":  # each head's rows are followed by those of its output gate
            heads = named[q].view(a.heads, -1, a.dim)
            named[q] = torch.cat([heads, torch.zeros_like(heads)], 1).view(-1, a.dim)
    if role == "router":
        named |= idle_parts(names, a, layer, shared_dim=None if model_type == "ernie4_5_moe" else 0)
    return named


def factor(config: Mapping[str, Any], a: Architecture, name: str) -> float | Tensor:
    """Their weight over ours."""
    family, (_, role) = FAMILIES[config["model_type"]], layer_and_role(name)
    gated = {"shared_down": "shared_gate" in family.names, "attn_out": config["model_type"] == "qwen3_next"}
    if gated.get(role):
        return 2  # a gate with no weights is sigmoid(0), a half
    scale = 1 if "gate_scale" in family.fields else gate_factor(a, name)
    return scale / granite_multiplier(config, a, role) if config["model_type"] == "granitemoe" else scale


def gate_factor(a: Architecture, name: str) -> float:
    """An expert's output is linear in `down`, so that can take the place of --gate-scale."""
    layer, role = layer_and_role(name)
    return a.gate_scale if role == "down" and a.has_router(layer) else 1


def granite_multiplier(config: Mapping[str, Any], a: Architecture, role: str) -> float | Tensor:
    """Each of Granite's four constants multiplies the output of a linear map, so it goes into that weight."""
    embedding, residual, attention, logits = (
        config.get(name, 1)
        for name in ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling")
    )
    if role == "qkv":  # it stands in place of 1 / sqrt(head size), and so goes into the rows of q
        rows = torch.ones((a.heads + 2 * a.kv_heads) * a.head_size, 1)
        rows[: a.heads * a.head_size] = attention * math.sqrt(a.head_size)
        return rows
    # A tied head grows with the embedding, which the last norm undoes.
    norm = 1 / logits / (embedding if a.tie_embeddings else 1)
    return float({"embed": embedding, "attn_out": residual, "down": residual, "norm": norm}.get(role, 1))


def mixtral_state(weights: Mapping[str, Tensor], a: Architecture) -> dict[str, Tensor]:
    """For MixtralForCausalLM.load_state_dict."""
    names = all_names("mixtral", in_memory=True)
    return {theirs: part for ours, w in weights.items() for theirs, part in views(names, a, ours, w).items()}
