"""From what callers pass to what the module takes."""

import os
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np


@runtime_checkable
class ModelProto(Protocol):
    """An `onnx.ModelProto`, without the need to import it."""

    def SerializeToString(self) -> bytes: ...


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


def array(name: str, value: Any) -> tuple[Any, bool]:
    """With whether it is bfloat16, which NumPy can hand over only as uint16."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.name == "bfloat16":
            return np.require(value, requirements="CA").view(np.uint16), True
        if value.dtype.kind not in "fiub":
            raise TypeError(f"input '{name}' must hold numbers, but holds {value.dtype}")
        return np.require(value, value.dtype.newbyteorder("="), "CA"), False
    if hasattr(value, "__dlpack__"):
        return value, False
    raise TypeError(f"input '{name}' must be a NumPy or DLPack array, not {type(value).__name__}")
