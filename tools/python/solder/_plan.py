"""What a step of a model will launch, and the time and the memory that it will take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import Model, array, by_name, names
from ._graphs import load


@dataclass(frozen=True)
class Launch:
    """A kernel launch, a library call, a copy or a fill."""

    op: str
    nodes: list[str]  # Those of the model that it stands for.
    kind: str  # "product", "attention", "convolution", "generated", "collective", "host", "other"
    flops: float
    bytes: int  # That it reads and writes.
    threads: int | None  # None for a library, and on a CPU.
    estimated_ms: float


@dataclass(frozen=True)
class Plan:
    launches: list[Launch]
    peak_bytes: int
    estimated_ms: float
    memory: dict[str, int]  # The parts of the peak: weights, state, inputs, arena and workspace.
    text: str  # The graph after the device's passes.
    overlapped_ms: float  # Of the collectives' time, what passes while other launches run.


def plan(
    model: Model,
    *,
    device: str = "cpu",
    gpu: str | None = None,
    precision: str = "fp32",
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Mapping[str, Any] | None = None,
    optimize: bool = True,
    skip: Sequence[str] = (),
    ranks: int = 1,
    shard_optimizer: bool = False,
    recompute: bool = False,
    memory_limit: int | None = None,
) -> Plan:
    """Plan one step without running it. `cuda` needs no GPU, and plans for `gpu` or an H100."""
    given = {
        "device": device,
        "precision": precision,
        "optimize": optimize,
        "skip": names("skip", skip),
        "shard_optimizer": shard_optimizer,
        "recompute": recompute,
        "memory_limit": memory_limit,
    }
    launches, estimated_ms, memory, text, overlapped_ms = _core.plan(
        load(model),
        given,
        gpu or ("h100" if device == "cuda" else ""),
        ranks,
        {name: list(sizes) for name, sizes in by_name(shapes).items()},
        {name: array(name, value) for name, value in by_name(inputs).items()},
    )
    listed = [Launch(*launch) for launch in launches]
    return Plan(listed, sum(memory.values()), estimated_ms, memory, text, overlapped_ms)
