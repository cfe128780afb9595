"""Axis names, annotations and sizes that may be 0 prove nothing. ONNX Runtime is the judge."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from conftest import assert_close, run_onnxruntime, run_solder, solder_json
from onnxruntime.capi import onnxruntime_pybind11_state as errors

NUMBERS = (
    "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] four = {4},"
    "int64[1] rest = {-1}"
)
WEIGHT = "float[4,4] w = {" + ", ".join(str(np.sin(i)) for i in range(16)) + "}"


def write(signature, nodes, values=""):
    values = ", ".join(filter(None, (NUMBERS, WEIGHT, values)))
    header = '<ir_version: 8, opset_import: ["" : 18, "com.microsoft" : 1]>'
    onnx.save(onnx.parser.parse_model(f"{header} g {signature} <{values}> {{ {nodes} }}"), "m.onnx")


def optimize(*flags):
    return solder_json("optimize", "m.onnx", "-o", "out.onnx", "--no-verify", *flags)


def session(path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False  # It takes axes of one name to be equal.
    return ort.InferenceSession(path, options)


def random_inputs(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def assert_same_wherever_it_runs(sizes):
    """Tries each of the sizes on each dynamic axis. Returns the inputs that the original takes."""
    onnx.checker.check_model("out.onnx", full_check=True)
    original, optimized = session("m.onnx"), session("out.onnx")
    choices = {
        x.name: itertools.product(*([n] if isinstance(n, int) else sizes for n in x.shape))
        for x in original.get_inputs()
    }
    taken = []
    for shapes in itertools.product(*choices.values()):
        inputs = random_inputs(**dict(zip(choices, shapes, strict=True)))
        try:
            (expected,) = original.run(None, inputs)
        except (errors.Fail, errors.InvalidArgument, errors.RuntimeException):
            continue
        assert_close({str(shapes): optimized.run(None, inputs)[0]}, {str(shapes): expected})
        taken.append((inputs, expected))
    assert taken
    return taken


PAIR = "(float[B,S,4] a, float[B,S,4] b) => (float[?,?,?] y)"
SHARED_NAMES = {
    "a length is read": (
        PAIR,
        "n = Shape<start = 1, end = 2>(b) f = Cast<to = 1>(n) y = Div(a, f)",
    ),
    "an Expand": (PAIR, "s = Shape(b) e = Expand(a, s) y = Neg(e)"),
    "a Reshape": (PAIR, "s = Shape(b) r = Reshape(a, s) y = Neg(r)"),
    "a difference": (
        PAIR,
        "s = Size(a) t = Size(b) d = Sub(s, t) f = Cast<to = 1>(d) y = Add(a, f)",
    ),
    "a comparison": (PAIR, "s = Size(a) t = Size(b) e = Equal(s, t) n = Neg(a) y = Where(e, a, n)"),
    "a residual": (PAIR, "p = MatMul(a, w) y = Add(p, b)"),
    "a broadcast is read": (
        PAIR,
        "c = Add(a, b) n = Shape<end = 1>(c) f = Cast<to = 1>(n) y = Mul(a, f)",
    ),
    "a node that nothing reads": (
        PAIR,
        "unread = Add(a, b) s = Shape(b) e = Expand(a, s) y = Neg(e)",
    ),
    "two axes of one input": (
        "(float[N,N] x) => (float[?,?] y)",
        "s = Shape(x) t = Transpose(x) r = Reshape(t, s) y = Neg(r)",
    ),
}


@pytest.mark.parametrize("case", SHARED_NAMES)
def test_axes_of_one_name_may_differ(case):
    write(*SHARED_NAMES[case])
    optimize()
    assert_same_wherever_it_runs((1, 2, 3))


def test_the_executor_runs_unequal_sizes_under_one_name():
    write(*SHARED_NAMES["a length is read"])
    inputs = random_inputs(a=(2, 3, 4), b=(1, 5, 4))
    assert_close(run_solder("m.onnx", inputs), run_onnxruntime("m.onnx", inputs))


PROOFS = {
    "Concat": "c = Concat<axis = 2>(a, b) k = ReduceMax(c)",
    "MatMul and Reshape": (
        "t = Transpose<perm = [0, 2, 1]>(a) m = MatMul(t, b) "
        "s = Shape(b) r = Reshape<allowzero = 1>(a, s) "
        "u = ReduceMax(r) v = ReduceMax(m) k = Add(u, v)"
    ),
}


@pytest.mark.parametrize("proof", PROOFS)
def test_axes_are_equal_where_the_graph_fails_otherwise(proof):
    write(PAIR, PROOFS[proof] + " z = Shape(b) e = Expand(a, z) y = Mul(e, k)")
    optimize()
    assert "Expand" not in [node.op_type for node in onnx.load("out.onnx").graph.node]
    assert_same_wherever_it_runs((1, 2, 3))


ATTENTION = """
    s = Shape<end = 2>(x) split = Concat<axis = 0>(s, rest, two)
    p = MatMul(x, w) r = Reshape(p, split)
    q = Transpose<perm = [0, 2, 1, 3]>(r)
    pk = MatMul(p, w) rk = Reshape(pk, split) kt = Transpose<perm = [0, 2, 3, 1]>(rk)
    pv = MatMul(pk, w) rv = Reshape(pv, split) v = Transpose<perm = [0, 2, 1, 3]>(rv)
    axes = Concat<axis = 0>(one, two) bias = Unsqueeze(mask, axes)
    raw = MatMul(q, kt) scores = Add(raw, bias) weights = Softmax(scores)
    heads = MatMul(weights, v) t = Transpose<perm = [0, 2, 1, 3]>(heads)
    lead = Shape<end = 2>(t) merge = Concat<axis = 0>(lead, four) context = Reshape(t, merge)
    out = MatMul(context, w) y = Add(out, x)
