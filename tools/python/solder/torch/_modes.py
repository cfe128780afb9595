"""Ways to run a module that change single calls of PyTorch's."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CHANNEL_DROPOUTS = (functional.dropout1d, functional.dropout2d, functional.dropout3d)
# The place and the name of each one's ratio.
_RATIOS = {
    **dict.fromkeys((functional.dropout, torch.dropout, *_CHANNEL_DROPOUTS), (1, "p")),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


class WithoutDropout(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, call: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if call in _RATIOS:
            place, name = _RATIOS[call]
            if place < len(args):
                args[place] = 0.0
            else:
                kwargs[name] = 0.0
        return call(*args, **kwargs)


class Explicit(TorchFunctionMode):  # type: ignore[misc]
    """Spells out what an export would lose: `no_grad`, and dropout of whole channels."""

    def __torch_function__(
        self, call: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if call in _CHANNEL_DROPOUTS:
            given = inspect.signature(call).bind(*args, **(kwargs or {}))
            given.apply_defaults()
            x, ratio, is_training, _ = given.args
            places = _CHANNEL_DROPOUTS.index(call) + 1
            channels = x.shape[: max(x.dim() - places, 2 if places == 2 else 1)]
            kept = x.new_ones(*channels, *[1] * (x.dim() - len(channels)))
            return x * functional.dropout(kept, ratio, is_training)
        result = call(*args, **(kwargs or {}))
        if torch.is_grad_enabled():
            return result
        if type(result) in (tuple, list):
            return type(result)(_detached(x, args) for x in result)
        return _detached(result, args)


def _detached(result: Any, args: Any) -> Any:
    """One that was changed in place stays itself."""
    is_new = isinstance(result, torch.Tensor) and not any(result is x for x in args)
    return result.detach() if is_new and result.is_floating_point() else result


@contextmanager
def switched_off(module: Any, flag: str) -> Iterator[None]:
    """Clears that attribute in the module and all within it, for a while."""
    parts = [part for part in module.modules() if vars(part).get(flag) is True]
    try:
        for part in parts:
            setattr(part, flag, False)
        yield
    finally:
        for part in parts:
            setattr(part, flag, True)
