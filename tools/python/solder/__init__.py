"""Fuse ONNX graphs, forward and backward, check the result, and run it."""

from ._core import Error, version
from ._graphs import PassManager, Verdict, VerificationError, grad, optimize, verify
from ._judge import choose_onnxruntime
from ._predictor import Predictor
from ._trainer import Evaluation, Trainer

__all__ = [
    "Error",
    "Evaluation",
    "PassManager",
    "Predictor",
    "Trainer",
    "Verdict",
    "VerificationError",
    "grad",
    "optimize",
    "verify",
    "version",
]

choose_onnxruntime()
