"""Training a model."""

import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import FilePath, Model, array, by_name, settings
from ._graphs import _result, load


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None  # If the loss is a cross-entropy.


def _arrays(data: Mapping[str, Any]) -> dict[str, tuple[Any, bool]]:
    return {name: array(name, value) for name, value in by_name(data).items()}


class Trainer:
    """Trains on arrays whose first axis is the examples. The settings are `solder train`'s flags.

    One that is None is not given: it is the checkpoint's after resuming, and otherwise the flag's
    default. The arrays are read in place, so they may be memory-mapped. Under `mpirun`, each
    process makes the same calls, and only the one whose `rank` is 0 writes files.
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
        padding_row: Mapping[str, int | None] | None = None,
        as_exported: bool | None = None,
        optimizer: str | None = None,
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        warmup: int | None = None,
        decay: str | None = None,
        decay_steps: int | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        accumulate: int | None = None,
        split_statistics: bool | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        eval_every: int | None = None,
        checkpoint: FilePath | None = None,
        checkpoint_every: int | None = None,
        resume: FilePath | None = None,
        output: FilePath | None = None,
        training_mode: bool | None = None,
        optimize: bool | None = None,
        passes: Sequence[str] = (),
        option: Sequence[str] = (),
        skip: Sequence[str] = (),
        keep: Sequence[str] = (),
        rules: FilePath | None = None,
        freeze_weights: bool | None = None,
        precision: str | None = None,
        fp8_window: int | None = None,
        fp8_margin: int | None = None,
        fp8_power_of_two: bool | None = None,
        fp8_exclude: Sequence[str] = (),
        fp8_master: str | None = None,
        device: str | None = None,
        device_id: int = 0,
        tf32: bool | None = None,
        tune: bool | None = None,
        threads: int | None = None,
    ) -> None:
        given = settings(locals())
        self._model, self._data = model, _arrays(data)
        self._checkpoints = [path for path in (checkpoint, resume) if path is not None]
        self._refuse_checkpoint(output)
        self._job = _core.create_job(load(model), self._data, given)
        self._lock = threading.Lock()
        self.rank = _core.rank()
        self.losses: list[float] = []  # Of each step that `fit` has taken.
        self.evaluations: dict[int, Evaluation] = {}  # Of `fit`, by the steps done.

    @property
    def parameters(self) -> list[str]:
        return self._job.parameters()

    @property
    def notes(self) -> list[str]:
        """What to know of how this model trains."""
        return self._job.notes()

    @property
    def steps_per_epoch(self) -> int:
        return self._job.steps_per_epoch()

    @property
    def steps_done(self) -> int:
        return self._job.steps_done()

    def step(self) -> float:
        """Returns the loss before the update. Raises `Error` if it is not finite."""
        with self._working():
            return self._job.step()

    def fit(self, held_out: Mapping[str, Any] | None = None) -> list[float]:
        """Trains up to `steps` or `epochs`, writes `output` and `checkpoint`, and gives the losses.

        On Ctrl-C or SIGTERM it saves a checkpoint, and raises `KeyboardInterrupt`.
        """
        with self._working():
            try:
                is_done = self._job.run(None if held_out is None else _arrays(held_out))
            finally:
                self.losses += self._job.take_losses()
                for step, loss, accuracy in self._job.take_evaluations():
                    self.evaluations[step] = Evaluation(loss, accuracy)
        if not is_done:
            saved = self._job.last_checkpoint()
            raise KeyboardInterrupt(f"go on with resume={os.fspath(saved[0])!r}" if saved else "")
        return self.losses

    def next_rows(self) -> list[int]:
        """The rows of the data that the next step takes."""
        with self._working():
            return self._job.next_rows()

    def evaluate(self, data: Mapping[str, Any]) -> Evaluation:
        """With the weights so far, in evaluation mode."""
        with self._working():
            return Evaluation(*self._job.evaluate(_arrays(data)))

    def export(self, output: FilePath | None = None, *, eval_mode: bool | None = None) -> Any:
        """The model that was given, with the weights so far, and by default in evaluation mode."""
        if output is not None and self.rank != 0:
            return None
        self._refuse_checkpoint(output)
        with self._working():
            graph = self._job.trained_model(None if eval_mode is None else not eval_mode)
        return _result(graph, self._model, output)

    def save_checkpoint(self, path: FilePath) -> None:
        """Raises `Error` if the file is there, and is not this trainer's own."""
        with self._working():
            self._job.save_checkpoint(path)
        self._checkpoints.append(path)

    def resume(self, path: FilePath) -> None:
        """Each setting that this trainer was not given becomes the checkpoint's."""
        with self._working():
            self._job.resume(path)
        self._checkpoints.append(path)

    def _refuse_checkpoint(self, output: FilePath | None) -> None:
        own = {os.path.realpath(path) for path in self._checkpoints}
        if output is not None and os.path.realpath(output) in own:
            raise _core.Error(f"cannot write {os.fspath(output)}: it is this trainer's checkpoint")

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                for text in self._job.take_warnings():
                    warnings.warn(text, stacklevel=4)
