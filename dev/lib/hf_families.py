"""The classes of transformers that can hold our models. Import and export both work from this one table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lib.architecture import Architecture, Traits, first_that_fits
from lib.trainer_io import ToolError, note

MAX_EXPERTS = 1024

# Our role for a weight, and their names for its parts. With {e} in the names, each expert is a tensor.
Names = Mapping[str, tuple[str, ...]]


def ffn(role: str, path: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Names:
    halves = (f"{path}.{gate}.weight", f"{path}.{up}.weight")
    return {f"{role}up": halves, f"{role}down": (f"{path}.{down}.weight",)}


def fused(router: str, up: str, down: str, path: str = "mlp") -> Names:
    return {"router": (f"{path}.{router}.weight",), "up": (f"{path}.{up}",), "down": (f"{path}.{down}",)}


PER_EXPERT = {"router": ("mlp.gate.weight",), **ffn("", "mlp.experts.{e}")}
WITH_SHARED = {**PER_EXPERT, **ffn("shared_", "mlp.shared_experts")}
IN_MEMORY = fused("gate", "experts.gate_up_proj", "experts.down_proj")
QWEN_SHARED = {**ffn("shared_", "mlp.shared_expert"), "shared_gate": ("mlp.shared_expert_gate.weight",)}


@dataclass(frozen=True)
class Family:
    only: Traits  # what it cannot vary
    fields: Mapping[str, str] = field(default_factory=dict)  # our option, and its name in their config
    settings: Mapping[str, Any] = field(default_factory=dict)  # what their config must say, to be our model
    names: Names = field(default_factory=dict)  # as the hub's files have them
    in_memory: Names = field(default_factory=lambda: IN_MEMORY)  # transformers 5 can save these instead


COMMON_FIELDS = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "dim": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "seq_len": "max_position_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
DENSE_FIELDS = {"expert_dim": "intermediate_size"}
TOP_K_AND_AUX = {"top_k": "num_experts_per_tok", "aux_weight": "router_aux_loss_coef"}
MIXTRAL_FIELDS = DENSE_FIELDS | TOP_K_AND_AUX | {"experts": "num_local_experts"}
TWO_WIDTHS = {"expert_dim": "moe_intermediate_size", "dense_dim": "intermediate_size"}
QWEN_FIELDS = TWO_WIDTHS | TOP_K_AND_AUX | {"experts": "num_experts", "renormalize": "norm_topk_prob"}
QWEN_FIELDS |= {"dense_layers": "mlp_only_layers"}
QWEN_SHARED_FIELDS = QWEN_FIELDS | {"shared_experts": "shared_expert_intermediate_size"}

AS_LLAMA = {"dense": True, "qk_norm": False}
SOFTMAX = {"dense": False, "gate": "softmax", "router_bias": False}
AS_MIXTRAL = SOFTMAX | {"renormalize": True, "qk_norm": False, "shared_experts": 0, "dense_layers": 0}

# By model_type.
IMPORTABLE = {
    "llama": Family(AS_LLAMA | {"heads_divide_dim": True}, DENSE_FIELDS),
    "qwen3": Family({"dense": True, "qk_norm": True}, DENSE_FIELDS),
    "mixtral": Family(
        AS_MIXTRAL,
        MIXTRAL_FIELDS,
        names={
            "router": ("block_sparse_moe.gate.weight",),
            **ffn("", "block_sparse_moe.experts.{e}", gate="w1", up="w3", down="w2"),
        },
    ),
    "granitemoe": Family(
        AS_MIXTRAL,
        MIXTRAL_FIELDS,
        names=fused("router.layer", "input_linear.weight", "output_linear.weight", "block_sparse_moe"),
        in_memory=fused("router", "experts.gate_up_proj", "experts.down_proj", "block_sparse_moe"),
    ),
    "qwen3_moe": Family(
        SOFTMAX | {"qk_norm": True, "shared_experts": 0},
        QWEN_FIELDS,
        {"decoder_sparse_step": 1},
        PER_EXPERT,
    ),
    "glm4_moe": Family(
        {"dense": False, "gate": "sigmoid"},
        TWO_WIDTHS
        | {"experts": "n_routed_experts", "top_k": "num_experts_per_tok", "renormalize": "norm_topk_prob"}
        | {"shared_experts": "n_shared_experts", "dense_layers": "first_k_dense_replace"}
        | {"gate_scale": "routed_scaling_factor", "qk_norm": "use_qk_norm"},
        {"n_group": 1, "topk_group": 1, "partial_rotary_factor": 1.0},
        WITH_SHARED | {"router_bias": ("mlp.gate.e_score_correction_bias",)},
    ),
}
# Export takes the first that fits, unless the model came from another that still does. These further ones
# serve only for export, since their published models mostly have parts that we lack.
FAMILIES = IMPORTABLE | {
    "mistral": Family(AS_LLAMA, DENSE_FIELDS, {"sliding_window": None}),
    "qwen2_moe": Family(
        SOFTMAX | {"qk_norm": False},
        QWEN_SHARED_FIELDS,
        {"qkv_bias": False},
        PER_EXPERT | QWEN_SHARED,
    ),
    "qwen3_next": Family(
        SOFTMAX | {"qk_norm": True},
        QWEN_SHARED_FIELDS,
        {"full_attention_interval": 1, "partial_rotary_factor": 1.0},
        PER_EXPERT | QWEN_SHARED,
    ),
    "ernie4_5_moe": Family(
        {"dense": False, "gate": "softmax", "renormalize": True, "qk_norm": False},
        TWO_WIDTHS
        | {"experts": "moe_num_experts", "top_k": "moe_k", "aux_weight": "router_aux_loss_coef"}
        | {"shared_experts": "moe_num_shared_experts", "dense_layers": "moe_layer_start_index"},
        names=WITH_SHARED | {"router_bias": ("mlp.moe_statics.e_score_correction_bias",)},
    ),
}

# A config that has one of these must have this value.
SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "sliding_window": None,
    "quantization_config": None,
}


def family_for(a: Architecture, preferred: str | None) -> str:
    order = sorted(FAMILIES, key=lambda name: name != preferred)
    return first_that_fits(a, {name: FAMILIES[name].only for name in order}, "transformers")


def to_config(model_type: str, a: Architecture) -> dict[str, Any]:
    """The arguments of AutoConfig.for_model."""
    family = FAMILIES[model_type]
    config = {theirs: getattr(a, ours) for ours, theirs in {**COMMON_FIELDS, **family.fields}.items()}
    converted = {
        # transformers' aux loss is about top-k times ours, and is a mean over layers, not a sum.
        "router_aux_loss_coef": float(f"{a.aux_weight * a.layers / a.top_k:.12g}"),
        "mlp_only_layers": list(range(a.dense_layers)),
        "shared_expert_intermediate_size": a.shared_experts * a.expert_dim,
        "routed_scaling_factor": float(a.gate_scale),
    }
    config |= {name: value for name, value in converted.items() if name in config}
    if "dense_dim" in family.fields and not a.dense_layers:
        del config[family.fields["dense_dim"]]
    return {"model_type": model_type, **config, **family.settings}


def require_supported(config: Any, family: Family) -> None:
    settings = config.to_dict() | config.rope_parameters
    if (settings.get("sliding_window") or 0) >= config.max_position_embeddings:
        settings["sliding_window"] = None
    for name, value in {**SUPPORTED, **family.settings}.items():
        if settings.get(name) not in (None, value):
            raise ToolError(f"the model has {name} = {settings[name]}, and train_moe has only {value}")
    for name in ("attention_dropout", "router_jitter_noise"):
        if settings.get(name):
            note(f"note: train_moe has no {name}, and will train without it")


def from_config(config: Any) -> Architecture:
    family = IMPORTABLE[config.model_type]
    require_supported(config, family)
    theirs = {**COMMON_FIELDS, **family.fields}
    o = {**family.only, **{ours: getattr(config, name, None) for ours, name in theirs.items()}}
    o["head_size"] = o["head_size"] or o["dim"] // o["heads"]
    o["rope_theta"] = config.rope_parameters["rope_theta"]
    o.pop("heads_divide_dim", None)
    if o.pop("dense"):
        return Architecture(**o)

    if isinstance(listed := o["dense_layers"], list):
        o["dense_layers"] = len(listed)
        if sorted(listed) != list(range(len(listed))):
            raise ToolError(
                f"the model has mlp_only_layers = {listed}, and train_moe's dense layers come first"
            )
    if o["dense_layers"] >= o["layers"]:
        raise ToolError(f"the model's {theirs['dense_layers']} leaves no layer with experts")
    if o["top_k"] == 1 and o["renormalize"]:
        raise ToolError("the model has num_experts_per_tok = 1, and a renormalised lone gate cannot train")
    if not 2 <= o["experts"] <= MAX_EXPERTS:
        raise ToolError(f"the model's {theirs['experts']} is outside train_moe's 2 to {MAX_EXPERTS}")
    o["aux_weight"] = o.get("aux_weight", 0) * o["top_k"] / o["layers"]
    o["router_bias"] = "router_bias" in family.names
    return Architecture(**o)
