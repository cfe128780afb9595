"""The types of 8 bits and less, and weights that are stored in them."""

from itertools import product

import numpy as np
import pytest
from conftest import assert_close, run_onnxruntime, run_solder, solder, solder_json
from onnx import TensorProto, helper
from test_op_sweeps import Sweep, floats

FLOAT8 = [getattr(TensorProto, f"FLOAT8{x}") for x in ("E4M3FN", "E4M3FNUZ", "E5M2", "E5M2FNUZ")]
dtype_of = helper.tensor_dtype_to_np_dtype


def test_each_small_float_and_each_tie_between_two(device):
    sweep, expected = Sweep(24), {}
    for kind, saturates in product([*FLOAT8, TensorProto.FLOAT4E2M1], [0, 1]):
        count = 16 if kind == TensorProto.FLOAT4E2M1 else 256
        exact = np.arange(count, dtype="B").view(dtype_of(kind)).astype("f")
        finite = np.unique(exact[np.isfinite(exact)])
        steps = np.append(finite, 2 * finite[-1] - finite[-2])
        ties = (steps[1:] + steps[:-1]) / 2
        x = np.concatenate([exact, ties, ties * 1.001, ties * 0.999, floats(np.inf, -1e30, -1e-30)])
        small = sweep.node("Cast", sweep.given(x), to=kind, saturate=saturates)
        [y] = sweep.case("Cast", *small, to=TensorProto.FLOAT)
        expected[y] = (x.clip(finite[0], finite[-1]) if saturates else x).astype(dtype_of(kind))
    results = run_solder(sweep.save(), sweep.inputs, "--device", device)
    for y, right in expected.items():
        np.testing.assert_array_equal(results[y], right.astype("f"), sweep.labels[y])


def test_powers_of_two_round_as_asked():
    sweep, expected = Sweep(24), {}
    x = sweep.given(floats(1, 1.4, 1.5, 0, np.inf))
    for mode, rounded in [("up", [1, 2, 2]), ("down", [1, 1, 1]), ("nearest", [1, 1, 2])]:
        for saturates, ends in [(1, [2**-127, 2**127]), (0, [np.nan, np.nan])]:
            power = sweep.node(
                "Cast", x, to=TensorProto.FLOAT8E8M0, round_mode=mode, saturate=saturates
            )
            expected[sweep.case("Cast", *power, to=TensorProto.FLOAT)[0]] = floats(*rounded, *ends)
    sweep.check(expected)


def test_quantizing_and_back():
    sweep = Sweep(21)
    x = sweep.normal(3, 7)
    layouts = [((), {}), ((3,), {"axis": 0}), ((3, 2), {"axis": -1, "block_size": 4})]
    for kind, (shape, layout) in product([*FLOAT8, TensorProto.INT4, TensorProto.UINT4], layouts):
        scale = np.array(sweep.random.uniform(0.05, 0.2, shape), "f")
        zero = np.array(sweep.random.integers(0, 1 if kind in FLOAT8 else 8, shape), "f")
        codes = sweep.node("QuantizeLinear", x, scale, zero.astype(dtype_of(kind)), **layout)
        sweep.case("DequantizeLinear", *codes, scale, zero.astype(dtype_of(kind)), **layout)
    sweep.check(sweep.in_onnxruntime())
    sweep.check_optimized()


def packed_product(sweep, x, bits, zeros, rows=5, columns=40):
    """The operands and the attributes of a MatMulNBits, whose last block is not full."""
    blocks = -(-columns // 16)
    codes = sweep.random.integers(0, 256, (rows, blocks, 2 * bits), "B")
    scales = sweep.random.uniform(0.5, 1, (rows, blocks)).astype("f") / 2**bits
    zero = {
        "none": None,
        "packed": sweep.random.integers(0, 256, (rows, -(-blocks * bits // 8)), "B"),
        "real": sweep.random.uniform(0, 2**bits, (rows, blocks)).astype("f"),
    }[zeros]
    return [x, codes, scales, zero], {"N": rows, "K": columns, "bits": bits, "block_size": 16}


def test_matmul_n_bits(device):
    sweep = Sweep(21)
    for bits, zeros in [*product([2, 4, 8], ["none", "packed"]), (4, "real")]:
        operands, sizes = packed_product(sweep, sweep.normal(2, 3, 40), bits, zeros)
        sweep.case("com.microsoft.MatMulNBits", *operands, None, sweep.normal(5), **sizes)
        operands[1] = sweep.given(operands[1])  # So it is unpacked at each step.
        sweep.case("com.microsoft.MatMulNBits", *operands, **sizes)
    expected = sweep.in_onnxruntime(check=False)
    sweep.check(expected, device)
    solder_json("optimize", "sweep.onnx", "-o", "plain.onnx", "--target", "onnx")
    sweep.compare(run_onnxruntime("plain.onnx", sweep.inputs, check=False), expected)


def test_a_weight_stays_packed_where_memory_is_short(monkeypatch):
    sweep = Sweep(21)
    operands, sizes = packed_product(sweep, sweep.normal(1, 1027), 4, "packed", 1024, 1027)
    sweep.case("com.microsoft.MatMulNBits", *operands, **sizes)
    assert "DequantizeBlocks" not in solder("plan", sweep.save()).stdout
    monkeypatch.setenv("SOLDER_MEMORY_LIMIT", str(64 << 20))
    assert "DequantizeBlocks" in solder("plan", "sweep.onnx").stdout
    assert_close(run_solder("sweep.onnx", sweep.inputs), sweep.in_onnxruntime(check=False))


def test_a_bit_cast_keeps_its_16_bits():
    sweep = Sweep(26)
    x = np.array([1, -0.1, np.inf], "e")
    [y] = sweep.case("BitCast", sweep.given(x), to=TensorProto.UINT16)
    assert_close(run_solder(sweep.save(), sweep.inputs), {y: x.view("H")})


@pytest.mark.parametrize("op", ["DequantizeLinear", "MatMulNBits"])
def test_a_gradient_passes_through_a_frozen_weight(op):
    sweep = Sweep(21)
    x = sweep.given(np.eye(40, dtype="f"))
    [h] = sweep.node("Mul", x, np.ones(40, "f"))
    if op == "MatMulNBits":
        operands, sizes = packed_product(sweep, h, 4, "real")
        [y] = sweep.case("com.microsoft.MatMulNBits", *operands, **sizes)
    else:
        codes = sweep.random.integers(-8, 8, (40, 5)).astype(dtype_of(TensorProto.INT4))
        scales = sweep.random.uniform(0.5, 1, (3, 5)).astype("f")
        [y] = sweep.case("MatMul", h, *sweep.node(op, codes, scales, axis=0, block_size=16))
    [loss] = sweep.case("ReduceSum", y, keepdims=0)
    right = {"c0.grad": sweep.in_onnxruntime(check=False)[y].sum(1)}
    assert solder_json("grad", "sweep.onnx", "--loss", loss, "-o", "g.onnx")["parameters"] == ["c0"]
    assert_close(run_solder("g.onnx", sweep.inputs), right)
    assert_close(run_onnxruntime("g.onnx", sweep.inputs, check=False), right)
