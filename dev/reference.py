"""The model in plain PyTorch, for checking the trainers and for reading. Autograd does the backward pass.

Nothing here is fast: every expert runs on every token, and a table of gates masks the results. Weights have
the names and shapes of a checkpoint's. N is the tokens in a micro-batch, and E the experts.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from fractions import Fraction
from pathlib import Path
from typing import Literal, Self, get_args

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, gelu, linear, silu

from lib.architecture import parse_fields
from lib.trainer_io import ToolError, read_tensors

CUTOFF_RATE = 0.1  # how far an expert's running cut-off moves towards each step's
# Newton-Schulz's (a, b, c) for each iteration, by --muon-iterations.
QUINTICS = {
    2: [(7.1083, -19.4353, 13.8817), (2.7707, -2.0317, 0.4449)],
    3: [(8.0567, -23.0937, 16.7303), (3.6621, -2.6873, 0.5162), (2.7381, -2.0060, 0.4422)],
    4: [
        (8.3357, -24.1732, 17.5719),
        (4.0607, -2.9628, 0.5465),
        (3.6516, -2.6807, 0.5157),
        (2.7207, -1.9924, 0.4407),
    ],
    5: [(3.4445, -4.7750, 2.0315)] * 5,
}
# The options that the weights' shapes tell.
SHAPES = {"dim", "head_size", "expert_dim", "shared_experts", "dense_dim", "vocab_size"}


@dataclass(frozen=True)
class Options:
    layers: int
    heads: int
    kv_heads: int
    experts: int
    top_k: int
    expert_type: Literal["swiglu", "gelu"]
    tie_embeddings: bool
    rope_theta: float
    norm_eps: float
    aux_weight: float
    z_weight: float
    capacity_factor: Fraction  # exact, so that 1.1 x 10 is 11
    drop_order: Literal["gate", "position"]
    routing: Literal["token", "expert"]
    gate: Literal["softmax", "sigmoid"]
    renormalize: bool
    bias_rate: float
    steps: int
    batch: int
    lr: float
    warmup: int
    weight_decay: float
    clip: float
    # Format 1 has none of the rest.
    qk_norm: bool = False
    dense_layers: int = 0
    gate_scale: float = 1
    optimizer: Literal["adamw", "muon"] = "adamw"
    muon_experts: bool = True
    muon_iterations: int = 5
    muon_momentum: float = 0.95
    muon_lr_scale: float = 1
    embed_lr_scale: float = 1
    beta1: float = 0.9
    beta2: float = 0.95
    schedule: Literal["cosine", "wsd"] = "cosine"
    decay_share: float = 0.2
    final_lr: float = 0.1
    aux_scope: Literal["micro-batch", "sequence", "step"] = "micro-batch"

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Self:
        needed = set(filter(None, metadata.get("output_options", "").replace("-", "_").split(",")))
        if unknown := needed - SHAPES - {field.name for field in fields(cls)}:
            raise ToolError(f"the model's output depends on {min(unknown)}, which the reference lacks")
        values = parse_fields(cls, metadata)
        for name, value in values.items():  # an unknown choice must not pass for one of those below
            if (known := get_args(cls.__annotations__[name])) and value not in known:
                raise ToolError(f"the reference lacks --{name.replace('_', '-')} {value}")
        return cls(**values)


@dataclass
class Routing:
    """What one layer's router did with a micro-batch."""

    scores: Tensor  # [N, E]
    picked: Tensor  # [N, E], before dropping
    kept: Tensor  # [N, E]
    gates: Tensor  # [N, E], zero unless kept
    aux: Tensor
    z: Tensor


def largest(keys: Tensor, count: int, dim: int) -> Tensor:
    """Marks the `count` largest along `dim`. Ties go to the lowest index."""
    ranks = keys.argsort(dim=dim, descending=True, stable=True).argsort(dim=dim)
    return ranks < count


def pick_shares(picked: Tensor) -> Tensor:
    """From [..., tokens, E] to [..., E]."""
    load = picked.sum(-2).double()
    return load / load.sum(-1, keepdim=True).clamp(min=1)


