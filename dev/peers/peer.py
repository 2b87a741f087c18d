"""The default model trained in PyTorch, as fast as we can make it: what dev/bench.py measures against.

Prints a line of JSON for each step (forward, backward, clipping and AdamW). All implementations start from
the same weights and see the same batches, so their losses agree.

  lean-loop      hand-tuned; one expert at a time, with a hand-written backward pass
  lean-grouped   hand-tuned; one grouped product for each projection (torch._grouped_mm in bf16)
  hf-eager       transformers' MixtralForCausalLM, looping over its experts
  hf-grouped     the same, with its grouped_mm experts
  NAME-compile   any of these under torch.compile

A lean peer's name may go on with -flash, -cudnn or -efficient, which forces that backend for attention.
lean-grouped-compile-graphs and lean-grouped-compile-cudnn-graphs replay the whole step as one CUDA graph.
With --recipe fast, a lean peer has that recipe's QK-norm and Muon.
"""

import argparse
import ctypes
import json
import platform
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrize

sys.path.append(str(Path(__file__).resolve().parents[1]))

from lib.architecture import Architecture
from lib.hf_families import to_config
from lib.hf_names import mixtral_state
from peers import peer_experts

SHAPE = ("layers", "dim", "heads", "head-size", "experts", "top-k", "expert-dim", "batch", "seq-len")
EAGER_PEERS = ["lean-loop", "lean-grouped", "hf-eager", "hf-grouped"]
PEERS = EAGER_PEERS + [f"{name}-compile" for name in EAGER_PEERS]
ATTENTION_BACKENDS = ["flash", "cudnn", "efficient"]
LEAN_PEERS = [name for name in PEERS if name.startswith("lean")]
VARIANTS = [f"{name}-{backend}" for name in LEAN_PEERS for backend in ATTENTION_BACKENDS]
VARIANTS += [f"lean-grouped-compile{backend}-graphs" for backend in ("", "-cudnn")]

AUX_WEIGHT = 0.01  # as transformers counts it, pooled over the layers
NORM_EPS = 1e-5
ROPE_THETA = 1e4
NEWTON_SCHULZ = [(8.0567, -23.0937, 16.7303), (3.6621, -2.6873, 0.5162), (2.7381, -2.0060, 0.4422)]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def matrix(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).normal_(std=0.02))


def rmsnorm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight.to(x.dtype), NORM_EPS).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    halves_swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * cos, halves_swapped, signed_sin)


def fp32_on_cpu(op: Callable[..., Tensor], *operands: Tensor, **options: bool) -> Tensor:
    """On a CPU, PyTorch's attention and its narrow products are far slower in bf16."""
    if operands[0].is_cuda:
        return op(*operands, **options)
    with torch.autocast("cpu", enabled=False):
        return op(*(operand.float() for operand in operands), **options)