"""


@pytest.mark.parametrize(
    ("flags", "ops"),
    [
        ((), {"FusedAttention", "FusedLinearResidual"}),
        (("--target", "ort"), {"MultiHeadAttention"}),
        (("--target", "onnx", "--opset", 23), {"Attention"}),
    ],
)
def test_attention_fuses_though_its_mask_may_broadcast(flags, ops):
    write("(float[B,S,4] x, float[B,S] mask) => (float[?,?,?] y)", ATTENTION)
    optimize(*flags)
    assert ops <= {node.op_type for node in onnx.load("out.onnx").graph.node}
    assert_same_wherever_it_runs((1, 2, 3))


@pytest.mark.parametrize(("narrow", "is_proved"), [("w", False), ("half", True)])
def test_a_number_of_heads_that_broadcasts_may_be_one(narrow, is_proved):
    """Twice the length gives one head, unless a narrower projection would then have half a head."""
    nodes = f"""
        s = Shape<end = 2>(b) split = Concat<axis = 0>(s, rest, two)
        q = Reshape<allowzero = 1>(a, split) biased = Add(q, bias)
        p = MatMul(a, {narrow}) k = Reshape<allowzero = 1>(p, split) top = ReduceMax(k)
        y = Mul(biased, top)
    """
    values = "float[2,1] bias = {1, 2}, float[4,2] half = {1, 2, 3, 4, 5, 6, 7, 8}"
    write("(float[1,S,4] a, float[1,S] b) => (float[?,?,?,?] y)", nodes, values)
    optimize()
    assert is_proved == all(node.op_type != "Shape" for node in onnx.load("out.onnx").graph.node)
    assert_same_wherever_it_runs((1, 2, 4))


def test_shape_pins_every_axis_of_a_name():
    write("(float[B,S,4] a, float[B,S,4] b) => (float[B,S,4] y)", "y = Add(a, b)")
    optimize("--shape", "a=2x3x4")
    graph = onnx.load("out.onnx").graph
    for value in (*graph.input, *graph.output):
        assert [dim.dim_value for dim in value.type.tensor_type.shape.dim] == [2, 3, 4]


SIZES = "b = Shape<end = 1>(x) n = Shape<start = 1, end = 2>(x) "
ROWS = "f = Flatten<axis = 2>(x) p = MatMul(f, w) s = Shape(x) r = Reshape(p, s) "
MAYBE_ZERO = {
    "another input's size": (
        "(float[A,B] x, float[C] z) => (float[?,?] y)",
        "c = Shape(z) t = Concat<axis = 0>(c, rest) r = Reshape(x, t) "
        "rows = Shape<end = 1>(r) f = Cast<to = 1>(rows) y = Mul(r, f)",
    ),
    "swapped sizes": (
        "(float[B,S,4] x) => (float[?,?,?] y)",
        SIZES + "t = Concat<axis = 0>(n, b, four) r = Reshape(x, t) y = Neg(r)",
    ),
    "beside a -1": (
        "(float[B,S,4] x) => (int64[2] y)",
        SIZES + "t = Concat<axis = 0>(n, rest) r = Reshape(x, t) y = Shape(r)",
    ),
    "rows are restored": ("(float[B,S,4] x) => (float[?,?,?] y)", ROWS + "y = Neg(r)"),
    "rows are restored and added": ("(float[B,S,4] x) => (float[?,?,?] y)", ROWS + "y = Add(r, x)"),
    "a reshape that looks idle": (
        "(float[B,S,4] x) => (float[?,?,?] y)",
        "s = Shape(x) t = Transpose<perm = [0, 2, 1]>(x) r = Reshape(t, s) u = Reshape(r, s) "
        "y = Neg(u)",
    ),
}


@pytest.mark.parametrize("case", MAYBE_ZERO)
def test_a_size_of_zero_in_a_target_copies_the_inputs(case):
    write(*MAYBE_ZERO[case])
    optimize()
    inputs, expected = assert_same_wherever_it_runs((0, 1, 2, 4))[0]
    assert_close(run_solder("out.onnx", inputs), {"y": expected})


def test_a_size_means_itself_where_zero_would_fail():
    write(*MAYBE_ZERO["rows are restored and added"])
    assert optimize()["nodes_after"] == 1


FLATTEN = "s = Shape<end = 1>(a) t = Concat<axis = 0>(s, rest) y = Reshape(a, t)"


@pytest.mark.parametrize(("outputs", "values"), [("", "float[1,3,4] a"), (", float[1,3,4] a", "")])
def test_a_stale_annotation_after_a_vendors_op_decides_no_size(outputs, values):
    nodes = "a = com.microsoft.Gelu(x) " + FLATTEN
    write(f"(float[B,3,4] x) => (float[B,12] y{outputs})", nodes, values)
    optimize()
    inputs = random_inputs(x=(2, 3, 4))
    expected = run_onnxruntime("m.onnx", inputs)
    assert_close(run_onnxruntime("out.onnx", inputs), expected)
    assert_close(run_onnxruntime("out.onnx", inputs, optimize=True), expected)


def test_a_stale_annotation_in_a_branch_decides_no_size():
    branch = "g () => (float[1,3,4] r) { r = Neg(x) }"
    nodes = "m = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(m) "
    nodes += f"a = If<then_branch = {branch}, else_branch = {branch}>(c) "
    write("(float[B,3,4] x) => (float[B,12] y)", nodes + FLATTEN)
    optimize()
    inputs = random_inputs(x=(2, 3, 4))
    assert_close(run_solder("out.onnx", inputs), {"y": -inputs["x"].reshape(2, 12)})


@pytest.mark.parametrize(("output", "inner"), [("1,12", "1,3,4"), ("B,12", "3,4"), ("12", "B,B,4")])
def test_stale_annotations_are_corrected(output, inner):
    write(f"(float[B,3,4] x) => (float[{output}] y)", "a = Neg(x) " + FLATTEN, f"float[{inner}] a")
    optimize("--shape", "x=2x3x4")
    inputs = random_inputs(x=(2, 3, 4))
    assert_close(run_onnxruntime("out.onnx", inputs), {"y": -inputs["x"].reshape(2, 12)})


def test_a_product_proves_the_width_that_a_vendors_op_gives():
    write(
        "(float[B,S,4] x) => (float[B,S,4] y)",
        "a = com.microsoft.Gelu(x) p = MatMul(a, w) y = Add(p, a)",
        "float[B,S,4] a",
    )
    assert optimize()["fused"] == {"FusedLinearResidual": 1}
    assert_same_wherever_it_runs((1, 2))


def test_a_list_of_sizes_stays_out_of_external_data():
    parts = [f"part{i}" for i in range(128)]
    ones = ", ".join(["1"] * len(parts))
    numbers = ", ".join(map(str, range(4 * len(parts))))
    write(
        "(float[B,4] x) => (float[B,1] y)",
        f"p = MatMul(x, wide) {', '.join(parts)} = Split<axis = 1>(p, sizes) y = Neg(part127)",
        f"int64[128] sizes = {{{ones}}}, float[4,128] wide = {{{numbers}}}",
    )
    model = onnx.load("m.onnx")
    wide = model.graph.initializer[-1]
    wide.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(wide), "wide"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.bin")
    optimize()
    written = onnx.load("out.onnx", load_external_data=False).graph.initializer
    assert [tensor.name for tensor in written if tensor.external_data] == ["wide"]
    assert_same_wherever_it_runs((1, 2))
