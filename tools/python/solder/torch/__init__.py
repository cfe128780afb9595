"""Train a PyTorch module. Unlike the rest of Solder, this needs `torch` and `onnxscript`."""

from ._trainer import Trainer

__all__ = ["Trainer"]
