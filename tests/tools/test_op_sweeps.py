"""Ops over their attributes and edges, many cases to a model, against ONNX Runtime."""

import math
from itertools import product

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from conftest import run_onnxruntime, run_solder, solder
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator


class Sweep:
    """A model of many nodes. An operand is a name, an array for a constant, or None."""

    def __init__(self, opset):
        self.opset = opset
        self.random = np.random.default_rng(0)
        self.inputs, self.constants, self.nodes, self.labels = {}, [], [], {}

    def given(self, array):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = array
        return name

    def normal(self, *shape):
        return self.given(self.random.standard_normal(shape, "f"))

    def name_of(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        self.constants.append(numpy_helper.from_array(operand, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, op, *operands, outputs=1, **attributes):
        names = [f"y{len(self.nodes)}_{slot}" for slot in range(outputs)]
        domain, _, op = op.rpartition(".")
        inputs = map(self.name_of, operands)
        self.nodes.append(helper.make_node(op, inputs, names, domain=domain, **attributes))
        return names

    def case(self, op, *operands, **attributes):
        """A node whose results are compared."""
        names = self.node(op, *operands, **attributes)
        shown = [getattr(self.inputs.get(x), "shape", x) if type(x) is str else x for x in operands]
        self.labels |= {name: f"{name} of {op} {attributes} on {shown}" for name in names}
        return names

    def save(self, path="sweep.onnx"):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        outputs = map(helper.make_empty_tensor_value_info, self.labels)
        graph = helper.make_graph(self.nodes, "sweep", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        model = onnx.shape_inference.infer_shapes(model)
        del model.graph.value_info[:]
        for output in model.graph.output:
            for dim in output.type.tensor_type.shape.dim:
                dim.Clear()
        onnx.save(model, path)
        return path

    def in_onnxruntime(self, check=True):
        """The checker refuses outputs whose types or ranks ONNX cannot infer."""
        return run_onnxruntime(self.save(), self.inputs, check=check)

    def in_onnx(self):
        results = ReferenceEvaluator(self.save()).run(None, self.inputs)
        return dict(zip(self.labels, results, strict=True))

    def compare(self, actual, expected):
        def is_right(got, right):
            return got.shape == right.shape and np.allclose(got, right, 1e-4, 1e-5, equal_nan=True)

        assert expected
        wrong = [self.labels[y] for y, right in expected.items() if not is_right(actual[y], right)]
        assert not wrong, f"{len(wrong)} of {len(expected)}:\n" + "\n".join(wrong[:40])

    def check(self, expected, device="cpu"):
        self.compare(run_solder(self.save(), self.inputs, "--device", device), expected)

    def check_optimized(self):
        """The saved file passes the checker, and ONNX Runtime gives what it gave."""
        expected = self.in_onnxruntime()
        solder("optimize", "sweep.onnx", "-o", "out.onnx")
        self.compare(run_onnxruntime("out.onnx", self.inputs), expected)


def floats(*values):
    return np.array(values, "f")


def ints(*values):
    return np.array(values, np.int64)


COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
FILTERS = [
    *({"mode": "nearest", "nearest_mode": rounding} for rounding in ROUNDINGS),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
]


def resizes(targets):
    sweep = Sweep(19)
    x = sweep.normal(1, 2, 8, 5)
    region = floats(0, 0, -0.21, 0.13, 1, 1, 0.83, 1.17)
    for mode, kind, target in product(COORDINATES, FILTERS, targets):
        crops = {"extrapolation_value": 9.0} if mode == "tf_crop_and_resize" else {}
        operands = x, region if crops else None, *target
        sweep.case("Resize", *operands, coordinate_transformation_mode=mode, **kind, **crops)
    return sweep


def test_resize():
    by_scales = [(floats(1, 1, *scales), None) for scales in [(2, 0.5), (0.75, 1.5), (0.125, 4)]]
    sweep = resizes(by_scales + [(None, ints(1, 2, *n)) for n in [(16, 1), (4, 10), (2, 20)]])
    x = sweep.normal(1, 2, 8, 5)
    for kind in FILTERS:
        sweep.case("Resize", x, None, floats(1, 1, 1.1, 1.1), **kind)
        for policy in ["stretch", "not_larger", "not_smaller"]:
            operands = x, None, None, ints(7, 6)
            sweep.case("Resize", *operands, axes=[3, 2], keep_aspect_ratio_policy=policy, **kind)
    sweep.check(sweep.in_onnxruntime())


def test_resize_against_the_reference_which_also_crops_an_axis_that_keeps_its_size():
    sweep = resizes([(floats(1, 1, 0.5, 2), None), (None, ints(1, 2, 8, 7))])
    sweep.check(sweep.in_onnx())


def test_nearest_resize_takes_the_element_of_exact_arithmetic():
    # Each gives the place of an output as a numerator and a denominator.
    places = {
        "asymmetric": lambda at, old, new: (at * old, new),
        "half_pixel": lambda at, old, new: ((2 * at + 1) * old - new, 2 * new),
        "tf_half_pixel_for_nn": lambda at, old, new: ((2 * at + 1) * old, 2 * new),
        "align_corners": lambda at, old, new: (at * (old - 1), new - 1),
    }
    picks = {
        "floor": lambda n, d: n // d,
        "ceil": lambda n, d: -(-n // d),
        "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
        "round_prefer_floor": lambda n, d: -((d - 2 * n) // (2 * d)),
    }
    sweep, expected = Sweep(13), {}
    for old, new in [(14, 18), (20, 6), (26, 22), (10, 6), (10, 7), (10, 11), (3001, 2999)]:
        x = sweep.given(np.arange(old, dtype="f"))
        targets = [(None, ints(new)), *([(floats(new / old), None)] if old == 10 else [])]
        for mode, rounding, target in product(places, picks, targets):
            how = {"coordinate_transformation_mode": mode, "nearest_mode": rounding}
            [y] = sweep.case("Resize", x, None, *target, **how)
            expected[y] = picks[rounding](*places[mode](np.arange(new), old, new)).clip(0, old - 1)
    sweep.check(expected)


def test_resize_rounds_and_saturates_integers():
    sweep = Sweep(19)
    for dtype, mode in product([np.uint8, np.int8], ["linear", "cubic"]):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = sweep.given(np.array([low, low, high, high, high, 100, 100, 100, 7], dtype))
        sweep.case("Resize", x, None, None, ints(22), mode=mode)
    sweep.check(sweep.in_onnx())


def test_an_op_on_which_runtimes_differ_is_not_folded():
    sweep = Sweep(23)
    x = np.arange(26, dtype="f").reshape(1, 1, 2, 13)
    sizes, region = ints(1, 1, 2, 11), floats(0, 0, 0.2, 0.2, 1, 1, 0.7, 0.7)
    crops = {"coordinate_transformation_mode": "tf_crop_and_resize"}
    sweep.case("Resize", x, None, None, sizes, mode="linear")
    sweep.case("Resize", x, None, None, sizes)
    sweep.case("Resize", x.astype(np.uint8), None, None, sizes, mode="linear")
    sweep.case("Resize", x, region, None, sizes, mode="linear", **crops)
    sweep.case("AveragePool", x, kernel_shape=[2, 2], count_include_pad=1)
    sweep.case("Attention", x, x, x, np.zeros((2, 2), bool))
    sweep.check_optimized()
    left = [node.op_type for node in onnx.load("out.onnx").graph.node if node.input]
    assert sorted(left) == ["Attention", "AveragePool", *["Resize"] * 3]


def test_forms_on_which_runtimes_differ_keep_onnx_runtimes_meaning():
    sweep = Sweep(17)
    x = sweep.normal(2, 3)
    [back] = sweep.node("Slice", x, ints(-1), ints(2**63 - 1), ints(1), ints(-1))
    sweep.case("Concat", x, back, axis=1)
    sweep.check(sweep.in_onnxruntime())
    [parts] = sweep.node("SplitToSequence", x, np.array(1), axis=1, keepdims=0)
    sweep.case("Shape", *sweep.node("SequenceAt", parts, np.array(1)))
    sweep.check_optimized()
    assert (
        "not supported"
        in solder("run", "sweep.onnx", "--inputs", "in.npz", "-o", "o.npz", status=2).stderr
    )


def test_pad(device):
    sweep = Sweep(19)
    x = sweep.normal(2, 4)
    for before, after in product(range(-5, 4), repeat=2):
        pads, left = ints(1, before, 0, after), 4 + min(before, 0) + min(after, 0)
        if 4 + before + after >= 0:
            sweep.case("Pad", x, pads, np.array(7, "f"))
        for mode in ["edge", "reflect", "wrap"] if left > max(before, after, 1) else []:
            sweep.case("Pad", x, pads, mode=mode)
    sweep.case("Pad", x, ints(-5, 3), None, ints(-1))
    sweep.check(sweep.in_onnxruntime(), device)


@pytest.mark.parametrize(
    ("pads", "mode", "words"),
    [((-2, -2), "constant", "take more than"), ((-3, 2), "edge", "no element to pad with")],
)
def test_a_pad_with_no_answer_is_refused(pads, mode, words):
    sweep = Sweep(19)
    sweep.case("Pad", sweep.normal(3), ints(*pads), mode=mode)
    np.savez("in.npz", **sweep.inputs)
    assert (
        words in solder("run", sweep.save(), "--inputs", "in.npz", "-o", "o.npz", status=2).stderr
    )


def windows():
    """Over 7 by 6 elements. The second axis varies more."""
    for kernel, stride, ceil_mode in product([1, 2, 3], [1, 2, 3, 6], [0, 1]):
        window = {"kernel_shape": [2, kernel], "strides": [2, stride], "ceil_mode": ceil_mode}
        for before, after in {(0, 0), (kernel - 1, 0), (kernel // 2, kernel - 1)}:
            yield window | {"pads": [1, before, 1, after]}
        yield window | {"dilations": [1, 2], "pads": [0, kernel // 2, 1, kernel // 2]}
        for auto_pad in ["VALID", "SAME_UPPER", "SAME_LOWER"]:
            yield window | {"auto_pad": auto_pad}


def with_channels_last(sweep, x):
    """The same elements, which the cpu device then has in the layout of a convolution's result."""
    stored = np.moveaxis(sweep.inputs[x], 1, -1).copy()
    order = [0, stored.ndim - 1, *range(1, stored.ndim - 1)]
    return sweep.node("Transpose", sweep.given(stored), perm=order)[0]


def test_pooling(device):
    sweep = Sweep(19)
    x = sweep.normal(1, 2, 7, 6)
    moved = with_channels_last(sweep, x)
    for window in windows():
        sweep.case("MaxPool", x, **window)
        sweep.case("MaxPool", moved, **window)
        sweep.case("MaxPool", x, outputs=2, storage_order=window["ceil_mode"], **window)
        sweep.case("LpPool", x, p=3, **window)
        for counts_pads in (0, 1):
            sweep.case("AveragePool", x, count_include_pad=counts_pads, **window)
    sweep.check(sweep.in_onnxruntime(), device)


@pytest.mark.parametrize("opset", [19, 22])
def test_a_size_that_the_checker_has_wrong_is_not_written_into_the_file(opset):
    sweep = Sweep(opset)
    x = sweep.normal(1, 2, 5, 10)
    dropping = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1}
    results = [
        *(sweep.node(op, x, **dropping) for op in ["MaxPool", "AveragePool", "LpPool"]),
        sweep.node("MaxPool", x, kernel_shape=[1, 1], strides=[3, 1], ceil_mode=1),
        sweep.node("Resize", x, None, floats(1, 1, 1.4, 0.7), mode="linear"),
    ]
    for [y] in results:
        [height] = sweep.node("Shape", y, start=2, end=3)
        [target] = sweep.node("Concat", ints(-1), height, axis=0)
        sweep.case("Reshape", y, target)
    sweep.check(sweep.in_onnxruntime())
    sweep.check_optimized()


def test_gradients_of_pooling_that_passes_over_elements():
    sweep = Sweep(19)
    x = sweep.normal(1, 2, 6, 5)
    total = []
    for op, window in product(
        ["MaxPool", "AveragePool"],
        [
            {"kernel_shape": [1, 2], "strides": [3, 1], "auto_pad": "SAME_UPPER"},
            {"kernel_shape": [2, 1], "strides": [6, 5], "auto_pad": "SAME_LOWER"},
            {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
        ],
    ):
        total += sweep.node("ReduceSumSquare", *sweep.node(op, x, **window), keepdims=0)
    [loss] = sweep.case("Sum", *total)
    solder("grad", sweep.save(), "-o", "grad.onnx", "--params", x)
    # The loss is quadratic, so a central difference is exact.
    slopes, model = np.zeros(60), sweep.save()
    session = ort.InferenceSession(model)
    for i, step in enumerate(np.eye(60, dtype="f").reshape(60, 1, 2, 6, 5) / 256):
        up, down = (session.run([loss], {x: sweep.inputs[x] + s})[0] for s in (step, -step))
        slopes[i] = (up - down) * 128
    for run in (run_solder, run_onnxruntime):
        gradient = run("grad.onnx", sweep.inputs)[f"{x}.grad"]
        np.testing.assert_allclose(gradient.ravel(), slopes, atol=1e-2)


def test_maxima_keep_nan_and_minus_infinity(device):
    sweep, expected = Sweep(19), {}
    for shape in [(2, 3, 8), (1, 3, 4, 150), (2, 71, 4, 6), (1, 2, 4, 2, 4)]:
        values = sweep.random.choice(
            floats(np.nan, -np.inf, 1, -2), shape, p=[0.05, 0.75, 0.1, 0.1]
        )
        x, axes = sweep.given(values), len(shape) - 2
        pairs = values.reshape(*shape[:2], *(n for size in shape[2:] for n in (size // 2, 2)))
        maxima = pairs.max(tuple(range(3, pairs.ndim, 2)))
        window = {"kernel_shape": [2] * axes, "strides": [2] * axes}
        for source in (x, with_channels_last(sweep, x)):
            expected[sweep.case("MaxPool", source, **window)[0]] = maxima
        y, places = sweep.node("MaxPool", x, outputs=2, **window)
        [flat] = sweep.node("Reshape", x, ints(-1))
        expected[sweep.case("Identity", y)[0]] = maxima
        expected[sweep.case("Gather", flat, places)[0]] = maxima
        expected[sweep.case("ReduceMax", x, ints(-1))[0]] = values.max(-1, keepdims=True)
    sweep.check(expected, device)


def attention(q, k, v, bias, softcap):
    """The scores at each stage, and the result."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    raw = q @ k.swapaxes(2, 3) / math.sqrt(q.shape[3])
    capped = softcap * np.tanh(raw / softcap) if softcap > 0 else raw
    powers = np.exp(capped + bias)
    weights = powers / powers.sum(-1, keepdims=True).clip(1e-30)
    return [raw, capped, capped + bias, weights], weights @ v


def merged(x):
    return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


# ONNX Runtime 1.26 and onnx 1.22 predate the corrections to Attention, so NumPy has the answers.
def test_attention(device):
    sweep, expected = Sweep(24), {}
    q, k, v = (sweep.random.standard_normal((3, h, n, 4), "f") for h, n in [(4, 3), (2, 5), (2, 5)])
    seen = sweep.random.random((3, 1, 3, 5)) < 0.7
    seen[1, 0, 1] = False
    hiding = np.where(seen, sweep.random.random(seen.shape), -np.inf).astype("f")
    lengths = ints(4, 2, 0)
    masks = [
        (None, 0),
        (sweep.given(seen), np.where(seen, 0, -np.inf)),
        (sweep.given(hiding), hiding),
    ]
    keys, queries, valid = np.arange(5), np.arange(3)[:, None], lengths.reshape(3, 1, 1, 1)
    kinds = product(masks, [None, "past", "external"], [0, 1], [0.0, -1.0, 1.5], [3, 4])
    for index, ((mask, bias), cache, is_causal, softcap, rank) in enumerate(kinds):
        past = 2 if cache == "past" else 0
        visible = keys < (valid if cache == "external" else 5)
        if is_causal:
            visible = visible & (keys <= queries + (valid - 3 if cache == "external" else past))
        stages, y = attention(q, k, v, np.where(visible, bias, -np.inf), softcap)

        laid_out = merged if rank == 3 else np.array
        operands = [sweep.given(laid_out(x)) for x in (q, k[:, :, past:], v[:, :, past:])]
        operands += [mask, *(x[:, :, :past] if past else None for x in (k, v))]
        operands += [sweep.given(lengths) if cache == "external" else None]
        how = {"is_causal": is_causal, "softcap": softcap, "qk_matmul_output_mode": index % 4}
        how |= {"q_num_heads": 4, "kv_num_heads": 2} if rank == 3 else {}
        right = [laid_out(y), k, v, stages[index % 4]][: 4 if index % 5 == 0 else 1]
        names = sweep.case("Attention", *operands, outputs=len(right), **how)
        expected |= dict(zip(names, right, strict=True))
    sweep.check(expected, device)


def test_attention_gives_a_hidden_row_no_gradient_and_hides_no_nan():
    sweep = Sweep(23)
    q, k = sweep.normal(1, 1, 3, 2), sweep.normal(1, 1, 2, 2)
    mask = np.array([[0, 0], [1, 0], [1, 1]], bool)
    [y] = sweep.node("Attention", q, k, k, mask)
    [loss] = sweep.case("ReduceSum", y, keepdims=0)
    solder("grad", sweep.save(), "-o", "grad.onnx", "--params", f"{q},{k}")
    results = run_solder("grad.onnx", sweep.inputs)
    assert np.isfinite(results[f"{k}.grad"]).all() and not results[f"{q}.grad"][0, 0, 0].any()
    sweep.inputs[q][0, 0, 2] = np.nan
    assert np.isnan(run_solder(sweep.save(), sweep.inputs)[loss])


@pytest.mark.parametrize("dtype", ["f", "e"])
def test_fused_attention_gives_a_hidden_row_what_its_parts_do(device, dtype):
    sweep = Sweep(17)
    q, k, v = (sweep.given(sweep.random.normal(size=(1, 2, 4, 4)).astype(dtype)) for _ in "qkv")
    lowest = np.finfo(dtype).min
    rows = [[lowest] * 4, [-np.inf] * 4, [lowest, -np.inf] * 2, [0, lowest] * 2]
    [scores] = sweep.node("Add", *sweep.node("MatMul", q, k), sweep.given(np.array(rows, dtype)))
    [y] = sweep.case("MatMul", *sweep.node("Softmax", scores), v)
    assert "FusedAttention" in solder("optimize", sweep.save(), "-o", "out.onnx").stdout
    parts, fused = (
        run_solder(m, sweep.inputs, "--device", device) for m in ("sweep.onnx", "out.onnx")
    )
    np.testing.assert_allclose(fused[y], parts[y], atol=8 * np.finfo(dtype).eps)
    np.testing.assert_allclose(fused[y][0, :, 0], sweep.inputs[v][0].mean(1), atol=1e-3)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_skip_norms_give_every_output(op):
    sweep, expected = Sweep(17), {}
    for skip_shape, has_bias in product([(2, 3, 4), (1, 3, 4), (3, 4)], [False, True]):
        operands = [sweep.normal(2, 3, 4), sweep.normal(*skip_shape), sweep.normal(4)]
        x, skip, scale = map(sweep.inputs.get, operands)
        shift, bias = sweep.random.standard_normal((2, 4), "f")
        is_rms = "Simplified" in op
        operands += [*([] if is_rms else [shift]), *([bias] if has_bias else [])]
        names = sweep.case(f"com.microsoft.{op}", *operands, outputs=4, epsilon=0.1)
        total = x + skip + has_bias * bias
        mean = total.mean(-1, keepdims=True) * (not is_rms)
        inverse = (((total - mean) ** 2).mean(-1, keepdims=True) + 0.1) ** -0.5
        y = (total - mean) * inverse * scale + shift * (not is_rms)
        expected |= dict(zip(names, [y, mean, inverse, total], strict=True))
    sweep.check(expected)


def test_folding_in_float16_does_not_overflow_on_the_way():
    sweep = Sweep(18)
    x, large = sweep.given(np.zeros(1, "e")), np.array([[[300, 400]]], "e")
    one = np.ones(1, "e")
    folding = [
        sweep.node("ReduceL2", large),
        sweep.node("ReduceLogSum", large * 120),
        sweep.node("LpNormalization", large),
        sweep.node("LRN", large[..., None], size=1, alpha=2**-14, beta=1.0),
        sweep.node("Mean", large * 120, large * 120),
        sweep.node("Gemm", large[0], large[0], transB=1, alpha=2**-10),
        sweep.node("InstanceNormalization", large * 100, one, one),
    ]
    for [y] in folding:
        sweep.case("Add", x, y)
    sweep.case("Sqrt", *sweep.node("Mul", large, large))
    expected = sweep.in_onnxruntime()
    solder("optimize", "sweep.onnx", "-o", "out.onnx", "--passes", "fold_constants")
    assert {node.op_type for node in onnx.load("out.onnx").graph.node} <= {
        "Constant",
        "Add",
        "Mul",
        "Sqrt",
    }
    for name, got in run_onnxruntime("out.onnx", sweep.inputs).items():
        assert np.isfinite(got).all(), sweep.labels[name]
        np.testing.assert_allclose(got, expected[name], rtol=2e-3, err_msg=sweep.labels[name])
