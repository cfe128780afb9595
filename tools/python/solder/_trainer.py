"""Training a model."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import FilePath, Model, array, by_name, names
from ._graphs import _load, _result


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None  # If the loss is a cross-entropy.


def _arrays(data: Mapping[str, Any]) -> dict[str, tuple[Any, bool]]:
    return {name: array(name, value) for name, value in by_name(data).items()}


class Trainer:
    """Trains on arrays whose first axis is the examples. The settings are `solder train`'s flags.

    The arrays are read in place, so they may be memory-mapped. Under `mpirun`, each process makes
    the same calls, and only the one whose `rank` is 0 writes files.
    """

    def __init__(
        self,
        model: Model,
        data: Mapping[str, Any],
        *,
        loss: str | None = None,
        loss_output: str | None = None,
        labels: str | None = None,
        ignore_index: int | None = None,
        class_axis: int | None = None,
        params: Sequence[str] = (),
        freeze: Sequence[str] = (),
        optimizer: str | None = None,
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        warmup: int = 0,
        decay: str = "none",
        decay_steps: int | None = None,
        batch_size: int | None = None,
        accumulate: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        precision: str = "fp32",
        device: str = "cpu",
        device_id: int = 0,
        threads: int | None = None,
    ) -> None:
        settings = dict(locals(), params=names("params", params), freeze=names("freeze", freeze))
        self._model, self._data = model, _arrays(data)
        self._trainer = _core.create_trainer(_load(model), self._data, settings)
        self._lock = threading.Lock()
        self.rank = _core.rank()
        self.parameters = self._trainer.parameters()
        self.notes = self._trainer.notes()  # What to know of how this model trains.
        self.steps_per_epoch = self._trainer.steps_per_epoch()

    @property
    def steps_done(self) -> int:
        return self._trainer.steps_done()

    def step(self) -> float:
        """Returns the loss before the update. Raises `Error` if it is not finite."""
        with self._lock:
            return self._trainer.step()

    def next_rows(self) -> list[int]:
        """The rows of the data that the next step takes."""
        with self._lock:
            return self._trainer.next_rows()

    def evaluate(self, data: Mapping[str, Any]) -> Evaluation:
        """With the weights so far, in evaluation mode."""
        with self._lock:
            return Evaluation(*self._trainer.evaluate(_arrays(data)))

    def export(self, output: FilePath | None = None, *, eval_mode: bool = False) -> Any:
        """The model that was given, with the weights so far. `eval_mode` turns its dropout off."""
        if output is not None and self.rank != 0:
            return None
        with self._lock:
            graph = self._trainer.trained_model()
        if eval_mode:
            _core.set_evaluation_mode(graph)
        return _result(graph, self._model, output)

    def save_checkpoint(self, path: FilePath) -> None:
        with self._lock:
            if self.rank == 0:
                self._trainer.save_checkpoint(path)

    def resume(self, path: FilePath) -> None:
        with self._lock:
            self._trainer.resume(path)
