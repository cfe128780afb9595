"""Products of bytes and the ops around them, against exact sums and ONNX Runtime."""

from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import assert_close, run_onnxruntime, run_solder, solder, solder_json
from test_op_sweeps import Sweep

BYTES = (np.uint8, np.int8)


def codes(sweep, dtype, *shape, bound=256):
    limits = np.iinfo(dtype)
    least, most = max(limits.min, -bound), min(limits.max, bound)
    return np.asarray(sweep.random.integers(least, most, shape, dtype, endpoint=True))


def scales(sweep, *shape, about=0.01):
    return np.asarray(sweep.random.uniform(about, 2 * about, shape), "f")


def assert_equal(sweep, actual, expected):
    assert expected
    for name, right in expected.items():
        np.testing.assert_array_equal(actual[name], right, sweep.labels[name], strict=True)


# Before VNNI, oneDNN adds pairs of products in 16 bits.
@pytest.mark.parametrize(("device", "isa"), [("reference", "ALL"), ("cpu", "ALL"), ("cpu", "AVX2")])
def test_integer_products_are_exact(device, isa, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", isa)
    sweep, expected = Sweep(17), {}
    shapes = [((1, 7), 3), ((2, 35, 33), 401), ((3, 1100), 65), ((0, 4), 2), ((5,), 2)]
    for left, right, (rows, columns), kind in product(BYTES, BYTES, shapes, range(4)):
        a, b = codes(sweep, left, *rows), codes(sweep, right, rows[-1], columns)
        za, zb = codes(sweep, left), codes(sweep, right, *[columns][: kind % 2])
        if kind == 2:
            a[:], b[:], za[...], zb[...] = np.iinfo(left).max, np.iinfo(right).min, 0, 0
        zeros = () if kind == 2 else (sweep.given(za), zb)
        (y,) = sweep.case(
            "MatMulInteger", sweep.given(a), sweep.given(b) if kind == 3 else b, *zeros
        )
        expected[y] = (a.astype(np.int32) - za) @ (b.astype(np.int32) - zb)
    assert_equal(sweep, run_solder(sweep.save(), sweep.inputs, "--device", device), expected)


def test_a_zero_point_may_go_by_row_and_by_batch():
    sweep = Sweep(17)
    a, b = codes(sweep, np.uint8, 2, 3, 3), codes(sweep, np.int8, 2, 3, 3)
    za, zb = codes(sweep, np.uint8, 2, 3, 1), codes(sweep, np.int8, 2, 1, 3)
    (batched,) = sweep.case("MatMulInteger", sweep.given(a), b, za, zb)
    (by_row,) = sweep.case("MatMulInteger", sweep.given(a[0]), b[0], za[0, :, 0])
    centred = a.astype(np.int32) - za
    expected = {batched: centred @ (b.astype(np.int32) - zb), by_row: centred[0] @ b[0]}
    assert_equal(sweep, run_solder(sweep.save(), sweep.inputs), expected)


WINDOWS = [
    ((2, 3, 9, 8), (5, 3, 3, 2), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
    ((1, 4, 11), (6, 4, 3), {"dilations": [2], "pads": [2, 2]}),
    ((1, 2, 7, 6), (3, 2, 2, 3), {"auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ((1, 2, 4, 5, 4), (2, 2, 2, 1, 3), {}),
    ((1, 8, 5, 5), (4, 8, 1, 1), {}),
    ((1, 6, 7, 7), (6, 1, 3, 3), {"group": 6, "pads": [1, 1, 1, 1]}),
    ((1, 64, 4, 4), (4, 32, 3, 3), {"group": 2}),
]


def test_integer_convolutions_equal_onnxruntime():
    sweep = Sweep(17)
    for sizes, filters, attributes in WINDOWS:
        x, zx = sweep.given(codes(sweep, np.uint8, *sizes)), codes(sweep, np.uint8)
        w, zw = codes(sweep, np.uint8, *filters), codes(sweep, np.uint8)
        sweep.case("ConvInteger", x, w, zx, zw, **attributes)
        sweep.case("ConvInteger", x, w, **attributes)
        w, zw = codes(sweep, np.int8, *filters, bound=64), np.zeros(filters[0], np.int8)
        bias = sweep.random.integers(-9000, 9000, filters[0], np.int32)
        result = scales(sweep, about=0.03), codes(sweep, np.uint8)
        operands = x, scales(sweep), zx, w, scales(sweep, filters[0]), zw, *result, bias
        sweep.case("QLinearConv", *operands, **attributes)
    assert_equal(sweep, run_solder(sweep.save(), sweep.inputs), sweep.in_onnxruntime())
    sweep.check_optimized()


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_quantizing_equals_onnxruntime(device):
    sweep = Sweep(17)
    x = sweep.random.standard_normal(40_001, "f")
    for each in (x, np.abs(x[:9]), -np.abs(x[:33]), np.zeros((2, 3), "f"), np.array(3, "f")):
        sweep.case("DynamicQuantizeLinear", sweep.given(each), outputs=3)
    halves = sweep.given(np.arange(-300, 300, 0.25, "f"))
    for dtype in BYTES:
        sweep.case("QuantizeLinear", halves, np.array(0.5, "f"), np.array(7, dtype))
    actual = run_solder(sweep.save(), sweep.inputs, "--device", device)
    assert_equal(sweep, actual, sweep.in_onnxruntime())


def test_qlinear_ops_are_within_a_step_of_onnxruntime():
    sweep = Sweep(17)

    def tensor(*shape):
        return sweep.given(codes(sweep, np.uint8, *shape)), *result(0.01)

    def result(about):
        return scales(sweep, about=about), np.array(sweep.random.integers(100, 150), np.uint8)

    w = codes(sweep, np.int8, 12, 12, bound=64), scales(sweep, 12), np.zeros(12, np.int8)
    bias = sweep.random.integers(-900, 900, 12, np.int32)
    sweep.case("QLinearMatMul", *tensor(2, 5, 12), *w, *result(0.03))
    sweep.case("QLinearMatMul", *tensor(2, 5, 12), *tensor(2, 12, 3), *result(0.05))
    sweep.case("com.microsoft.QGemm", *tensor(5, 12), *w, bias, *result(0.03), transB=1, alpha=0.5)
    for op in ("Add", "Mul"):
        sweep.case(f"com.microsoft.QLinear{op}", *tensor(4, 9), *tensor(9), *result(0.03))
    sweep.case("com.microsoft.QLinearSigmoid", *tensor(40), *result(0.01))
    sweep.case("com.microsoft.QLinearLeakyRelu", *tensor(40), *result(0.01), alpha=0.2)
    for last in (0, 1):
        pooled = *tensor(2, 3, 4, 5), *result(0.003)
        sweep.case("com.microsoft.QLinearGlobalAveragePool", *pooled, channels_last=last)
        window = {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1], "channels_last": last}
        sweep.case("com.microsoft.QLinearAveragePool", *tensor(2, 3, 4, 5), *result(0.01), **window)
    for opset in (11, 13):
        shares = np.array(1 / 256, "f"), np.array(0, np.uint8)
        sweep.case("com.microsoft.QLinearSoftmax", *tensor(2, 3, 4), *shares, axis=1, opset=opset)
    sweep.case("com.microsoft.QLinearConcat", *result(0.02), *tensor(2, 3), *tensor(2, 4), axis=1)
    reals = [
        *sweep.case("com.microsoft.QGemm", *tensor(12, 5), *w, bias, transA=1),
        *sweep.case(
            "com.microsoft.DynamicQuantizeMatMul", sweep.normal(3, 12), *w, scales(sweep, 12)
        ),
    ]
    a, scale, zero = tensor(3, 12)
    reals += sweep.case("com.microsoft.MatMulIntegerToFloat", a, w[0], scale, w[1], zero, w[2])
    expected = run_onnxruntime(sweep.save(), sweep.inputs, check=False)
    actual = run_solder(sweep.save(), sweep.inputs)
    sweep.compare(actual, {name: expected.pop(name) for name in reals})
    for name, right in expected.items():
        steps = np.abs(actual[name].astype(int) - right)
        assert steps.max() <= 1, sweep.labels[name]
        assert steps.mean() < 0.05, sweep.labels[name]


def test_scale_bias_activation_and_residual_join_the_product():
    sweep = Sweep(20)
    x = sweep.normal(70, 48)
    a, scale, zero = sweep.node("DynamicQuantizeLinear", x, outputs=3)
    (factor,) = sweep.node("Mul", scale, scales(sweep, 48))
    (y,) = sweep.node("MatMulInteger", a, codes(sweep, np.int8, 48, 48, bound=64), zero)
    (y,) = sweep.node("Mul", *sweep.node("Cast", y, to=1), factor)
    (y,) = sweep.node("Gelu", *sweep.node("Add", scales(sweep, 48, about=1), y))
    sweep.case("Add", x, y)
    expected = sweep.in_onnxruntime()
    np.savez("in.npz", **sweep.inputs)
    solder("run", "sweep.onnx", "--inputs", "in.npz", "-o", "out.npz")
    sweep.compare(np.load("out.npz"), expected)
    launches = [each["op"] for each in solder_json("plan", "sweep.onnx")["launches"]]
    assert launches == ["DynamicQuantizeLinear", "Mul", "FusedIntegerLinear"]


@pytest.mark.parametrize(
    ("scale", "bias", "left"),
    [
        ((), (6,), []),
        ((1, 6), (6, 6), []),
        ((6,), (6, 1), ["Add"]),
        ((6,), (2, 6, 6), ["Add"]),
        ((6, 1), (6,), ["Cast", "FusedElementwise", "MatMulInteger"]),
    ],
)
def test_a_quantized_layer_is_saved_as_one_op(scale, bias, left):
    sweep = Sweep(17)
    a = sweep.given(codes(sweep, np.uint8, 6, 9))
    (y,) = sweep.node("MatMulInteger", a, codes(sweep, np.int8, 9, 6, bound=64))
    (y,) = sweep.node("Mul", scales(sweep, *scale), *sweep.node("Cast", y, to=1))
    sweep.case("Add", y, sweep.normal(*bias))
    expected = sweep.in_onnxruntime()
    solder("optimize", "sweep.onnx", "-o", "fused.onnx")
    ops = sorted(node.op_type for node in onnx.load("fused.onnx").graph.node)
    assert ops == (left if "MatMulInteger" in left else [*left, "FusedIntegerLinear"])
    sweep.compare(run_onnxruntime("fused.onnx", sweep.inputs), expected)
    sweep.compare(run_solder("fused.onnx", sweep.inputs), expected)


@pytest.mark.parametrize("rows", [(), (6, 1)])
def test_a_fused_integer_layer_and_its_gradient_follow_the_formula(rows):
    """A scale for each row is beyond the kernel, so that layer is taken apart."""
    Path("m.onnxtxt").write_text(f"""<ir_version: 10, opset_import: ["" : 17, "solder" : 1]>
        g (uint8[6,2] a, float{list(rows) or ""} s, float[3] c, float[6,3] r) => (float loss)
        <int8[2,3] b = {{-7, 60, 3, 9, -50, -2}}> {{
            y = solder.FusedIntegerLinear<activation = "relu">(a, b, "", "", "", s, c, r)
            loss = ReduceSumSquare<keepdims = 0>(y) }}""")
    sweep = Sweep(17)
    a, s = codes(sweep, np.uint8, 6, 2), scales(sweep, *rows)
    c, r = scales(sweep, 3, about=1), scales(sweep, 6, 3, about=1)
    sums = a @ np.array([[-7, 60, 3], [9, -50, -2]])
    inner = sums * s + c
    y = np.maximum(inner, 0) + r
    slope = 2 * y * (inner > 0)
    right = {"loss": (y**2).sum(), "r.grad": 2 * y, "c.grad": slope.sum(0)}
    right["s.grad"] = (slope * sums).sum(1, keepdims=True) if rows else (slope * sums).sum()
    solder("grad", "m.onnxtxt", "-o", "grad.onnx", "--params", "s,c,r")
    for run in (run_solder, run_onnxruntime):
        assert_close(run("grad.onnx", {"a": a, "s": s, "c": c, "r": r}), right)
