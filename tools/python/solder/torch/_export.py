"""Exporting a module so that nothing is lost, and what the export assumes of a batch's sizes."""

import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from itertools import chain
from pathlib import Path
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from .._core import Error
from ._explicit import Explicit
from ._objective import Objective, Tensors

_OPSET = 20  # From 23 on, attention loses its dropout.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"


class _Exported(torch.nn.Module):  # type: ignore[misc]
    PREFIX = "objective." + Objective.PREFIX

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, *tensors: Any) -> Any:
        with Explicit():
            return self.objective(*tensors)


def varying_axes(tensor: Any) -> range:
    """All of them, but of images only the first."""
    return range(1 if tensor.dim() > 3 and tensor.is_floating_point() else tensor.dim())


class Export:
    """Writes the objective to `path`, with the module's own names for its tensors."""

    def __init__(self, objective: Objective, example: Tensors, dynamic: bool, path: Path) -> None:
        axes = [dict.fromkeys(varying_axes(x), torch.export.Dim.AUTO) for x in example]
        try:
            with _quietly():
                program = torch.onnx.export(
                    _Exported(objective),
                    tuple(x.clone() for x in example),  # One tensor given twice would be one input.
                    input_names=objective.names,
                    output_names=["loss"],
                    dynamic_shapes=(tuple(axes),) if dynamic else None,
                    opset_version=_OPSET,
                    optimize=False,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            raise Error(f"the module cannot be exported: {_cause_of(error)}") from error
        model = program.model
        for value in list(model.graph.initializers.values()):
            value.name = value.name.removeprefix(_Exported.PREFIX)
        records = model.graph.metadata_props
        records[_SIGNATURE] = records[_SIGNATURE].replace(f"'{_Exported.PREFIX}", "'")
        self.weights = {name for name, value in model.graph.initializers.items() if value.uses()}
        program.save(path, external_data=True)
        self.path, self._names = path, objective.names
        self._read_sizes(program.exported_program)

    def _read_sizes(self, program: Any) -> None:
        inputs = program.graph_signature.user_inputs
        traced = [node.meta["val"] for node in program.graph.nodes if node.name in inputs]
        solver = traced[0].fake_mode.shape_env
        facts = [*solver.guards, *chain.from_iterable(solver.deferred_runtime_asserts.values())]
        guards = {solver.replace(fact.expr) for fact in facts}
        frozen = {}
        for size, bounds in program.range_constraints.items():
            if bounds.is_singleton():
                frozen[size] = bounds.lower
            guards.add(size >= bounds.lower if bounds.lower.is_Integer else sympy.true)
            guards.add(size <= bounds.upper if bounds.upper.is_Integer else sympy.true)
        self._sizes = [[sympy.sympify(size).xreplace(frozen) for size in x.shape] for x in traced]
        # The rest speak of sizes that the data decides.
        known = {symbol for sizes in self._sizes for size in sizes for symbol in size.free_symbols}
        guards = {guard.xreplace(frozen) for guard in guards}
        self._guards = [guard for guard in guards if guard.free_symbols <= known]

    def is_fixed(self, index: int, axis: int) -> bool:
        return bool(self._sizes[index][axis].is_number)

    def require_fit(self, tensors: Tensors) -> None:
        for name, sizes, tensor in zip(self._names, self._sizes, tensors, strict=True):
            if len(sizes) != tensor.dim() or any(
                size.is_number and size != given
                for size, given in zip(sizes, tensor.shape, strict=True)
            ):
                fixed = ", ".join(str(size) if size.is_number else "any" for size in sizes)
                raise Error(f"{name} is {list(tensor.shape)}, but the export takes [{fixed}]")
            if tensor.numel() == 0 and 0 not in sizes:
                raise Error(f"{name} is empty")

    def broken_by(self, tensors: Tensors) -> frozenset[str]:
        """The assumptions of the export that do not hold for these sizes."""
        self.require_fit(tensors)
        axes = [
            (sympy.Symbol(f"{name}.shape[{axis}]", integer=True), size, tensor.shape[axis])
            for name, sizes, tensor in zip(self._names, self._sizes, tensors, strict=True)
            for axis, size in enumerate(sizes)
            if not size.is_number
        ]
        values = {size: sympy.Integer(given) for _, size, given in axes[::-1] if size.is_Symbol}
        names = {size: name for name, size, _ in axes[::-1] if size.is_Symbol}
        broken = {f"{name} > 1" for name, _, given in axes if given == 1}
        for name, size, given in axes:
            if size.xreplace(values) != given:
                broken.add(f"{name} == {size.xreplace(names)}")
        for guard in self._guards:
            if guard.xreplace(values) != sympy.true:
                broken.add(str(guard.xreplace(names)))
        return frozenset(broken)


def _cause_of(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    libraries = [Path(torch.__file__).parent, Path(__file__).parent]
    lines = [
        f" (at `{frame.line}`, {frame.filename}:{frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.line and not any(map(Path(frame.filename).is_relative_to, libraries))
    ]
    is_on_data = isinstance(error, GuardOnDataDependentSymNode)
    cause = "its control flow depends on the data" if is_on_data else str(error).partition("\n")[0]
    return cause + "".join(lines[-1:])


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of training mode, and prints each graph that it fails on."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
