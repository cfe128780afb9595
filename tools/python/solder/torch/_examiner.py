"""Holding an export to its module."""

import math
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from .. import _core
from .._arguments import settings
from .._predictor import Predictor
from ._export import Export, varying_axes
from ._objective import Objective, Tensors
from ._witness import Results, Witness, resized

_TOLERANCE = 1e-4  # Of the loss, and ten times that of each gradient's norm.
_NOISE_MARGIN = 10  # Times what rounding the weights once more changes in PyTorch.


def _norm(tensor: Any) -> float:
    return float(torch.linalg.vector_norm(tensor.float()))


class Examiner:
    """Raises `Error`, with the cause, where the export would not train as the module does."""

    def __init__(
        self,
        objective: Objective,
        export: Export,
        stored_as: Mapping[str, str],
        place: Mapping[str, Any],
    ) -> None:
        """`stored_as` has the export's name for each parameter, and `place` is a Predictor's."""
        self._objective, self._export, self._witness = objective, export, Witness(objective)
        self._stored_as, self._place = stored_as, place
        self._harmless: set[frozenset[str]] = set()  # Assumptions that were broken together.
        self._known: set[tuple[Any, ...]] = set()

    def examine_evaluation(self, tensors: Tensors, weights: Mapping[str, Any], loss: float) -> None:
        """`loss` is what the export gives with those weights. The module is in evaluation mode."""
        parameters = list(self._objective.module.parameters())
        own = {name: weight.to(parameters[0].device) for name, weight in weights.items()}
        right = self._witness.loss(tensors, own)
        rounding = max(torch.finfo(x.dtype).eps for x in parameters if x.is_floating_point())
        if abs(loss - right) > max(10 * _TOLERANCE, 4 * rounding) * (abs(right) + 0.01):
            raise _core.Error(
                f"in evaluation mode the export's loss is {loss:.6g}, and PyTorch's {right:.6g}: "
                "more than dropout and batch norms depends on the mode; write_back(), and "
                "evaluate the module"
            )

    def examine_sizes(self, tensors: Tensors) -> None:
        """Compares the two again, for sizes that the export was not made for."""
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes in self._known:
            return
        broken = self._export.broken_by(tensors)
        if broken not in self._harmless:
            head = self._witness.head_of(tensors)
            self._examine(head if self._export.broken_by(head) == broken else tensors)
        self._known.add(shapes)

    def refuse_frozen_sizes(self, example: Tensors) -> None:
        """An axis is frozen if the export takes one size there, and the module takes others."""
        fixed = {
            (index, axis): (axis == 0, tensor.shape[axis])
            for index, tensor in enumerate(example)
            for axis in varying_axes(tensor)
            if self._export.is_fixed(index, axis) and tensor.shape[axis] > 1
        }
        for kind in dict.fromkeys(fixed.values()):
            axes = [place for place in fixed if fixed[place] == kind]
            if self._takes_another_size(example, axes):
                index, axis = axes[0]
                raise _core.Error(
                    f"exporting froze axis {axis} of {self._objective.names[index]} at {kind[1]}, "
                    "as len(), int() or a Python loop over it does; use its .shape, or give "
                    "dynamic=False if each batch has the example's sizes"
                )

    def _takes_another_size(self, example: Tensors, axes: list[tuple[int, int]]) -> bool:
        def size_of(index: int, axis: int, size: int) -> int:
            return size if (index, axis) not in axes else size - 1 if size > 2 else size + 1

        return self._witness.accepts(resized(example, size_of))

    def examine_example(self, example: Tensors) -> None:
        """Also at other sizes, if it has any that vary."""

        def size_of(index: int, axis: int, size: int) -> int:
            return size if self._export.is_fixed(index, axis) or size < 3 else size - 1

        other = resized(example, size_of)
        varies = any(a is not b for a, b in zip(example, other, strict=True))
        self._examine(example, *([other] if varies and self._witness.accepts(other) else []))

    def _examine(self, *batches: Tensors) -> None:
        graph = _core.Graph.load(self._export.path)
        _core.turn_off_dropout(graph)
        _core.grad(graph, settings({"params": list(self._stored_as.values())}))
        with TemporaryDirectory(dir=self._export.path.parent) as folder:
            graph.save(Path(folder, "gradients.onnx"))
            del graph
            predictor = Predictor(Path(folder, "gradients.onnx"), **self._place)
            weights = dict(self._objective.module.named_parameters())
            for name, stored in self._stored_as.items():
                predictor.bind(stored, weights[name].detach().cpu().contiguous())
            for tensors in batches:
                self._compare(predictor, tensors)

    def _compare(self, predictor: Predictor, tensors: Tensors) -> None:
        broken = self._export.broken_by(tensors)
        right = self._witness.results(tensors)
        inputs = dict(zip(self._objective.names, tensors, strict=True))
        try:
            outputs = predictor.run({name: x.cpu().contiguous() for name, x in inputs.items()})
            fault = self._fault(outputs, right, tensors)
        except _core.Error as error:
            if not broken:
                raise
            fault = str(error)
        if not fault:
            self._harmless.add(broken)
            return
        if broken:
            cause = f"it holds only if {' and '.join(sorted(broken)[:3])}"
        elif right.is_random:
            cause = "the module draws random numbers, other than for plain dropout"
        else:
            cause = "the exporter has changed a call, or the module has state outside its buffers"
        raise _core.Error(f"the export is not faithful to the module: {fault}; {cause}")

    def _fault(self, outputs: Mapping[str, Any], right: Results, tensors: Tensors) -> str:
        """Empty if there is none."""
        loss = float(outputs["loss"])
        if math.isnan(loss) and math.isnan(right.loss):
            return ""
        whole = math.hypot(*map(_norm, right.gradients.values()))
        off = {"": abs(loss - right.loss) - _TOLERANCE * (abs(right.loss) + 0.01)}
        for name, stored in self._stored_as.items():
            got = torch.from_numpy(np.asarray(outputs[f"{stored}.grad"], np.float32))
            gradient = right.gradients.get(name, torch.zeros(()))
            allowed = 10 * _TOLERANCE * _norm(gradient) + _TOLERANCE / 100 * whole
            off[name] = _norm(got - gradient) - allowed
        off = {name: excess for name, excess in off.items() if not excess <= 0}
        if not off:
            return ""
        other = self._witness.results(tensors, shaken=True)
        if "" in off and not off[""] <= _NOISE_MARGIN * abs(other.loss - right.loss):
            return f"its loss is {loss:.6g}, and PyTorch's {right.loss:.6g}"
        for name in filter(None, off):
            noise = (
                _norm(other.gradients[name] - right.gradients[name])
                if name in right.gradients
                else 0
            )
            if not off[name] <= _NOISE_MARGIN * noise:
                return f"the gradient of '{name}' is not PyTorch's"
        return ""
