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
) -> Plan:
    """Plan one step without running it. `cuda` needs no GPU, and plans for `gpu` or an H100."""
    given = {"device": device, "precision": precision, "optimize": optimize}
    launches, memory, text = _core.plan(
        load(model),
        given | {"skip": names("skip", skip)},
        gpu or ("h100" if device == "cuda" else ""),
        {name: list(sizes) for name, sizes in by_name(shapes).items()},
        {name: array(name, value) for name, value in by_name(inputs).items()},
    )
    listed = [Launch(*launch) for launch in launches]
    return Plan(listed, sum(memory.values()), sum(x.estimated_ms for x in listed), memory, text)
