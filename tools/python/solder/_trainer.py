"""Training a model."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ._arguments import FilePath, Model
from ._graphs import _result
from ._job import Evaluation, Job, arrays_of


class Trainer(Job):
    """Trains on arrays whose first axis is the examples. The settings are `solder train`'s flags.

    One that is None is not given: it is the checkpoint's after resuming, and otherwise the flag's
    default. The arrays are read in place, so they may be memory-mapped. A list in place of an
    array has examples of uneven length. Under `mpirun`, each process makes
    the same calls, and only the one whose `rank` is 0 writes files.
    """

    def __init__(
        self,
        model: Model,
        data: Mapping[str, Any],
        *,
        weights: FilePath | None = None,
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
        pad: Mapping[str, float] | None = None,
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
        shard_optimizer: bool | None = None,
        recompute: bool | None = None,
        memory_limit: int | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__(model, data, locals())
        self._model = model
        self.losses: list[float] = []  # Of each step that `fit` has taken.
        self.evaluations: dict[int, Evaluation] = {}  # Of `fit`, by the steps done.

    @property
    def notes(self) -> list[str]:
        """What to know of how this model trains."""
        return self._job.notes()

    @property
    def steps_per_epoch(self) -> int:
        return self._job.steps_per_epoch()

    def step(self, batch: Mapping[str, Any] | None = None) -> float:
        """Trains on `batch`, of any sizes, or else on the next rows of the data.

        Returns the loss before the update. Raises `Error` if the run has diverged.
        """
        with self._working():
            return self._job.step() if batch is None else self._job.step_on(self._ready(batch))

    def fit(self, held_out: Mapping[str, Any] | None = None) -> list[float]:
        """Trains up to `steps` or `epochs`, writes `output` and `checkpoint`, and gives the losses.

        On Ctrl-C or SIGTERM it saves a checkpoint, and raises `KeyboardInterrupt`.
        """
        with self._working():
            try:
                is_done = self._job.run(None if held_out is None else arrays_of(held_out))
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
            return Evaluation(*self._job.evaluate(self._ready(data)))

    def export(self, output: FilePath | None = None, *, eval_mode: bool | None = None) -> Any:
        """The model that was given, with the weights so far, and by default in evaluation mode.

        A `.safetensors` file gets only what was trained, as the module has it.
        """
        if output is not None and self.rank != 0:
            return None
        self._refuse_checkpoint(output)
        with self._working():
            if output is not None and os.fspath(output).lower().endswith(".safetensors"):
                return self._job.save_weights(output)
            graph = self._job.trained_model(None if eval_mode is None else not eval_mode)
        return _result(graph, self._model, output)
