"""Train a PyTorch module. This needs `torch` and `onnxscript`, which the rest of Solder does not."""

from ._trainer import Trainer

__all__ = ["Trainer"]