def route(
    logits: Tensor, bias: Tensor | float, last_shares: Tensor | float, o: Options, training: bool
) -> Routing:
    """`logits` is [batch, time, E]. Only training may let a token's route depend on other tokens."""
    groups = len(logits) if o.aux_scope == "sequence" else 1
    logits = logits.flatten(0, 1)
    tokens = len(logits)
    scores = logits.sigmoid() if o.gate == "sigmoid" else logits.softmax(1)
    capacity = min(tokens, math.ceil((o.capacity_factor or Fraction(1)) * tokens * o.top_k / o.experts))

    if o.routing == "token":
        picked = largest(scores + bias, o.top_k, dim=1)
    elif training:
        picked = largest(scores, capacity, dim=0)
    else:  # the bias is minus each expert's running cut-off
        most = math.ceil(2 * o.top_k * max(Fraction(1), o.capacity_factor))
        picked = largest(scores + bias, most, dim=1) & (scores + bias >= 0)

    gates = scores * picked
    if o.renormalize:
        gates = gates / gates.sum(1, keepdim=True)
    gates = gates * o.gate_scale

    kept = picked
    if training and o.routing == "token" and o.capacity_factor:
        priority = gates if o.drop_order == "gate" else torch.zeros_like(gates)
        kept = picked & largest(priority.masked_fill(~picked, -1), capacity, dim=0)

    score_share = (scores / scores.sum(1, keepdim=True)).view(groups, -1, o.experts).mean(1)
    own_shares = pick_shares(picked.view(groups, -1, o.experts))
    pick_share = last_shares if o.aux_scope == "step" else own_shares
    aux = o.experts * (pick_share * score_share).sum(1).mean().to(scores.dtype)
    return Routing(scores, picked, kept, gates * kept, aux, z=logits.logsumexp(1).square().mean())


def rope(x: Tensor, theta: float) -> Tensor:
    """Turns elements i and i + size / 2 of each head, as a pair. x is [batch, heads, time, size]."""
    time, size = x.shape[-2:]
    speeds = theta ** (-torch.arange(0, size, 2, dtype=x.dtype) / size)
    angles = torch.arange(time)[:, None] * speeds
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)


