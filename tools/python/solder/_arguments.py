"""From what callers pass to what the module takes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class ModelProto(Protocol):
    """An `onnx.ModelProto`, without the need to import it."""

    def SerializeToString(self) -> bytes: ...


_DLPACK_CUDA = 2

FilePath = str | os.PathLike[str]
Model = FilePath | bytes | ModelProto


def path_or_bytes(model: Model) -> FilePath | bytes:
    if isinstance(model, str | os.PathLike | bytes):
        return model
    if isinstance(model, ModelProto):
        return model.SerializeToString()
    raise TypeError(f"a model is a path, bytes or an onnx.ModelProto, not {type(model).__name__}")


def names(what: str, given: Sequence[str]) -> list[str]:
    if isinstance(given, str):
        raise TypeError(f"{what} is a list of names, not one string")
    return list(given)


def settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments, as the flags of those names would have them."""
    lists = given.keys() & {"params", "freeze", "passes", "option", "skip", "keep", "fp8_exclude"}
    rows = given.get("padding_row") or {}
    if not isinstance(rows, Mapping):
        raise TypeError("padding_row is a dict from a table's name to a row or None")
    paddings = given.get("pad") or {}
    if not isinstance(paddings, Mapping):
        raise TypeError("pad is a dict from an input's name to a number")
    return {
        **{key: x.item() if isinstance(x, np.generic) else x for key, x in given.items()},
        **{key: names(key, given[key]) for key in lists},
        "padding_row": [f"{name}={'none' if row is None else row}" for name, row in rows.items()],
        "pad": [f"{name}={float(value)}" for name, value in paddings.items()],
    }


def by_name(given: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"inputs are given in a dict by name, not as {type(given).__name__}")
    return given or {}


def array(name: str, value: Any) -> tuple[Any, bool]:
    """With whether it is bfloat16, which NumPy can hand over only as uint16."""
    if isinstance(value, np.ndarray | np.generic):
        is_bfloat16 = value.dtype.name == "bfloat16"
        if value.dtype.kind not in "fiub" and not is_bfloat16:
            raise TypeError(f"input '{name}' must hold numbers, but holds {value.dtype}")
        native = None if value.dtype.isnative else value.dtype.newbyteorder("=")
        dense = np.require(np.asarray(value, native), requirements=["C", "A"])
        return dense.view(np.uint16) if is_bfloat16 else dense, is_bfloat16
    if hasattr(value, "__dlpack__"):
        return value, False
    raise TypeError(f"input '{name}' must be a NumPy or DLPack array, not {type(value).__name__}")


def ready_on(stream: int, device_id: int, value: Any) -> Any:
    """If `value` is on that GPU, its capsule, for which its producer has made `stream` wait."""
    if not stream or tuple(value.__dlpack_device__()) != (_DLPACK_CUDA, device_id):
        return value
    if getattr(value, "requires_grad", False):
        value = value.detach()  # PyTorch exports no other.
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:  # A producer from before DLPack 1.0.
        return value.__dlpack__(stream=stream)
