"""A peer as a contestant: peer.py KIND WORK DATA OUT THREADS

KIND is ort, with a model for WORK, or eager or compile, with a workload. It talks like worker.cc.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Step = Callable[[], Any]


def onnxruntime_step(model: str, data: str, threads: int) -> Step:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = ort.InferenceSession(model, options)
    inputs = dict(np.load(data))
    # Like Solder, it then computes in buffers that it keeps.
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_cpu_input(name, value)
    y = session.run(["y"], inputs)[0]
    binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
    return lambda: (session.run_with_iobinding(binding), y, inputs)[1]


def torch_step(name: str, compiles: bool, threads: int) -> Step:
    import torch
    from workloads import RATE, WORKLOADS

    torch.set_num_threads(threads)
    work = WORKLOADS[name]
    module, inputs = work.module()
    forward = torch.compile(module) if compiles else module
    torch.set_grad_enabled(bool(work.optimizer))
    if not work.optimizer:
        return lambda: forward(*inputs.values()).numpy()
    kind = torch.optim.AdamW if work.optimizer == "adamw" else torch.optim.SGD
    optimizer = kind(module.parameters(), lr=RATE, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        loss = forward(*inputs.values())
        loss.backward()
        optimizer.step()
        return loss.detach().numpy()

    return step


def milliseconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    kind, work, data, out, threads = sys.argv[1:]
    if kind == "ort":
        step = onnxruntime_step(work, data, int(threads))
    else:
        step = torch_step(work, kind == "compile", int(threads))
    np.savez(out, y=step())
    print(0, flush=True)
    for line in sys.stdin:
        print(*(milliseconds(step) for _ in range(int(line))), flush=True)


if __name__ == "__main__":
    main()
