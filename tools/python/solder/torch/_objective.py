"""A module and its batches, as a function from some tensors to a loss."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._core import Error

Tensors = list[Any]
Loss = Callable[[Any, Any], Any]


def _entries(batch: Any) -> dict[Any, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, tuple | list):
        return dict(enumerate(batch))
    if isinstance(batch, torch.Tensor):
        return {0: batch}
    raise TypeError(f"a batch is a dict or a tuple, not {type(batch).__name__}")


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _holds_array(value: Any) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(_holds_array, _entries(value).values()))
    return _is_array(value)


class Objective(torch.nn.Module):  # type: ignore[misc]  # The linters have no PyTorch.
    PREFIX = "module."  # Of the names of the module's tensors here.

    def __init__(self, module: Any, example: Any, loss: Loss | None) -> None:
        super().__init__()
        self.module = module
        self._loss = (loss,)  # A loss that is a module keeps its weights out of the state.
        self._has_keywords = isinstance(example, Mapping)
        self._pack = getattr(type(example), "_make", tuple)  # A named tuple stays one.
        entries = _entries(example)
        self._keys = [key for key, value in entries.items() if _is_array(value)]
        self._fixed = {key: None if _is_array(value) else value for key, value in entries.items()}
        for key, value in self._fixed.items():
            if _holds_array(value):
                raise TypeError(f"batch[{key!r}] holds tensors; give each as an entry of its own")
        if not self._keys:
            raise TypeError("the example has no tensor")
        if isinstance(loss, torch.nn.Module) and any(x.requires_grad for x in loss.parameters()):
            raise Error("the loss has parameters of its own; make it a part of the module")
        self.names = [f"batch[{key!r}]" for key in self._keys]
        self._arguments = self._taken_by(module.forward) if loss else list(entries)

    def tensors_in(self, batch: Any) -> Tensors:
        """Raises `Error` if the batch differs from the example in more than those."""
        entries = _entries(batch)
        if entries.keys() != self._fixed.keys():
            raise Error(f"the batch has {list(entries)}, but the example had {list(self._fixed)}")
        for key, value in entries.items():
            if _is_array(value) != (key in self._keys):
                raise Error(f"batch[{key!r}] is a tensor in only one of the batch and the example")
            if not _is_array(value) and value != self._fixed[key]:
                raise Error(f"batch[{key!r}] is no tensor, so it must stay as in the example")
        return [torch.as_tensor(entries[key]).detach() for key in self._keys]

    def forward(self, *tensors: Any) -> Any:
        entries = self._fixed | dict(zip(self._keys, tensors, strict=True))
        batch: Any = entries if self._has_keywords else self._pack(entries.values())
        if self._has_keywords:
            output = self.module(**{key: entries[key] for key in self._arguments})
        else:
            output = self.module(*(entries[key] for key in self._arguments))
        [function] = self._loss
        if function:
            loss = function(output, batch)
        else:
            loss = output.get("loss") if isinstance(output, Mapping) else output
            loss = getattr(loss, "loss", loss)
        if not (isinstance(loss, torch.Tensor) and loss.is_floating_point() and loss.numel() == 1):
            raise Error(
                "loss= must return a scalar tensor"
                if function
                else "the module returns no scalar loss; put the labels in the batch, or give loss="
            )
        return loss.reshape(())

    def _taken_by(self, forward: Callable[..., Any]) -> Sequence[Any]:
        """The entries that `forward` has a place for. The rest are for the loss alone."""
        places = inspect.signature(forward).parameters
        kinds = [place.kind for place in places.values()]
        keys = list(self._fixed)
        if self._has_keywords:
            takes_all = inspect.Parameter.VAR_KEYWORD in kinds
            return [key for key in keys if takes_all or key in places]
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            return keys
        return keys[: sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)]
