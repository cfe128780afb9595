"""Ops whose data says which elements they take, against ONNX Runtime."""

from itertools import product

import numpy as np
import pytest
from conftest import run_solder, solder
from test_op_sweeps import Sweep, floats, ints


def test_grid_sample(device):
    sweep = Sweep(20)
    images = [(2, 3, 4, 5), (1, 2, 1, 3), (2, 2, 3, 2, 4)]
    modes, paddings = ["nearest", "linear", "cubic"], ["zeros", "border", "reflection"]
    cases = list(product(images, modes, paddings, [0, 1]))
    some = cases[:18] + cases[19::5] if device == "reference" else cases[1:18:7]
    for shape, mode, padding, aligns in some:
        axes = len(shape) - 2
        # ONNX Runtime has no cubic volumes, and divides by zero to reflect in one aligned pixel.
        if (axes, mode) == (3, "cubic") or (1 in shape[2:] and padding == "reflection" and aligns):
            continue
        operands = sweep.normal(*shape), sweep.normal(shape[0], *[3] * axes, axes)
        sweep.case("GridSample", *operands, mode=mode, padding_mode=padding, align_corners=aligns)
    sweep.check(sweep.in_onnxruntime(), device)


@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_a_place_on_an_outer_pixel_has_no_slope_as_in_pytorch(padding):
    sweep = Sweep(20)
    grid = sweep.given(floats([[[-1, 0], [0, 0], [0.5, 0], [1, 0]]]))
    image = floats([[[1, 3, 7]]])
    [y] = sweep.node("GridSample", image, grid, padding_mode=padding, align_corners=1)
    sweep.case("ReduceSum", y, keepdims=0)
    solder("grad", sweep.save(), "-o", "grad.onnx", "--params", grid)
    slopes = run_solder("grad.onnx", sweep.inputs)[f"{grid}.grad"]
    assert slopes[0, 0, :, 0].tolist() == [0, 4, 4, 0]


def test_a_sample_outside_is_zero_whatever_the_image_holds():
    sweep = Sweep(16)
    grid = sweep.given(floats([[[5, 0], [0, -np.inf], [1e30, 1e30]]]))
    [y] = sweep.case("GridSample", np.full((1, 1, 2, 2), np.inf, "f"), grid, mode="bicubic")
    sweep.check({y: np.zeros((1, 1, 1, 3))})


@pytest.mark.parametrize("opset", [13, 16])
def test_roi_align(opset):
    sweep = Sweep(opset)
    x = sweep.normal(2, 3, 9, 12)
    boxes = floats([1, 2, 9.5, 7], [-4, -3, 30, 20], [3, 3, 3.2, 3], [40, 40, 50, 50])
    placings = ["half_pixel", "output_half_pixel"] if opset >= 16 else [None]
    for mode, ratio, scale, placing in product(["avg", "max"], [0, 2], [1.0, 0.4], placings):
        settings = {"mode": mode, "sampling_ratio": ratio, "spatial_scale": scale}
        settings |= {"output_height": 3, "output_width": 2}
        settings |= {"coordinate_transformation_mode": placing} if placing else {}
        sweep.case("RoiAlign", x, boxes, ints(1, 0, 1, 0), **settings)
    sweep.case("RoiAlign", x, boxes[:0], ints())
    sweep.check(sweep.in_onnxruntime())
    sweep.check_optimized()


def test_results_whose_size_depends_on_the_data(device):
    sweep = Sweep(18)
    boxes = sweep.given(sweep.random.uniform(0, 3, (2, 40, 4)).astype("f"))
    scores = sweep.given(sweep.random.integers(0, 9, (2, 3, 40)).astype("f"))
    limits = [[], [ints(2**63 - 1)], [ints(5), floats(0.3)], [ints(50), floats(0.5), floats(4)]]
    for given, is_centred in product([*limits, [ints(5), None, floats(9)]], [0, 1]):
        sweep.case("NonMaxSuppression", boxes, scores, *given, center_point_box=is_centred)
    for dtype, axis, is_sorted in product("fq", [None, 0, -1], [0, 1]):
        x = sweep.given(sweep.random.integers(-1, 1, (9, 1, 2)).astype(dtype))
        sweep.case(
            "Unique", x, outputs=4, sorted=is_sorted, **{} if axis is None else {"axis": axis}
        )
    sweep.check(sweep.in_onnxruntime(), device)


