"""The fastest ways that we know to run SwiGLU experts in PyTorch.

Each takes tokens x [N, C], weights up [E, C, 2F] and down [E, F, C], and the N * k picks sorted by expert:
`order` is each one's place in the unsorted list, `gates` its gate, and `counts` [E] the picks of each expert.
Loops over experts are custom ops, so that torch.compile sees one graph with fixed shapes.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def spans(counts: Tensor) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(counts.tolist(), initial=0))]


# ---- Grouped: sort the rows, then one grouped product for each projection.


@torch.library.custom_op("peer::rows_by_expert", mutates_args=())
def rows_by_expert(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    y = x.new_empty(len(x), weights.shape[2])
    for weight, span in zip(weights, spans(counts), strict=True):
        torch.mm(x[span], weight, out=y[span])
    return y


@torch.library.custom_op("peer::weight_gradients", mutates_args=())
def weight_gradients(x: Tensor, dy: Tensor, counts: Tensor) -> Tensor:
    dweights = x.new_empty(len(counts), x.shape[1], dy.shape[1])
    for dweight, span in zip(dweights, spans(counts), strict=True):
        torch.mm(x[span].T, dy[span], out=dweight)
    return dweights


def keep_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def rows_by_expert_backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
    x, weights, counts = ctx.saved_tensors
    return rows_by_expert(dy, weights.mT, counts), weight_gradients(x, dy, counts), None


rows_by_expert.register_fake(lambda x, weights, _: x.new_empty(len(x), weights.shape[2]))
weight_gradients.register_fake(lambda x, dy, counts: x.new_empty(len(counts), x.shape[1], dy.shape[1]))
rows_by_expert.register_autograd(rows_by_expert_backward, setup_context=keep_operands)


def grouped_product(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """In bf16, PyTorch's own kernel, which reads the counts on the device. It does not compile in fp32."""
    if x.dtype == torch.bfloat16:
        return torch._grouped_mm(x, weights.bfloat16(), offs=counts.cumsum(0, dtype=torch.int32))
    y: Tensor = rows_by_expert(x, weights, counts)
    return y


class Shuffle(torch.autograd.Function):
    """Repeats each row and permutes. Knowing the inverse makes the backward pass a gather, not a scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor, repeats: int) -> Tensor:
        ctx.repeats = repeats
        ctx.save_for_backward(inverse)
        return x.index_select(0, order // repeats)

    @staticmethod
    def backward(ctx: Any, *dy: Tensor) -> tuple[Tensor, None, None, None]:
        (inverse,) = ctx.saved_tensors
        return add_repeats(dy[0].index_select(0, inverse), ctx.repeats), None, None, None


shuffle: Callable[[Tensor, Tensor, Tensor, int], Tensor] = Shuffle.apply


def add_repeats(rows: Tensor, repeats: int) -> Tensor:
    return rows.unflatten(0, (-1, repeats)).sum(1, dtype=rows.dtype) if repeats > 1 else rows


def grouped(x: Tensor, up: Tensor, down: Tensor, gates: Tensor, order: Tensor, counts: Tensor) -> Tensor:
    top_k = len(order) // len(x)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    left, right = grouped_product(shuffle(x, order, inverse, top_k), up, counts).chunk(2, dim=1)
    y = grouped_product(silu(left) * right * gates[:, None], down, counts)
    return add_repeats(shuffle(y, inverse, order, 1), top_k)


# ---- Loop: each expert from gather to scatter while its rows are in cache, with a hand-written backward.


@torch.library.custom_op("peer::loop_forward", mutates_args=())
def loop_forward(
    x: Tensor, up: Tensor, down: Tensor, gates: Tensor, tokens: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    y = torch.zeros_like(x)
    pre = x.new_empty(len(tokens), up.shape[2])
    for e, span in enumerate(spans(counts)):
        left, right = torch.mm(x.index_select(0, tokens[span]), up[e], out=pre[span]).chunk(2, dim=1)
        hidden = silu(left).mul_(right).mul_(gates[span, None])
        y.index_add_(0, tokens[span], hidden @ down[e])
    return y, pre


@torch.library.custom_op("peer::loop_gradients", mutates_args=())
def loop_gradients(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    gates: Tensor,
    tokens: Tensor,
    counts: Tensor,
    pre: Tensor,
    dy: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dx = torch.zeros_like(x)
    dup, ddown, dgates = (torch.empty_like(tensor) for tensor in (up, down, gates))
    for e, span in enumerate(spans(counts)):
        rows, gate = tokens[span], gates[span, None]
        left, right = pre[span].chunk(2, dim=1)
        dy_rows = dy.index_select(0, rows)
        dhidden = dy_rows @ down[e].T
        activated = silu(left)
        hidden = activated * right
        torch.sum(dhidden * hidden, dim=1, out=dgates[span])
        torch.mm(hidden.mul_(gate).T, dy_rows, out=ddown[e])
        dpre = torch.empty_like(pre[span])
        dleft, dright = dpre.chunk(2, dim=1)
        torch.mul(dhidden.mul_(gate), activated, out=dright)
        torch.ops.aten.silu_backward(dhidden.mul_(right), left, grad_input=dleft)
        torch.mm(x.index_select(0, rows).T, dpre, out=dup[e])
        dx.index_add_(0, rows, dpre @ up[e].T)
    return dx, dup, ddown, dgates


def keep_loop_operands(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    _, pre = output
    ctx.mark_non_differentiable(pre)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, pre)


def loop_backward(ctx: Any, dy: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    return *loop_gradients(*ctx.saved_tensors, dy), None, None


loop_forward.register_fake(
    lambda x, up, down, gates, *_: (torch.empty_like(x), x.new_empty(len(gates), up.shape[2]))
)
loop_gradients.register_fake(lambda *operands: tuple(torch.empty_like(tensor) for tensor in operands[:4]))
loop_forward.register_autograd(loop_backward, setup_context=keep_loop_operands)


def pad_runs(tokens: Tensor, gates: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fills each expert's run up to a multiple of 32 picks, with picks whose gate is zero."""
    extra, room = -counts % 32, len(tokens) + 32 * len(counts)
    shifts = (extra.cumsum(0) - extra).repeat_interleave(counts, output_size=len(tokens))
    places = torch.arange(len(tokens)) + shifts
    tokens, gates = (column.new_zeros(room).index_copy(0, places, column) for column in (tokens, gates))
    return tokens, gates, counts + extra


def loop(x: Tensor, up: Tensor, down: Tensor, gates: Tensor, order: Tensor, counts: Tensor) -> Tensor:
    tokens = order // (len(order) // len(x))
    if x.is_cpu and x.dtype == torch.bfloat16:  # oneDNN compiles a kernel for each shape that it meets
        tokens, gates, counts = pad_runs(tokens, gates, counts)
    y: Tensor = loop_forward(x, up.to(x.dtype), down.to(x.dtype), gates, tokens, counts)[0]
    return y
