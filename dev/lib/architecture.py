"""What a checkpoint's model computes, the weights that it has for that, and who else can express it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from itertools import combinations
from typing import Any, Self, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from lib.trainer_io import ToolError

Shapes = dict[str, tuple[int, ...]]
Parts = Callable[[str, Tensor], dict[str, Tensor]]  # cuts one of our weights into named tensors
Traits = Mapping[str, Any]  # values of some of an Architecture's fields and properties


@dataclass(frozen=True)
class Architecture:
    """The options that another program needs. The defaults are the trainer's, for a file that has none."""

    vocab_size: int
    layers: int
    dim: int
    heads: int
    kv_heads: int
    head_size: int
    expert_dim: int
    tie_embeddings: bool
    qk_norm: bool = False
    rope_theta: float = 1e4
    norm_eps: float = 1e-5
    seq_len: int = 128
    experts: int = 1
    top_k: int = 1
    expert_type: str = "swiglu"
    shared_experts: int = 0
    dense_layers: int = 0
    dense_dim: int = 0
    routing: str = "token"
    gate: str = "softmax"
    renormalize: bool = True
    gate_scale: float = 1
    aux_weight: float = 0.01
    router_bias: bool = False  # not an option: whether there is such a weight

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        usual: dict[str, Any] = {"head_size": int(metadata["dim"]) // int(metadata["heads"])}
        a = cls(**usual | parse_fields(cls, metadata))
        return replace(a, renormalize=a.renormalize and a.top_k > 1)

    def metadata(self) -> dict[str, str]:
        absent = {"router_bias"} if self.dense_layers else {"router_bias", "dense_dim"}
        return {name.replace("_", "-"): as_text(v) for name, v in asdict(self).items() if name not in absent}

    @property
    def dense(self) -> bool:
        return self.experts == 1

    @property
    def heads_divide_dim(self) -> bool:
        return self.dim % self.heads == 0

    def has_router(self, layer: int) -> bool:
        return not self.dense and layer >= self.dense_layers

    def layer_shapes(self, layer: int) -> Shapes:
        dim, head = self.dim, self.head_size
        shapes: Shapes = {"attn_norm": (dim,), "qkv": ((self.heads + 2 * self.kv_heads) * head, dim)}
        shapes |= {"q_norm": (head,), "k_norm": (head,)} if self.qk_norm else {}
        shapes |= {"attn_out": (dim, self.heads * head), "ffn_norm": (dim,)}
        if layer < self.dense_layers:
            return shapes | {"up": (1, 2 * self.dense_dim, dim), "down": (1, dim, self.dense_dim)}
        shapes |= {"router": (self.experts, dim)} if self.has_router(layer) else {}
        shapes |= {"router_bias": (self.experts,)} if self.router_bias else {}
        shapes |= {
            "up": (self.experts, 2 * self.expert_dim, dim),
            "down": (self.experts, dim, self.expert_dim),
        }
        if shared := self.shared_experts * self.expert_dim:
            shapes |= {"shared_up": (2 * shared, dim), "shared_down": (dim, shared)}
        return shapes

    def shapes(self) -> Shapes:
        """Of every weight, with SwiGLU experts."""
        shapes: Shapes = {"embed": (self.vocab_size, self.dim)}
        for layer in range(self.layers):
            shapes |= {f"layers.{layer}.{role}": shape for role, shape in self.layer_shapes(layer).items()}
        return shapes | {"norm": (self.dim,)} | ({} if self.tie_embeddings else {"head": shapes["embed"]})


MODEL_KEYS = {field.name.replace("_", "-") for field in fields(Architecture)} - {"router-bias"}


def as_text(value: object) -> str:
    return ("no", "yes")[value] if isinstance(value, bool) else str(value)


def parse_fields(cls: Any, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Each field of a dataclass that a checkpoint's metadata gives, as its type. A Literal stays text."""
    return {
        name: text == "yes" if kind is bool else text if get_args(kind) else kind(text)
        for name, kind in cls.__annotations__.items()
        if (text := metadata.get(name.replace("_", "-"))) is not None
    }


def layer_and_role(name: str) -> tuple[int, str]:
    """layers.3.qkv is (3, qkv). A weight outside the layers is in layer -1."""
    *prefix, role = name.split(".")
    return int(prefix[1]) if prefix else -1, role


@dataclass(frozen=True)
class Model:
    """A weight is read only when it is asked for, so a conversion holds one at a time."""

    architecture: Architecture
    read: Callable[[str], Tensor]


@dataclass(frozen=True)
class Stream:
    """Tensors for a file whose header must give every shape ahead of the data."""

    shapes: Shapes
    tensors: Iterator[Tensor]


def part_shapes(a: Architecture, parts: Parts) -> Shapes:
    """Cutting an empty tensor gives them."""
    cut = (parts(name, torch.empty(shape)) for name, shape in a.shapes().items())
    return {name: tuple(part.shape) for named in cut for name, part in named.items()}


def convert(model: Model, scale: Callable[[str], float | Tensor], parts: Parts) -> Stream:
    a = model.architecture
    cut = (parts(name, model.read(name).mul_(scale(name))) for name in a.shapes())
    return Stream(part_shapes(a, parts), (part for named in cut for part in named.values()))


def with_one_ffn(model: Model) -> Model:
    """A dense model as a plain one: shared experts are more hidden units, and zeros widen a narrow layer."""
    a, stored = model.architecture, model.architecture.shapes()
    width = max(a.expert_dim * (1 + a.shared_experts), a.dense_dim if a.dense_layers else 0)

    def read(name: str) -> Tensor:
        prefix, _, role = name.rpartition(".")
        if role not in ("up", "down"):
            return model.read(name)
        parts = [model.read(part) for part in (name, f"{prefix}.shared_{role}") if part in stored]
        if role == "down":
            down = torch.cat([part.view(1, a.dim, -1) for part in parts], 2)
            return pad(down, (0, width - down.shape[2]))
        halves = torch.cat([part.view(2, -1, a.dim) for part in parts], 1)
        return pad(halves, (0, 0, 0, width - halves.shape[1])).view(1, -1, a.dim)

    return Model(replace(a, expert_dim=width, shared_experts=0, dense_layers=0), read)


def describe(a: Architecture, trait: str) -> str:
    if trait == "router_bias":
        return "a bias learnt by --bias-rate"
    if trait == "renormalize" and a.top_k == 1:
        return "--top-k 1"
    return f"--{trait.replace('_', '-')} {as_text(getattr(a, trait))}"


def first_that_fits(a: Architecture, candidates: Mapping[str, Traits], program: str) -> str:
    """A candidate lists the traits that it cannot vary. If none fits, names the fewest that are to blame."""
    common = {} if a.dense else {"routing": "token"}
    misfits = {
        name: {trait for trait, value in {**common, **only}.items() if getattr(a, trait) != value}
        for name, only in candidates.items()
        if only["dense"] == a.dense
    }
    if fitting := [name for name, traits in misfits.items() if not traits]:
        return fitting[0]
    suspects = sorted(set.union(*misfits.values()))
    groups = (group for size in range(len(suspects)) for group in combinations(suspects, size + 1))
    cause = next(group for group in groups if all(traits & set(group) for traits in misfits.values()))
    raise ToolError(f"{program} cannot express {' together with '.join(describe(a, t) for t in cause)}")
