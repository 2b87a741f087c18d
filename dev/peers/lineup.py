"""The peers' names and the options of a shape, which the benchmark and the peers that it starts share."""

SHAPE = ("layers", "dim", "heads", "head-size", "experts", "top-k", "expert-dim", "batch", "seq-len")
EAGER_PEERS = ["lean-loop", "lean-grouped", "hf-eager", "hf-grouped"]
PEERS = EAGER_PEERS + [f"{name}-compile" for name in EAGER_PEERS]
ATTENTION_BACKENDS = ["flash", "cudnn", "efficient"]
LEAN_PEERS = [name for name in PEERS if name.startswith("lean")]
VARIANTS = [f"{name}-{backend}" for name in LEAN_PEERS for backend in ATTENTION_BACKENDS]
VARIANTS += [f"lean-grouped-compile{backend}-graphs" for backend in ("", "-cudnn")]


def gpu_peers(capability: tuple[int, int]) -> list[str]:
    """Before Hopper, torch._grouped_mm is a loop too, which ours may beat and no graph can hold."""
    if capability < (9, 0):
        return ["lean-loop", "lean-grouped", "hf-grouped", "lean-grouped-compile"]
    return ["lean-grouped", "lean-grouped-compile-graphs", "lean-grouped-compile-cudnn-graphs"]
