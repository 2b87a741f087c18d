"""What PyTorch reaches on this card: the marks for `base`'s products and its attention."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.benchmark import Timer


def show(name: str, run: Callable[[], object], flops: float, seconds: float) -> None:
    try:
        median = Timer("run()", globals={"run": run}).blocked_autorange(min_run_time=seconds).median
        print(f"{name:44} {1e3 * median:8.3f} ms {flops / median / 1e12:6.0f} TFLOP/s")
    except RuntimeError as error:  # not every card has every backend
        print(f"{name:44} not available: {str(error)[:80]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, on small shapes"
    )
    device = parser.parse_args().device
    size, batch, length, vocabulary = (8192, 40, 1024, 50304) if device == "cuda" else (64, 1, 64, 320)
    seconds = 0.5 if device == "cuda" else 0.01
    random = partial(torch.randn, device=device, dtype=torch.bfloat16)

    # Long enough for the card to settle at the clock that its power limit allows.
    a, b = random(size, size), random(size, size)
    show(f"a product of {size}^3, sustained", partial(torch.mm, a, b.T), 2 * size**3, 10 * seconds)

    # The dense products, to hold beside --profile's lines for cuBLASLt.
    for name, rows, out in (
        ("qkv", batch * length, 2304),
        ("out", batch * length, 768),
        ("head", size, vocabulary),
    ):
        x, w, dy, flops = random(rows, 768), random(out, 768), random(rows, out), 2 * rows * 768 * out
        show(name, partial(torch.mm, x, w.T), flops, seconds)
        show(f"{name}, dx", partial(torch.mm, dy, w), flops, seconds)
        show(f"{name}, dw in fp32", partial(torch.mm, dy.T, x, out_dtype=torch.float32), flops, seconds)

    x, w, one = x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), torch.ones((), device=device)
    show("head in fp8", partial(torch._scaled_mm, x, w.T, one, one, out_dtype=torch.bfloat16), flops, seconds)

    qkv = [random(batch, length, 12, 64).transpose(1, 2).requires_grad_() for _ in range(3)]
    flops = 2 * batch * 12 * length**2 * 64  # two products, over half of the scores

    def attend(backend: SDPBackend, with_backward: bool) -> None:
        with sdpa_kernel(backend):
            y = scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], is_causal=True)
        if with_backward:
            torch.autograd.grad(y, qkv, qkv[0])

    for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
        show(f"{backend.name}, forward", partial(attend, backend, False), flops, seconds)
        show(f"{backend.name}, forward and backward", partial(attend, backend, True), 3.5 * flops, seconds)


if __name__ == "__main__":
    main()
