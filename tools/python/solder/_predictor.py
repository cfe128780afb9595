"""Running a model."""

import copy
import importlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arguments import Model, array, by_name, names, path_or_bytes, ready_on

Description = tuple[np.dtype[Any], tuple[int | None, ...] | None]


def _dtype(handle: _core.Handle) -> np.dtype[Any]:
    name = handle.dtype()
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # It teaches NumPy the name.
    return np.dtype("float32" if name == "float" else name)


def _describe(handle: _core.Handle) -> Description:
    try:
        return _dtype(handle), tuple(None if size < 0 else size for size in handle.shape())
    except _core.Error:
        return _dtype(handle), None


def _read(handle: _core.Handle) -> NDArray[Any]:
    result: NDArray[Any] = np.empty(handle.shape(), _dtype(handle))
    handle.read(result.reshape(-1).view(np.uint8))
    return result


class Predictor:
    """Threads that share one take turns. To run side by side, give each a `clone()`."""

    def __init__(
        self,
        model: Model,
        *,
        device: str = "cpu",
        device_id: int = 0,
        threads: int = 0,
        precision: str = "fp32",
        optimize: bool = True,
        skip: Sequence[str] = (),
        input_sizes: Mapping[str, Sequence[int | None]] | None = None,
        memory_limit_bytes: int = 0,
    ) -> None:
        source = path_or_bytes(model)
        path, data = ("", source) if isinstance(source, bytes) else (source, b"")
        passes = (precision, optimize, names("skip", skip))
        sizes = {
            name: [-1 if size is None else size for size in shape]
            for name, shape in by_name(input_sizes).items()
        }
        self._start(
            _core.create_predictor(
                path, data, device, device_id, threads, *passes, sizes, memory_limit_bytes
            )
        )
        self._is_gpu, self._device_id = device == "cuda", device_id

    def _start(self, core: _core.Predictor) -> None:
        self._core = core
        self._lock = threading.Lock()
        self._bound: dict[str, Any] = {}

    @property
    def inputs(self) -> dict[str, Description]:
        """The type and shape of each that has no default, with None for what is dynamic."""
        with self._lock:
            return {name: _describe(self._core.input(name)) for name in self._core.input_names()}

    @property
    def output_names(self) -> list[str]:
        return self._core.output_names()

    def bind(self, name: str, value: Any) -> None:
        """Makes each run that is not given that input read it from `value`, as it is by then."""
        self._core.input(name)
        array(name, value)
        self._bound[name] = value

    def run(self, inputs: Mapping[str, Any] | None = None) -> dict[str, NDArray[Any]]:
        """A dense array on the predictor's device is read in place. The outputs are new arrays."""
        arrays = {
            name: array(name, value) for name, value in {**self._bound, **by_name(inputs)}.items()
        }
        with self._lock:
            handles = [self._core.input(name) for name in arrays]
            try:
                for handle, (value, is_bfloat16) in zip(handles, arrays.values(), strict=True):
                    ready = ready_on(self._core.stream(), self._device_id, value)
                    handle.set(ready, is_bfloat16, self._is_gpu)
                self._core.run()
            finally:
                for handle in handles:
                    handle.reset()
            return {name: _read(self._core.output(name)) for name in self.output_names}

    def clone(self) -> "Predictor":
        """Another predictor with the same weights, and no bound inputs."""
        other = copy.copy(self)
        other._start(self._core.clone())
        return other