def test_patches_and_sequences():
    sweep = Sweep(22)
    window = {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2]}
    sweep.case("Col2Im", sweep.normal(2, 12, 16), ints(6, 5), ints(3, 2), **window)
    sweep.case("Col2Im", sweep.normal(1, 6, 4), ints(6), ints(3))
    x, w = sweep.normal(2, 4, 6, 5), sweep.normal(6, 2, 3, 2)
    moves = sweep.normal(2, 24, 4, 4), sweep.normal(6), sweep.normal(2, 12, 4, 4)
    sweep.case("DeformConv", x, w, *moves, group=2, offset_group=2, **window)
    pool = {"kernel_shape": [2, 2], "strides": [2, 2]}
    sweep.case("MaxUnpool", *sweep.node("MaxPool", x, outputs=2, **pool), ints(2, 4, 6, 5), **pool)
    sweep.case("ReverseSequence", x, ints(4, 1), batch_axis=0, time_axis=1)
    sweep.case("ReverseSequence", x, ints(2, 1, 2, 2))
    sweep.case("Det", sweep.normal(3, 5, 5))
    sweep.case("Det", sweep.given(floats([[0, 1], [1, 0]], [[0, 1], [0, 2]])))
    sweep.check(sweep.in_onnxruntime(check=False))


def test_float16_places_its_samples_in_float32():
    results = []
    for dtype in "ef":
        sweep = Sweep(20)
        x, grid, boxes = (
            sweep.given(sweep.random.uniform(0, top, shape).astype("e").astype(dtype))
            for top, shape in [(1, (1, 2, 3, 3000)), (1, (1, 2, 9, 2)), (3, (1, 4))]
        )
        sweep.case("GridSample", x, grid)
        sweep.case("RoiAlign", x, boxes, ints(0), sampling_ratio=2)
        results.append(run_solder(sweep.save(), sweep.inputs))
    sweep.compare(results[0], {y: right.astype("e") for y, right in results[1].items()})


def test_global_lp_pool():
    sweep = Sweep(18)
    for p in (1, 2, 3):
        sweep.case("GlobalLpPool", sweep.normal(2, 3, 4, 5), p=p)
    sweep.check(sweep.in_onnxruntime())


@pytest.mark.parametrize(
    ("op", "operands", "words"),
    [
        ("RoiAlign", [(1, 1, 2, 2), (1, 4), ints(1)], "a box is of image 1"),
        ("RoiAlign", [(1, 1, 2, 2), floats([0, 0, 1e9, 1]), ints(0)], "samples a side"),
        ("RoiAlign", [(1, 1, 2, 2), (2, 4), ints(0)], "float[1,4] is needed"),
        ("GridSample", [(1, 1, 2, 2), (1, 2, 2, 3)], "is no grid"),
        ("NonMaxSuppression", [(1, 3, 4), (1, 1, 5)], "float[1,5,4] is needed"),
        ("ReverseSequence", [(3, 2), ints(1, 4)], "out of range"),
        ("Col2Im", [(1, 4, 3), ints(3, 3), ints(2, 2)], "cannot reshape"),
        ("DFT", [(1, 4, 3)], "2 for complex"),
        ("STFT", [(1, 4, 1), ints(1), None, ints(8)], "shorter than a frame"),
        ("Multinomial", [floats([-np.inf, -np.inf])], "cannot draw"),
        ("DequantizeLinear", [np.zeros((2, 1), "b"), (3,)], "does not fit"),
    ],
)
def test_bad_operands_are_refused(op, operands, words):
    sweep = Sweep(20)
    sweep.case(op, *(sweep.normal(*x) if type(x) is tuple else x for x in operands))
    np.savez("in.npz", **sweep.inputs)
    assert words in solder("run", sweep.save(), "--inputs", "in.npz", "-o", "y", status=2).stderr
