"""One op at a time, beside ONNX Runtime on the CPU."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from arena import Contest, print_table

Sizes = tuple[int, ...]
X: dict[str, Sizes] = {"x": (1024, 2048)}
IMAGE: dict[str, Sizes] = {"x": (2, 32, 112, 112)}
UNARY = (
    "Exp Erf Sigmoid Sqrt Log Floor Ceil Round Cos Cosh Tanh Sin Sinh Acos Asin Atan Softmax Relu"
)
PADDED = "Conv<pads = [1, 1, 1, 1]"
# Nodes, inputs, and the weights among them.
CASES: dict[str, tuple[str, dict[str, Sizes], dict[str, Sizes]]] = {
    **{op.lower(): (f"y = {op}(x)", X, {}) for op in UNARY.split()},
    "scale": ("y = Mul(x, k)", X, {"k": ()}),
    "relu6": ("y = Clip(x, zero, six)", X, {}),
    "add": ("y = Add(x, z)", X | {"z": X["x"]}, {}),
    "multiply": ("y = Mul(x, z)", X | {"z": X["x"]}, {}),
    "dropout": ("y = Dropout(x, tenth, on)", X, {}),
    "matmul": ("y = MatMul(x, z)", {"x": (1024, 1024), "z": (1024, 1024)}, {}),
    "conv 3x3, 512": (f"y = {PADDED}>(x, w)", {"x": (2, 512, 7, 7)}, {"w": (512, 512, 3, 3)}),
    "conv 7x7, 64": (
        "y = Conv<pads = [3, 3, 3, 3], strides = [2, 2]>(x, w)",
        {"x": (1, 3, 224, 224)},
        {"w": (64, 3, 7, 7)},
    ),
    "conv 3x3, 32": (f"y = {PADDED}>(x, w)", IMAGE, {"w": (32, 32, 3, 3)}),
    "conv depthwise": (f"y = {PADDED}, group = 32>(x, w)", IMAGE, {"w": (32, 1, 3, 3)}),
    "max pool": (
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
        {"x": (2, 64, 112, 112)},
        {},
    ),
    "batch norm": ("y = BatchNormalization(x, s, s, s, s)", IMAGE, {"s": (32,)}),
    "slice": ("y = Slice(x, ones, ends, axes)", {"x": (2, 32, 113, 113)}, {}),
}
CONSTANTS = """float zero = {0}, float six = {6}, float tenth = {0.1}, bool on = {1},
    int64[2] ones = {1, 1}, int64[2] ends = {113, 113}, int64[2] axes = {2, 3}"""


def uniform(sizes: Sizes) -> Any:
    return np.random.default_rng(len(sizes)).uniform(0.01, 1, sizes).astype("f")


def write(name: str, folder: Path) -> Path:
    nodes, inputs, weights = CASES[name]
    declared = ", ".join(f"float{list(sizes)} {key}" for key, sizes in inputs.items())
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} g ({declared}) => (y) <{CONSTANTS}> {{ {nodes} }}")
    for key, sizes in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(uniform(sizes), key))
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx")
    np.savez(folder / "inputs.npz", **{key: uniform(sizes) for key, sizes in inputs.items()})
    return folder / "model.onnx"


def run(folder: Path, threads: int, device: str) -> None:
    rows, ratios = [], []
    for name in CASES:
        with Contest(folder, threads, device) as contest:
            for kind in ("fused", "ort"):
                contest.add(kind, kind, write(name, folder))
            if name != "dropout":
                contest.check(contest.result("ort"))
            contest.run(warmup=10, rounds=6, steps=15)
            ours, theirs = (contestant.median for contestant in contest.contestants.values())
        ratios.append(theirs / ours)
        rows.append([name, f"{ours:.3g}", f"{theirs:.3g}", f"{ratios[-1]:.2f}"])
    rows.append(["Geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}"])
    print_table(["Op", "Solder, ms", "ONNX Runtime, ms", "Ratio"], rows)
