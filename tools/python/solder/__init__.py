"""Fuse ONNX graphs, forward and backward, check the result, and run it."""

from ._core import Error, version
from ._graphs import PassManager, Verdict, VerificationError, grad, optimize, verify
from ._job import Evaluation
from ._judge import choose_onnxruntime
from ._plan import Launch, Plan, plan
from ._predictor import Predictor
from ._trainer import Trainer

__all__ = [
    "Error",
    "Evaluation",
    "Launch",
    "PassManager",
    "Plan",
    "Predictor",
    "Trainer",
    "Verdict",
    "VerificationError",
    "grad",
    "optimize",
    "plan",
    "verify",
    "version",
]

choose_onnxruntime()
