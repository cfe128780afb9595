"""Training a module, and giving it its weights back."""

import gc
import inspect
import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from .. import _trainer
from .._arguments import FilePath
from .._core import Error
from .._job import Evaluation, Job
from ._examiner import Examiner
from ._export import Export
from ._modes import switched_off
from ._objective import Loss, Objective, Tensors
from ._witness import Witness, rows_of, with_rows

# Those of `solder.Trainer` that the module and the loader leave open.
_SETTINGS = inspect.signature(_trainer.Trainer).parameters.keys() - {
    *("model", "data", "loss", "loss_output", "labels", "ignore_index", "class_axis"),
    *("weights", "params", "freeze", "padding_row", "as_exported", "freeze_weights"),
    *("epochs", "batch_size", "shuffle", "pad", "eval_every", "output", "training_mode"),
}
_COUNTER = "num_batches_tracked"  # A batch norm's, which no loss depends on.


class Trainer(Job):
    """Trains the parameters of `module` that require a gradient, in the mode that it is in.

    A batch is a dict of keyword arguments or a tuple, like `example`. The module returns a loss or
    something with `.loss`, unless `loss` is a function of its output and the batch. Without
    `dynamic`, each batch has the example's sizes. The other settings are `solder.Trainer`'s.
    """

    def __init__(
        self,
        module: Any,
        example: Any,
        *,
        loss: Loss | None = None,
        dynamic: bool = True,
        **settings: Any,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"a module is a torch.nn.Module, not {type(module).__name__}")
        if unknown := sorted(settings.keys() - _SETTINGS):
            raise TypeError(f"solder.torch.Trainer has no setting '{unknown[0]}'")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise Error("the module has no parameter that requires a gradient")
        self._module, self._objective = module, Objective(module, example, loss)
        self._witness = Witness(self._objective)
        tensors = self._objective.tensors_in(example)
        if dynamic and rows_of(tensors) == 1 and self._witness.accepts(with_rows(tensors, 2)):
            tensors = with_rows(tensors, 2)  # An export takes a size of 1 for fixed.
        head = self._witness.head_of(tensors) if dynamic else tensors
        first = self._witness.results(head)
        if not math.isfinite(first.loss):
            raise Error(f"the example's loss is {first.loss} in PyTorch, so it shows nothing")
        trained, updated = list(first.gradients), first.buffers
        del first

        self._folder = TemporaryDirectory(prefix="solder-")
        export = self._exported(tensors, dynamic)
        stored_as = self._stored_names(trained, export)
        place = {
            key: settings[key] for key in ("device", "device_id", "threads") if settings.get(key)
        }
        self._examiner = Examiner(self._objective, export, stored_as, place)
        if dynamic:
            self._examiner.refuse_frozen_sizes(tensors)
        self._examiner.examine_example(head)

        params = list(stored_as.values())
        super().__init__(
            export.path,
            {name: x.cpu().contiguous() for name, x in self._named(head).items()},
            settings | {"params": params, "replaceable_weights": [*params, *updated]},
        )
        self._read_counters(updated)
        self._batches_counted = 0
        self._has_checked_evaluation = self._is_written_back = False
        self._condition = self._condition_now()

    def step(self, batch: Any) -> float:
        """Returns the batch's loss. With `accumulate`, so many calls make one update."""
        if self._condition != self._condition_now() or self._was_edited():
            raise Error(
                "the module's weights, mode or requires_grad have changed since it was exported; "
                "undo that, or make a new Trainer"
            )
        inputs = self._inputs(self._objective.tensors_in(batch))
        with self._working():
            return self._job.step_on(self._ready(inputs))

    def evaluate(self, batch: Any) -> Evaluation:
        """With the weights so far, in evaluation mode."""
        tensors = self._objective.tensors_in(batch)
        inputs = self._inputs(tensors)
        with self._working():
            evaluation = Evaluation(*self._job.evaluate(self._ready(inputs)))
        if not self._has_checked_evaluation:
            with switched_off(self._module, "training"):
                self._examiner.examine_evaluation(tensors, self._weights(), evaluation.loss)
            self._has_checked_evaluation = True
        return evaluation

    def write_back(self) -> None:
        """Puts the parameters and buffers so far into the module. Training can go on after it."""
        with torch.no_grad():
            for name, weight in self._weights().items():
                self._tensor(name).copy_(weight)
            for name, count in self._counters.items():
                self._tensor(name).add_(count * (self._job.batches_done() - self._batches_counted))
        self._batches_counted = self._job.batches_done()
        self._condition = self._condition[0], self._condition_now()[1]
        self._is_written_back = True

    def resume(self, path: FilePath) -> None:
        super().resume(path)
        self._is_written_back = False

    def _was_edited(self) -> bool:
        """Since `write_back`, and by way of `.data`, which leaves no other sign."""
        if self._is_written_back:
            weights = self._weights().items()
            if not all(torch.equal(self._tensor(name).cpu(), x) for name, x in weights):
                return True
        self._is_written_back = False
        return False

    def _exported(self, tensors: Tensors, dynamic: bool) -> Export:
        path = Path(self._folder.name, "module.onnx")
        inputs = [tensor.to(next(self._module.parameters()).device) for tensor in tensors]
        with torch.enable_grad(), switched_off(self._module, "gradient_checkpointing"):
            export = Export(self._objective, inputs, dynamic, path)
        gc.collect()  # The exporter's graphs are large, and full of cycles.
        return export

    def _stored_names(self, names: list[str], export: Export) -> dict[str, str]:
        """A tied parameter has several names, of which the export keeps one."""
        kept: dict[int, str] = {}
        for alias, parameter in self._module.named_parameters(remove_duplicate=False):
            if alias in export.weights:
                kept.setdefault(id(parameter), alias)
        for name in names:
            if id(self._tensor(name)) not in kept:
                raise Error(f"the export is not faithful to the module: it has lost '{name}'")
        return {name: kept[id(self._tensor(name))] for name in names}

    def _read_counters(self, updated: dict[str, Any]) -> None:
        """Solder keeps a batch norm's statistics. How far a batch moves its counter is known."""
        kept = {id(self._tensor(name)) for name in self._job.weight_names()}
        self._counters = {}
        for name, value in updated.items():
            if name.rpartition(".")[2] == _COUNTER:
                self._counters[name] = int(value - self._tensor(name))
            elif id(self._tensor(name)) not in kept:
                raise Error(f"the module updates its buffer '{name}', and the export does not")

    def _tensor(self, name: str) -> Any:
        owner, _, attribute = name.rpartition(".")
        return getattr(self._module.get_submodule(owner), attribute)

    def _weights(self) -> dict[str, Any]:
        with self._working():
            weights = self._job.trained_weights()
        own = {name: self._tensor(name) for name in weights}
        return {
            name: torch.from_numpy(weights[name]).view(x.dtype).reshape(x.shape)
            for name, x in own.items()
        }

    def _condition_now(self) -> tuple[list[bool], list[tuple[int, int]]]:
        """What the export has taken from the module: its flags, and its weights."""
        parameters = list(self._module.parameters())
        flags = [x.requires_grad for x in parameters] + [x.training for x in self._module.modules()]
        return flags, [(id(x), x._version) for x in (*parameters, *self._module.buffers())]

    def _named(self, tensors: Tensors) -> dict[str, Any]:
        return dict(zip(self._objective.names, tensors, strict=True))

    def _inputs(self, tensors: Tensors) -> dict[str, Any]:
        """A tensor on the trainer's GPU stays there."""
        self._examiner.examine_sizes(tensors)
        gpu = torch.device("cuda", self._device_id) if self._job.stream() else None
        return self._named([(x if x.device == gpu else x.cpu()).contiguous() for x in tensors])
