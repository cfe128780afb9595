"""Time the regression model's training step in PyTorch: torch_step.py DEVICE SIZES MODE PRECISION

MODE is eager or compile, and PRECISION fp32, tf32 or bf16. Prints the median in milliseconds.
"""

import statistics
import sys
import time
from typing import Any

import torch
from torch.nn import GELU, Dropout, LayerNorm, Linear, ModuleList, Sequential


def main() -> None:
    device, shape, mode, precision = sys.argv[1:]
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    x = torch.rand([int(size) for size in shape.split("x")], device=device)
    width = x.shape[-1]
    first, block, last = layers = ModuleList(
        [
            Linear(width, width),
            Sequential(
                *(LayerNorm(width), Linear(width, 4 * width), GELU(), Dropout(0.1)),
                *(Linear(4 * width, width), Dropout(0.1)),
            ),
            Linear(width, width),
        ]
    ).to(device)

    def loss(x: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            h = first(x)
            return last(block(h) + h).float().mean()

    forward = torch.compile(loss) if mode == "compile" else loss
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.001)
    times = []
    for _ in range(13):
        start = time.perf_counter()
        optimizer.zero_grad()
        forward(x).backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    print(statistics.median(times[3:]))


if __name__ == "__main__":
    main()