def attention(qkv: Tensor, w: Mapping[str, Tensor], o: Options) -> Tensor:
    heads = qkv.unflatten(-1, (o.heads + 2 * o.kv_heads, -1)).transpose(1, 2)
    q, k, v = heads.split([o.heads, o.kv_heads, o.kv_heads], dim=1)
    if o.qk_norm:
        q, k = rmsnorm(q, w["q_norm"], o), rmsnorm(k, w["k_norm"], o)
    k, v = (x.repeat_interleave(o.heads // o.kv_heads, dim=1) for x in (k, v))
    scores = rope(q, o.rope_theta) @ rope(k, o.rope_theta).mT / math.sqrt(q.shape[-1])
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    y: Tensor = scores.masked_fill(future, -math.inf).softmax(-1) @ v
    return y.transpose(1, 2).flatten(2)


def ffn(x: Tensor, w: Mapping[str, Tensor], o: Options) -> Tensor:
    if o.expert_type == "gelu":
        return linear(gelu(linear(x, w["up"], w["up_bias"])), w["down"], w["down_bias"])
    gate, up = linear(x, w["up"]).chunk(2, dim=-1)
    return linear(silu(gate) * up, w["down"])


def rmsnorm(x: Tensor, weight: Tensor, o: Options) -> Tensor:
    return weight * x * (x.square().mean(-1, keepdim=True) + o.norm_eps).rsqrt()


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def moe(x: Tensor, w: Mapping[str, Tensor], gates: Tensor, o: Options) -> Tensor:
    y = ffn(x, under("shared_", w), o) if "shared_up" in w else torch.zeros_like(x)
    for e in range(gates.shape[1]):
        expert = {name: w[name][e] for name in ("up", "down", "up_bias", "down_bias") if name in w}
        y = y + gates[:, e, None] * ffn(x, expert, o)
    return y


def hidden_matrices(name: str, tensor: Tensor, o: Options) -> list[Tensor]:
    """Views of the matrices in a weight, or in its gradient, that Muon takes. AdamW's have none."""
    role = name.rpartition(".")[2]
    if o.optimizer != "muon" or (role in ("up", "down") and len(tensor) > 1 and not o.muon_experts):
        return []
    if role == "qkv":
        size = len(tensor) // (o.heads + 2 * o.kv_heads)
        return list(tensor.split([o.heads * size, o.kv_heads * size, o.kv_heads * size]))
    if role not in ("attn_out", "up", "down", "shared_up", "shared_down"):
        return []
    short = tensor.shape[-2] // 2 < tensor.shape[-1]  # otherwise w_gate and w_up stay one matrix
    halves = 2 if role.endswith("up") and o.expert_type == "swiglu" and short else 1
    return list(tensor.view(-1, tensor.shape[-2] // halves, tensor.shape[-1]))


def orthogonalize(x: Tensor, iterations: int) -> Tensor:
    """Keeps the singular vectors, and takes the singular values near 1."""
    x = x / x.norm().clamp(min=1e-7)
    for a, b, c in QUINTICS[iterations]:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def muon(weight: Tensor, grad: Tensor, momentum: Tensor, lr: float, o: Options) -> None:
    """Updates one matrix and its momentum, in place."""
    momentum.lerp_(grad, 1 - o.muon_momentum)
    update = orthogonalize(grad.lerp(momentum, o.muon_momentum), o.muon_iterations)
    weight *= 1 - lr * o.weight_decay
    weight -= lr * o.muon_lr_scale * 0.2 * math.sqrt(max(weight.shape)) * update


class Model:
    def __init__(self, path: Path, dtype: torch.dtype = torch.float64) -> None:
        """Takes its weights and options from a checkpoint or a dump."""
        arrays, metadata = read_tensors(path, ("param.",))
        self.o = Options.from_metadata(metadata)
        self.weights = under("param.", {name: torch.tensor(a, dtype=dtype) for name, a in arrays.items()})
        self.learnt = {n: w.requires_grad_() for n, w in self.weights.items() if "router_bias" not in n}
        self.last_shares: dict[int, Tensor] = {}  # of the last step's picks, by layer
        o = self.o
        self.momenta = {n: torch.zeros_like(w) for n, w in self.learnt.items() if hidden_matrices(n, w, o)}
        groups = []
        for name, weight in self.learnt.items():
            scale = o.embed_lr_scale if name == "embed" else 1  # of the update, and not of the decay
            decay = 0 if name.endswith(("norm", "bias")) else o.weight_decay / scale
            if name not in self.momenta:
                groups.append({"params": [weight], "weight_decay": decay, "scale": scale})
        self.optimizer = torch.optim.AdamW(groups, betas=(o.beta1, o.beta2), eps=1e-8)

    def forward(self, inputs: Tensor, training: bool = False) -> tuple[Tensor, list[Routing]]:
        """From ids [batch, time] to logits [N, vocabulary], and what each router did."""
        o, routings = self.o, []
        x = self.weights["embed"][inputs]
        for layer in range(o.layers):
            w = under(f"layers.{layer}.", self.weights)
            x = x + linear(attention(linear(rmsnorm(x, w["attn_norm"], o), w["qkv"]), w, o), w["attn_out"])
            tokens = rmsnorm(x, w["ffn_norm"], o).flatten(0, 1)
            gates = tokens.new_ones(len(tokens), 1)  # a dense layer is one expert that every token picks
            if "router" in w:
                logits = linear(tokens.view_as(x), w["router"])
                last_shares = self.last_shares.get(layer, 1 / o.experts)
                routings.append(route(logits, w.get("router_bias", 0), last_shares, o, training))
                gates = routings[-1].gates
            x = x + moe(tokens, w, gates, o).view_as(x)
        head = self.weights["embed" if o.tie_embeddings else "head"]
        return linear(rmsnorm(x, self.weights["norm"], o), head).flatten(0, 1), routings

    def backward(self, inputs: Tensor, targets: Tensor) -> tuple[float, list[tuple[Routing, ...]]]:
        """Sets a step's gradients. Returns its cross-entropy, and its routings by layer and micro-batch."""
        o, losses, routings = self.o, [], []
        for weight in self.learnt.values():
            weight.grad = None
        for micro_inputs, micro_targets in zip(inputs.split(o.batch), targets.split(o.batch), strict=True):
            logits, layers = self.forward(micro_inputs, training=True)
            loss = cross_entropy(logits, micro_targets.flatten().long())
            objective = loss + sum(o.aux_weight * layer.aux + o.z_weight * layer.z for layer in layers)
            (objective * o.batch / len(inputs)).backward()
            losses.append(loss.item())
            routings.append(layers)
        return sum(losses) / len(losses), list(zip(*routings, strict=True))

    def learning_rate(self, step: int) -> float:
        o = self.o
        if step <= o.warmup:
            return o.lr * step / o.warmup
        progress = (step - o.warmup) / (o.steps - o.warmup)
        cosine, wsd = (1 + math.cos(math.pi * progress)) / 2, min(1, (1 - progress) / o.decay_share)
        return o.lr * (o.final_lr + (1 - o.final_lr) * (wsd if o.schedule == "wsd" else cosine))

    @torch.no_grad()
    def update(self, step: int, routings: list[tuple[Routing, ...]]) -> float:
        """Takes step number `step`, counted from 1. Returns the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.learnt.values(), self.o.clip or math.inf)
        lr = self.learning_rate(step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["scale"]
        self.optimizer.step()
        for name, momenta in self.momenta.items():
            weights = self.learnt[name]
            assert weights.grad is not None
            views = (hidden_matrices(name, tensor, self.o) for tensor in (weights, weights.grad, momenta))
            for weight, grad, momentum in zip(*views, strict=True):
                muon(weight, grad, momentum, lr, self.o)
        for layer, micro_batches in enumerate(routings, self.o.dense_layers):
            self.last_shares[layer] = pick_shares(torch.cat([r.picked for r in micro_batches]))
            if (bias := self.weights.get(f"layers.{layer}.router_bias")) is not None:
                self.move_bias(bias, step, micro_batches)
        return norm.item()

    def move_bias(self, bias: Tensor, step: int, micro_batches: tuple[Routing, ...]) -> None:
        if self.o.routing == "expert":
            cutoffs = torch.stack([r.scores.masked_fill(~r.kept, math.inf).amin(0) for r in micro_batches])
            bias.lerp_(-cutoffs.mean(0), max(1 / step, CUTOFF_RATE))
        else:
            load = torch.cat([r.picked for r in micro_batches]).sum(0).to(bias.dtype)
            bias += self.o.bias_rate * (load.mean() - load).sign()
