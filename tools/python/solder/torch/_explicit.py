"""Spelling out, while a module is exported, what the exporter would lose or change."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

_IGNORED = -100


def _dense(tensor: Any) -> Any:
    """The exporter's steps disagree on the strides of attention's result."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """A query that sees no key, as padding on the left does, gives zeros."""
    if attn_mask is None:
        result = functional.scaled_dot_product_attention(query, key, value, None, *args, **kwargs)
        return _dense(result)
    is_added = attn_mask.is_floating_point()
    sees = (attn_mask > -torch.inf if is_added else attn_mask).any(-1, keepdim=True)
    mask = torch.where(sees, attn_mask, 0) if is_added else attn_mask
    result = functional.scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    return _dense(result) * sees.to(result.dtype)


def _channel_dropout(places: int, input: Any, p: float, training: bool, inplace: bool) -> Any:
    channels = input.shape[: max(input.dim() - places, 2 if places == 2 else 1)]
    kept = input.new_ones(*channels, *[1] * (input.dim() - len(channels)))
    factors = functional.dropout(kept, p, training)
    return input.mul_(factors) if inplace else input * factors


def _log_sigmoid(input: Any) -> Any:
    return -functional.softplus(-input)


def _reduced(losses: Any, weight: Any, reduction: str, **legacy: bool | None) -> Any:
    if any(flag is not None for flag in legacy.values()):
        raise ValueError("size_average and reduce are deprecated; give reduction")
    losses = losses if weight is None else losses * weight
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def _binary_cross_entropy(input: Any, target: Any, **rest: Any) -> Any:
    """PyTorch bounds its slope, which is not that of its value where `input` is 0 or 1."""
    p = input.detach()
    slope = (p - target.detach()) / (p * (1 - p)).clamp(min=1e-12)
    value = functional.binary_cross_entropy(p, target, reduction="none")
    return _reduced(value + (input - p) * slope, **rest)


def _binary_cross_entropy_with_logits(input: Any, target: Any, pos_weight: Any, **rest: Any) -> Any:
    gain = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    return _reduced((1 - target) * input - gain * _log_sigmoid(input), **rest)


def _cross_entropy(target: Any, ignore_index: Any, **rest: Any) -> Any:
    """The index may be a size, as in question answering, and ONNX takes only a constant."""
    if isinstance(ignore_index, torch.SymInt):
        target, ignore_index = target.masked_fill(target == ignore_index, _IGNORED), _IGNORED
    return functional.cross_entropy(target=target, ignore_index=ignore_index, **rest)


_SPELLINGS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.dropout1d: partial(_channel_dropout, 1),
    functional.dropout2d: partial(_channel_dropout, 2),
    functional.dropout3d: partial(_channel_dropout, 3),
    functional.logsigmoid: _log_sigmoid,
    functional.binary_cross_entropy: _binary_cross_entropy,
    functional.binary_cross_entropy_with_logits: _binary_cross_entropy_with_logits,
    functional.cross_entropy: _cross_entropy,
}


class Explicit(TorchFunctionMode):  # type: ignore[misc]  # The linters have no PyTorch.
    """Uses those spellings, and detaches what is computed under `no_grad`."""

    def __torch_function__(
        self, call: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if call is functional.multi_head_attention_forward:
            with self:  # Its attention is within.
                return redispatch_function(call, types, args, kwargs)
        if call in _SPELLINGS and inspect.isfunction(call):
            given = inspect.signature(call).bind(*args, **kwargs)
            given.apply_defaults()
            result = _SPELLINGS[call](**given.arguments)
        else:
            result = _SPELLINGS.get(call, call)(*args, **kwargs)
        if torch.is_grad_enabled():
            return result
        if type(result) in (tuple, list):
            return type(result)(_detached(x, args) for x in result)
        return _detached(result, args)


def _detached(result: Any, args: Any) -> Any:
    """One that was changed in place stays itself."""
    is_new = isinstance(result, torch.Tensor) and not any(result is x for x in args)
    return result.detach() if is_new and result.is_floating_point() else result
