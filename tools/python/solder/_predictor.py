"""Running a model."""

import copy
import importlib
import threading
from collections.abc import Container, Mapping, Sequence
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


def _refuse_both(bound: Container[str], carried: Mapping[str, str]) -> None:
    for name in carried.values():
        if name in bound:
            raise _core.Error(f"input '{name}' cannot be both bound and carried")


def _target(name: str, value: Any) -> tuple[Any, bool]:
    if isinstance(value, np.ndarray):
        if not (value.flags.carray and value.dtype.isnative):
            raise ValueError(f"the array for output '{name}' must be dense and writeable")
    elif not hasattr(value, "__dlpack__"):
        raise TypeError(f"output '{name}' needs a NumPy or DLPack array")
    return array(name, value)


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
        self._carried: dict[str, str] = {}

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
        _refuse_both({name}, self._carried)
        self._bound[name] = value

    def carry(self, inputs_by_output: Mapping[str, str]) -> None:
        """Makes each of these outputs that input of the next run. Giving the input starts again."""
        pairs = dict(by_name(inputs_by_output))
        _refuse_both(self._bound, pairs)
        with self._lock:
            self._core.carry(pairs)
            self._carried.update(pairs)

    def read(self, name: str) -> NDArray[Any]:
        """A copy of an output of the last run. One that is carried goes by its input's name too."""
        with self._lock:
            is_input = name in self._carried.values() and name not in self._carried
            return _read(self._core.input(name) if is_input else self._core.output(name))

    def run(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        copy: bool = True,
    ) -> dict[str, Any]:
        """A dense array on the predictor's device is read in place.

        The outputs are new NumPy arrays, but for those that are written to an array in `out`.
        Without `copy` they are the predictor's own memory, which holds them until its next run.
        """
        arrays = {
            name: array(name, value) for name, value in {**self._bound, **by_name(inputs)}.items()
        }
        targets = {name: _target(name, value) for name, value in by_name(out).items()}
        with self._lock:
            handles = [self._core.input(name) for name in arrays]
            try:
                for handle, (value, is_bfloat16) in zip(handles, arrays.values(), strict=True):
                    handle.set(self._ready(value), is_bfloat16, self._is_gpu)
                self._core.run(
                    {name: (self._ready(x), flag) for name, (x, flag) in targets.items()}
                )
            finally:
                for handle in handles:
                    handle.reset()
            take = _read if copy else self._view
            others = [name for name in self.output_names if name not in targets]
            return {**{name: take(self._core.output(name)) for name in others}, **by_name(out)}

    def _ready(self, value: Any) -> Any:
        return ready_on(self._core.stream(), self._device_id, value)

    def _view(self, handle: _core.Handle) -> Any:
        return handle.dlpack_view() if self._is_gpu else handle.numpy_view().view(_dtype(handle))

    def clone(self) -> "Predictor":
        """Another predictor with the same weights, and nothing bound or carried."""
        other = copy.copy(self)
        other._start(self._core.clone())
        return other
