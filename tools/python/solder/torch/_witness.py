"""PyTorch's own results."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from .. import _core
from ._modes import WithoutDropout, switched_off
from ._objective import Objective, Tensors

_ROWS = 3  # That a check takes of a batch, so that it needs little time and memory.


@dataclass
class Results:
    loss: float
    gradients: dict[str, Any]  # Of the parameters that have one.
    buffers: dict[str, Any]  # Those that have changed.
    is_random: bool


def resized(tensors: Tensors, size_of: Callable[[int, int, int], int]) -> Tensors:
    """Cuts or repeats them, to the size that a tensor's index, an axis and its size give."""
    results = list(tensors)
    for index, tensor in enumerate(tensors):
        for axis, size in enumerate(tensor.shape):
            if (wanted := size_of(index, axis, size)) != size:
                places = torch.arange(wanted, device=tensor.device) % size
                results[index] = results[index].index_select(axis, places)
    return results


def rows_of(tensors: Tensors) -> int:
    return next((len(tensor) for tensor in tensors if tensor.dim()), 0)


def with_rows(tensors: Tensors, count: int) -> Tensors:
    rows = rows_of(tensors)
    return resized(tensors, lambda _, axis, size: count if (axis, size) == (0, rows) else size)


class Witness:
    """Runs the module with dropout off, and leaves no trace in it."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._module = objective, objective.module

    def accepts(self, tensors: Tensors) -> bool:
        try:
            return math.isfinite(self.loss(tensors))
        except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError):
            return False

    def head_of(self, tensors: Tensors) -> Tensors:
        """Their first few rows, if those make a batch."""
        head = with_rows(tensors, min(rows_of(tensors), _ROWS))
        return head if self.accepts(head) else tensors

    def loss(self, tensors: Tensors, weights: Mapping[str, Any] | None = None) -> float:
        with torch.no_grad():
            return float(self._run(tensors, {**self._buffers(), **(weights or {})})[0])

    def results(self, tensors: Tensors, *, shaken: bool = False) -> Results:
        """If `shaken`, with each parameter off by about one rounding."""
        trained = {name: x for name, x in self._module.named_parameters() if x.requires_grad}
        state = self._buffers()
        if shaken:
            state |= {name: _shaken(x) for name, x in self._module.named_parameters()}
            trained = {name: state[name] for name in trained}
        with torch.enable_grad():
            loss, is_random = self._run(tensors, state)
        if not loss.requires_grad:
            raise _core.Error("the loss depends on no parameter that requires a gradient")
        _refuse_own_gradients(loss, trained)
        gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        return Results(
            loss.item(),
            {name: g.cpu() for name, g in zip(trained, gradients, strict=True) if g is not None},
            {
                name: state[name]
                for name, old in self._module.named_buffers()
                if not torch.equal(state[name], old)
            },
            is_random,
        )

    def _buffers(self) -> dict[str, Any]:
        return {name: buffer.clone() for name, buffer in self._module.named_buffers()}

    def _run(self, tensors: Tensors, state: dict[str, Any]) -> tuple[Any, bool]:
        """`state` gets the buffers as they are afterwards. Also tells if it drew a number."""
        device = next(self._module.parameters()).device
        inputs = tuple(tensor.to(device, copy=True) for tensor in tensors)
        named = {Objective.PREFIX + name: tensor for name, tensor in state.items()}
        with self._apart(), WithoutDropout() as mode:
            seed = torch.get_rng_state()
            loss = torch.func.functional_call(self._objective, named, inputs)
            is_random = not torch.equal(seed, torch.get_rng_state())
        if mode.has_seen_hook:
            raise _core.Error("the module gives a tensor a hook, which an export cannot hold")
        state |= {name.removeprefix(Objective.PREFIX): x for name, x in named.items()}
        return loss, is_random

    @contextmanager
    def _apart(self) -> Iterator[None]:
        with (
            torch.random.fork_rng(devices=[]),
            switched_off(self._module, "gradient_checkpointing"),
        ):
            yield


def _refuse_own_gradients(loss: Any, parameters: Mapping[str, Any]) -> None:
    """No comparison would do: they may change nothing until some later step."""
    for name, parameter in parameters.items():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise _core.Error(f"'{name}' has a hook on its gradient, which an export cannot hold")
    pending: list[Any] = [loss.grad_fn]
    seen: set[Any] = {None}
    while pending:
        if (step := pending.pop()) in seen:
            continue
        seen.add(step)
        if isinstance(step, torch.autograd.function.BackwardCFunction):
            raise _core.Error(
                f"the module has a custom backward or a backward hook ({step.name()}), which an "
                "export cannot hold; write it with plain ops and detach()"
            )
        pending += [earlier for earlier, _ in step.next_functions]


def _shaken(parameter: Any) -> Any:
    if not parameter.is_floating_point():
        return parameter
    signs = torch.randint(2, parameter.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    factors = 1 + signs * torch.finfo(parameter.dtype).eps
    return (parameter.detach() * factors.to(parameter)).requires_grad_(parameter.requires_grad)
