"""Time causal attention on cuDNN: cudnn_attention.py DEVICE BATCH HEADS KV_HEADS LENGTH SIZE RATIO

Prints the median milliseconds forward and backward, and then the same with the mask as a tensor.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

CALLS = 20  # For each wait, so that the host's share is small.


def milliseconds(work: Callable[[], object], device: str) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(CALLS):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start) / CALLS)
    return statistics.median(times[2:])


def main() -> None:
    device, ratio = sys.argv[1], float(sys.argv[7])
    batch, heads, kv_heads, length, size = map(int, sys.argv[2:7])
    q, k, v, dy = (
        torch.randn(batch, count, length, size, dtype=torch.bfloat16, device=device)
        for count in (heads, kv_heads, kv_heads, heads)
    )
    leaves = [x.requires_grad_() for x in (q, k, v)]
    dense = torch.full((1, 1, length, length), -1e38, dtype=torch.bfloat16, device=device).triu(1)

    def report(mask: torch.Tensor | None) -> None:
        def forward() -> torch.Tensor:
            return scaled_dot_product_attention(
                q, k, v, mask, ratio, mask is None, enable_gqa=heads != kv_heads
            )

        y = forward()
        print(milliseconds(forward, device))
        print(milliseconds(lambda: torch.autograd.grad(y, leaves, dy, retain_graph=True), device))

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if device == "cuda" else SDPBackend.MATH):
        report(None)
        report(dense)


if __name__ == "__main__":
    main()
