"""Running a module with a part of what it does switched off."""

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
    """It also notes whether a tensor is given a hook."""

    has_seen_hook = False

    def __torch_function__(
        self, call: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        self.has_seen_hook |= call is torch.Tensor.register_hook
        if call in _RATIOS:
            place, name = _RATIOS[call]
            if place < len(args):
                args[place] = 0.0
            else:
                kwargs[name] = 0.0
        return call(*args, **kwargs)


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
