"""What the trainers share."""

import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _core
from ._arguments import FilePath, Model, array, by_name, ready_on, settings
from ._graphs import load

Arrays = dict[str, tuple[Any, bool]]


@dataclass(frozen=True)
class Evaluation:
    loss: float
    accuracy: float | None  # If the loss is a cross-entropy.


def arrays_of(data: Mapping[str, Any]) -> Arrays:
    """A list holds one example after another, of any lengths."""
    flat = dict(by_name(data))
    for name, value in data.items():
        if not isinstance(value, list):
            continue
        examples = [np.asarray(example) for example in value]
        if len({example.shape for example in examples}) < 2:
            flat[name] = np.array(examples)
        elif len({(example.ndim, example.shape[1:]) for example in examples}) > 1:
            raise TypeError(f"the examples of '{name}' may differ only along their first axis")
        else:
            flat[name] = np.concatenate([example for example in examples if len(example)])
            flat[f"{name}.lengths"] = np.array([len(example) for example in examples])
    return {name: array(name, value) for name, value in flat.items()}


class Job:
    def __init__(self, model: Model, data: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        self._data = arrays_of(data)  # The job reads it in place.
        self._checkpoints = [given[key] for key in ("checkpoint", "resume") if given.get(key)]
        self._refuse_checkpoint(given.get("output"))
        self._job = _core.create_job(load(model), self._data, settings(given))
        self._device_id = given.get("device_id", 0)
        self._lock = threading.Lock()
        self.rank = _core.rank()

    @property
    def parameters(self) -> list[str]:
        return self._job.parameters()

    @property
    def steps_done(self) -> int:
        return self._job.steps_done()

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

    def _ready(self, data: Mapping[str, Any]) -> Arrays:
        """With each that is on the job's GPU written by the time that its stream reads it."""
        return {
            name: (ready_on(self._job.stream(), self._device_id, value), is_bfloat16)
            for name, (value, is_bfloat16) in arrays_of(data).items()
        }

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
