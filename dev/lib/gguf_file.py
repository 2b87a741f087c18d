"""Our model as an fp32 file for llama.cpp."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, ExpertGatingFuncType, GGUFWriter, LlamaFileType
from tokenizers import Tokenizer
from torch import Tensor

from lib.architecture import Architecture, Model, Traits, convert, first_that_fits, layer_and_role
from lib.gguf_vocabulary import add_vocabulary
from lib.hf_families import AS_LLAMA, AS_MIXTRAL, Names
from lib.hf_names import gate_factor, idle_parts, interleave_pairs, views
from lib.hf_settings import Settings, context_length
from lib.trainer_io import ToolError

MAX_EXPERTS = 512

# llama.cpp's name for a graph, and the traits that it cannot vary. The last takes any router of ours.
GRAPHS: dict[str, Traits] = {
    "llama": AS_LLAMA,
    "qwen3": AS_LLAMA | {"qk_norm": True},
    "llama with experts": AS_MIXTRAL,
    "qwen3moe": AS_MIXTRAL | {"qk_norm": True},
    "glm4moe": {"dense": False},
}


def tensor_names(graph: str) -> Names:
    outer = {"embed": ["token_embd"], "norm": ["output_norm"], "head": ["output"]}
    inner = {
        "attn_norm": ["attn_norm"],
        "qkv": ["attn_q", "attn_k", "attn_v"],
        "q_norm": ["attn_q_norm"],
        "k_norm": ["attn_k_norm"],
        "attn_out": ["attn_output"],
        "ffn_norm": ["post_attention_norm" if graph == "glm4moe" else "ffn_norm"],
        "router": ["ffn_gate_inp"],
    }
    for ours, theirs in (("", "_exps"), ("shared_", "_shexp"), ("dense_", "")):
        inner |= {f"{ours}up": [f"ffn_gate{theirs}", f"ffn_up{theirs}"], f"{ours}down": [f"ffn_down{theirs}"]}
    names = outer | {role: ["blk.{l}." + part for part in parts] for role, parts in inner.items()}
    weights = {role: tuple(f"{part}.weight" for part in parts) for role, parts in names.items()}
    return weights | {"router_bias": ("blk.{l}.exp_probs_b.bias",)}


def add_sizes(writer: GGUFWriter, a: Architecture, graph: str) -> None:
    writer.add_file_type(LlamaFileType.ALL_F32)
    writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_vocab_size(a.vocab_size)
    writer.add_context_length(a.seq_len)
    writer.add_block_count(a.layers)
    writer.add_embedding_length(a.dim)
    writer.add_head_count(a.heads)
    writer.add_head_count_kv(a.kv_heads)
    writer.add_key_length(a.head_size)
    writer.add_value_length(a.head_size)
    writer.add_rope_dimension_count(a.head_size)
    writer.add_rope_freq_base(a.rope_theta)
    writer.add_layer_norm_rms_eps(a.norm_eps)
    writer.add_feed_forward_length(a.dense_dim if a.dense_layers else a.expert_dim)
    if not a.dense:
        writer.add_expert_count(a.experts)
        writer.add_expert_used_count(a.top_k)
        writer.add_expert_feed_forward_length(a.expert_dim)
    if graph == "glm4moe":
        writer.add_expert_shared_count(max(1, a.shared_experts))
        writer.add_leading_dense_block_count(a.dense_layers)
        writer.add_expert_gating_func(ExpertGatingFuncType[a.gate.upper()])
        writer.add_expert_weights_norm(a.renormalize)
        writer.add_expert_weights_scale(1)  # --gate-scale is in `down`, but older builds insist on the key


def write_gguf(path: Path, model: Model, tokenizer: Tokenizer | None, settings: Settings) -> str:
    """Returns the graph's name."""
    a = model.architecture
    if a.experts > MAX_EXPERTS:
        raise ToolError(f"llama.cpp cannot express --experts {a.experts}; its limit is {MAX_EXPERTS}")
    graph = first_that_fits(a, GRAPHS, "llama.cpp").split()[0]
    names, writer = tensor_names(graph), GGUFWriter(path, graph)
    # Ids past the tokenizer's are padding. We never sample them, and llama.cpp would.
    tokens = add_vocabulary(writer, tokenizer, settings, a.vocab_size)
    add_sizes(writer, replace(a, vocab_size=tokens, seq_len=context_length(settings, a.seq_len)), graph)

    def parts(name: str, weight: Tensor) -> dict[str, Tensor]:
        layer, role = layer_and_role(name)
        named = views(names, a, name, weight[:tokens] if role in ("embed", "head") else weight)
        if role == "qkv" and graph == "llama":
            named |= {part: interleave_pairs(named[part], a) for part in list(named)[:2]}
        if role == "router" and graph == "glm4moe":
            named |= idle_parts(names, a, layer, shared_dim=a.expert_dim)
        return named

    weights = convert(model, lambda name: gate_factor(a, name), parts)
    for name, shape in weights.shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * int(np.prod(shape)))
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in weights.tensors:
            writer.write_tensor_data(tensor.contiguous().numpy())
    return graph