class Layer(nn.Module):
    def __init__(self, o: Namespace) -> None:
        super().__init__()
        self.head_shape = (o.batch, o.seq_len, 3, o.heads, o.head_size)
        self.qk_norm = nn.Parameter(torch.ones(2, o.head_size)) if o.recipe == "fast" else None
        self.top_k = o.top_k
        self.run_experts = peer_experts.loop if "loop" in o.impl else peer_experts.grouped
        self.attn_norm = nn.Parameter(torch.ones(o.dim))
        self.qkv = matrix(3 * o.heads * o.head_size, o.dim)
        self.attn_out = matrix(o.dim, o.heads * o.head_size)
        self.ffn_norm = nn.Parameter(torch.ones(o.dim))
        self.router = matrix(o.experts, o.dim)
        self.up = matrix(o.experts, o.dim, 2 * o.expert_dim)
        self.down = matrix(o.experts, o.expert_dim, o.dim)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = functional.linear(x, self.qkv).view(self.head_shape).unbind(2)
        if self.qk_norm is not None:
            q, k = rmsnorm(q, self.qk_norm[0]), rmsnorm(k, self.qk_norm[1])
        q, k, v = (part.transpose(1, 2) for part in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        y = fp32_on_cpu(functional.scaled_dot_product_attention, q, k, v, is_causal=True)
        return functional.linear(y.transpose(1, 2).reshape(len(x), -1), self.attn_out)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the residual stream, and each expert's picks and mean score."""
        x = x + self.attend(rmsnorm(x, self.attn_norm), cos, sin)
        normed = rmsnorm(x, self.ffn_norm)
        scores = fp32_on_cpu(functional.linear, normed, self.router).softmax(-1, dtype=torch.float32)
        picked, experts = scores.topk(self.top_k, sorted=False)
        experts = experts.flatten()
        order = experts.argsort(stable=True)
        # bincount would wait for the host.
        counts = experts.new_zeros(len(self.router)).scatter_add_(0, experts, torch.ones_like(experts))
        gates = (picked / picked.sum(-1, keepdim=True)).flatten().index_select(0, order).to(x.dtype)
        return x + self.run_experts(normed, self.up, self.down, gates, order, counts), counts, scores.mean(0)


class Lean(nn.Module):
    def __init__(self, o: Namespace) -> None:
        super().__init__()
        self.embed = matrix(o.vocab_size, o.dim)
        self.layers = nn.ModuleList(Layer(o) for _ in range(o.layers))
        self.norm = nn.Parameter(torch.ones(o.dim))
        self.head = matrix(o.vocab_size, o.dim)
        pairs = o.head_size // 2
        angles = torch.arange(o.seq_len)[:, None, None] * ROPE_THETA ** (-torch.arange(pairs) / pairs)
        self.cos = torch.cat([angles.cos(), angles.cos()], -1).to(DTYPES[o.precision])
        self.sin = torch.cat([-angles.sin(), angles.sin()], -1).to(DTYPES[o.precision])

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(inputs.flatten(), self.embed).to(self.cos.dtype)
        picks, scores = [], []
        for layer in self.layers:
            x, counts, mean_score = layer(x, self.cos, self.sin)
            picks.append(counts)
            scores.append(mean_score)
        load = torch.stack(picks).sum(0) / (len(picks) * len(x))
        aux = len(load) * (load * torch.stack(scores).mean(0)).sum()
        logits = functional.linear(rmsnorm(x, self.norm), self.head)
        return functional.cross_entropy(logits, targets.flatten()) + AUX_WEIGHT * aux


class Bfloat16(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()


class Mixtral(nn.Module):
    def __init__(self, o: Namespace) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM  # the lean peers run without it

        super().__init__()
        weights = {name: w.mT if w.dim() == 3 else w for name, w in Lean(o).state_dict().items()}
        options = {name.replace("_", "-"): value for name, value in vars(o).items()}
        options |= {"kv-heads": o.heads, "rope-theta": ROPE_THETA, "norm-eps": NORM_EPS}
        options |= {"tie-embeddings": "no", "aux-weight": AUX_WEIGHT * o.top_k / o.layers}
        architecture = Architecture.from_metadata(options)
        fields = to_config("mixtral", architecture)
        config = AutoConfig.for_model(**fields, output_router_logits=True, use_cache=False)
        experts = "grouped_mm" if "grouped" in o.impl else "eager"
        self.model = AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa", experts_implementation=experts
        )
        self.model.load_state_dict(mixtral_state(weights, architecture))
        if o.precision == "bf16" and experts == "grouped_mm":  # autocast would leave these products in fp32
            for layer in self.model.model.layers:
                for name in ("gate_up_proj", "down_proj"):
                    parametrize.register_parametrization(layer.mlp.experts, name, Bfloat16(), unsafe=True)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = self.model(input_ids=inputs, labels=targets, shift_labels=targets).loss
        return loss


def draw_batch(o: Namespace, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs and targets. They are drawn on the device, so that a graph can include the draw."""
    starts = torch.randint(len(tokens) - o.seq_len, (o.batch, 1), device=o.device)
    places = starts + torch.arange(o.seq_len, device=o.device)
    return tokens[places].long(), tokens[places + 1].long()


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return nn.utils.get_total_norm(gradients)
    return torch.stack([g.flatten().dot(g.flatten()) for g in gradients]).sum().sqrt()  # faster on a CPU


@torch.no_grad()
def muon_step(o: Namespace, momenta: dict[Tensor, Tensor], clip_divisor: Tensor) -> None:
    """torch.optim.Muon takes one matrix at a time. This takes all of a layer's experts in each product."""
    for weight, momentum in momenta.items():
        assert weight.grad is not None
        gradient, weight.grad = weight.grad.div_(clip_divisor), None  # which leaves AdamW to skip it
        x = gradient.lerp_(momentum.lerp_(gradient, 0.15), 0.85).to(DTYPES[o.precision])
        x = x.view(-1, *x.shape[-2:])
        is_tall = x.shape[1] > x.shape[2]
        x = functional.normalize(x.mT if is_tall else x, dim=(1, 2))  # type: ignore[arg-type]
        for a, b, c in NEWTON_SCHULZ:
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        rate = o.lr * 0.2 * x.shape[2] ** 0.5
        weight.mul_(1 - 0.1 * o.lr).sub_((x.mT if is_tall else x).reshape(weight.shape), alpha=rate)


def build(o: Namespace) -> nn.Module:
    torch.manual_seed(0)
    with torch.device(o.device):
        model = Lean(o) if o.impl.startswith("lean") else Mixtral(o)
    if "-compile" in o.impl:
        model.compile(fullgraph=isinstance(model, Lean))
    return model


def as_graph(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A step that is taken first compiles the model and allocates the moments, which a capture may not do."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def train(o: Namespace, model: nn.Module) -> Iterator[float]:
    """Takes a step for each loss that it yields. Reading the loss is a step's only wait for the device."""
    forced = [getattr(SDPBackend, f"{b.upper()}_ATTENTION") for b in ATTENTION_BACKENDS if f"-{b}" in o.impl]
    graphed = o.impl.endswith("-graphs")
    ids = np.fromfile(o.data, np.uint16 if o.data.suffix == ".bin" else np.uint8)
    tokens = torch.from_numpy(ids.astype(np.int32)).to(o.device)
    weights = list(model.parameters())
    hidden = (w for name, w in model.named_parameters() if name.endswith(("qkv", "attn_out", "up", "down")))
    momenta: dict[Tensor, Tensor] = {w: torch.zeros_like(w) for w in hidden if o.recipe == "fast"}
    optimizer = torch.optim.AdamW(
        weights, o.lr, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=graphed
    )

    def step() -> Tensor:
        attention = sdpa_kernel(forced) if forced else nullcontext()
        with attention, torch.autocast(o.device, torch.bfloat16, enabled=o.precision == "bf16"):
            loss: Tensor = model(*draw_batch(o, tokens))
        torch.autograd.backward(loss)
        # Fused AdamW divides gradients by grad_scale as it reads them, so clipping needs no pass of its own.
        norm = gradient_norm([weight.grad for weight in weights if weight.grad is not None])
        optimizer.grad_scale = clip_divisor = norm.clamp(min=1)  # type: ignore[attr-defined]
        muon_step(o, momenta, clip_divisor)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    torch.manual_seed(1)
    take_step = as_graph(step) if graphed else step
    for _ in range(o.steps):
        yield take_step().item()


def hold_freed_memory() -> None:
    """By default glibc hands large freed blocks back to the kernel, and each step faults them in again."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def parse_arguments(arguments: list[str] | None = None) -> Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--impl", choices=PEERS + VARIANTS, required=True, metavar="NAME")
    parser.add_argument("--data", type=Path, required=True, help="text, or bare 16-bit ids in a .bin file")
    for name in (*SHAPE, "vocab-size", "steps", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True, metavar="N")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=DTYPES, default="fp32", help="bf16 keeps fp32 master weights")
    parser.add_argument("--recipe", choices=["classic", "fast"], default="classic")
    o = parser.parse_args(arguments)
    if o.recipe == "fast" and not o.impl.startswith("lean"):
        parser.error("only the lean peers have the fast recipe")
    return o


def main() -> None:
    o = parse_arguments()
    hold_freed_memory()
    torch.set_num_threads(o.threads)
    start = time.perf_counter()
    for step, loss in enumerate(train(o, build(o)), 1):
        line = {"step": step, "loss": loss, "step_ms": 1e3 * (time.perf_counter() - start)}
        if o.device == "cuda":
            line["device_bytes"] = torch.cuda.max_memory_allocated()
        print(json.dumps(line), flush=True)
        start = time.perf_counter()


if __name__ == "__main__":
    main()
