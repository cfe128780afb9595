"""Changing and comparing models.

A function that changes a model returns an `onnx.ModelProto` if it was given one, and else bytes.
With `output` it writes that file and returns None, which also works above 2 GB.
"""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import FilePath, Model, ModelProto, array, by_name, names, path_or_bytes, settings


class VerificationError(_core.Error):
    """The optimized model gave other results, or its change of precision cannot be verified."""


@dataclass(frozen=True)
class Verdict:
    """True if the results agree. The numbers are those of the output that is furthest off."""

    status: str  # "agree", "differ" or "unverified"
    message: str
    output: str
    largest_difference: float
    relative_l2: float
    relative_absolute: float
    judge: str  # "onnxruntime", "solder" or "reference"; empty if unverified

    def __bool__(self) -> bool:
        return self.status == "agree"


def load(model: Model) -> _core.Graph:
    source = path_or_bytes(model)
    return (
        _core.Graph.deserialize(source) if isinstance(source, bytes) else _core.Graph.load(source)
    )


def _file(model: Model) -> _core.File:
    source = path_or_bytes(model)
    return _core.File.from_bytes(source) if isinstance(source, bytes) else _core.File(source)


def _result(graph: _core.Graph, model: Model, output: FilePath | None) -> Any:
    if output is not None:
        return graph.save(output)
    kind: Any = type(model)
    return (
        kind.FromString(graph.serialize()) if isinstance(model, ModelProto) else graph.serialize()
    )


def optimize(
    model: Model,
    output: FilePath | None = None,
    *,
    target: str = "solder",
    opset: int | None = None,
    precision: str = "fp32",
    skip: Sequence[str] = (),
    rules: FilePath | None = None,
    keep: Sequence[str] = (),
    freeze_weights: bool = False,
    inputs: Mapping[str, Any] | None = None,
    verify: bool = True,
    rtol: float | None = None,
    device: str = "cpu",
) -> Any:
    """Fuse a model. Raises `VerificationError` if its results change; warns if it cannot run."""
    if output is not None and not os.fspath(output):
        raise ValueError("output is an empty path")
    source = _file(model)
    graph = source.load()
    arrays = {name: array(name, value) for name, value in by_name(inputs).items()}
    choices = (rules, names("skip", skip), names("keep", keep), freeze_weights, arrays)
    settings = (precision, target, opset or 0, device if verify else "", rtol)
    told, is_rejected = _core.optimize(graph, source, output or "", *choices, *settings)
    verdict = Verdict(*told)
    if verdict.status == "differ":
        raise VerificationError(f"the results differ: {verdict.message}")
    if is_rejected:
        raise VerificationError(
            f"a change of precision must be verified, unless verify=False: {verdict.message}"
        )
    if verify and not verdict:
        warnings.warn(f"the result is unverified: {verdict.message}", stacklevel=2)
    return _result(graph, model, None) if output is None else None


def verify(
    expected: Model,
    actual: Model,
    inputs: Mapping[str, Any] | None = None,
    *,
    steps: int = 1,
    rtol: float | None = None,
    atol: float | None = None,
    device: str = "cpu",
) -> Verdict:
    """Run two models as they are. Inputs that are not given are generated."""
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    arrays = {name: array(name, value) for name, value in by_name(inputs).items()}
    return Verdict(*_core.verify(_file(expected), _file(actual), arrays, steps, rtol, atol, device))


def grad(
    model: Model,
    output: FilePath | None = None,
    *,
    loss: str | None = None,
    loss_output: str | None = None,
    labels: str | None = None,
    ignore_index: int | None = None,
    class_axis: int | None = None,
    params: Sequence[str] = (),
    freeze: Sequence[str] = (),
    padding_row: Mapping[str, int | None] | None = None,
    as_exported: bool = False,
    optimizer: str | None = None,
    lr: float = 1e-3,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
) -> Any:
    """The training graph. Each parameter has an output `W.grad`, or with an optimizer `W.next`."""
    given = settings(locals()) | {"lr": lr if optimizer else None}
    graph = load(model)
    _core.grad(graph, given)
    return _result(graph, model, output)


class PassManager:
    """Runs passes in order, each after those it needs. Each is a name, or a name and options."""

    def __init__(self, passes: Sequence[str | tuple[str, Mapping[str, Any]]]) -> None:
        if isinstance(passes, str):
            raise TypeError("passes is a list, not one string")
        self._passes = [(p, {}) if isinstance(p, str) else (p[0], dict(p[1])) for p in passes]
        _core.check_passes(self._passes)
        self.rewrites: dict[str, int] = {}  # Of each pass, in the last `apply`.

    def apply(self, model: Model, output: FilePath | None = None) -> Any:
        """This checks the graph's form after each pass, but does not run it."""
        graph = load(model)
        self.rewrites = _core.apply(graph, self._passes)
        return _result(graph, model, output)
