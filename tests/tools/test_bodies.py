"""Passes within If, Loop and Scan bodies and local functions. ONNX Runtime judges each result."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import assert_close, run_onnxruntime, run_solder, solder, solder_json

RULE = """
one_exp (x) => (y) { n = Neg(x) e = Exp(n) y = Reciprocal(e) }
replacement (x) => (y) { y = %s(x) }
"""


def write(inputs, nodes, constants="", *, outputs="float[N,4] y", functions="", weights=()):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 20, "local" : 1]>
        g ({inputs}) => ({outputs}) <{constants}> {{ {nodes} }} {functions}"""
    )
    random = np.random.default_rng(0)
    for name, shape in weights:
        values = random.standard_normal(shape).astype(np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, "m.onnx")


def function(name, signature, nodes):
    return f'<domain: "local", opset_import: ["" : 20, "local" : 1]> {name} {signature} {{{nodes}}}'


def branches(then, otherwise, kind="float[N,4]"):
    return f"""<then_branch = yes () => ({kind} t) {{ {then} }},
                else_branch = no () => ({kind} e) {{ {otherwise} }}>"""


def outline(nodes):
    words = []
    for node in nodes:
        bodies = "".join(f"[{outline(a.g.node)}]" for a in node.attribute if a.HasField("g"))
        words += [node.op_type.split("_")[0] + bodies] * (node.op_type != "Constant")
    return " ".join(words)


def optimized(*flags):
    verdict = solder_json("optimize", "m.onnx", "-o", "out.onnx", *flags)["verification"]
    assert verdict["judge"] in ("onnxruntime", "reference"), verdict
    onnx.checker.check_model("out.onnx", full_check=True)
    return outline(onnx.load("out.onnx").graph.node)


def layer(x, y):
    return f"{y}1 = MatMul({x}, w) {y}2 = Add({y}1, b) {y} = Relu({y}2)"


LAYER = [("w", (4, 4)), ("b", (4,))]
FLAGGED = "float[N,4] x, bool c"


@pytest.mark.parametrize(
    ("target", "inner"), [("solder", "FusedLinearActivation"), ("onnx", "Gemm Relu")]
)
def test_a_branch_fuses_with_outer_weights_and_types(target, inner):
    nested = f"e = If(d) {branches(layer('x', 'p'), 'q = Neg(x)')}"
    nested = nested.replace("] t)", "] p)").replace("] e)", "] q)")
    write(f"{FLAGGED}, bool d", f"y = If(c) {branches(layer('x', 't'), nested)}", weights=LAYER)
    assert optimized("--target", target) == f"If[{inner}][If[{inner}][Neg]]"
    assert [tensor.name for tensor in onnx.load("out.onnx").graph.initializer] == ["b", "w"]
    Path("out.onnx").replace("m.onnx")
    assert optimized("--target", target) == f"If[{inner}][If[{inner}][Neg]]"


@pytest.mark.parametrize("target", ["solder", "ort"])
def test_a_saved_op_that_needs_shapes_runs_inside_a_branch(target):
    attention = """k = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, k) p = Softmax(s)
        a = MatMul(p, x) r = Add(a, x) t = LayerNormalization(r, b)"""
    kind = "float[2,N,4]"
    nodes = f"y = If(c) {branches(attention, 'e = Neg(x)', kind)}"
    write(f"{kind} x, bool c", nodes, outputs=f"{kind} y", weights=LAYER[1:])
    assert ("FusedAttention" if target == "solder" else "Skip") in optimized("--target", target)
    inputs = {"x": np.random.default_rng(0).standard_normal((2, 3, 4), "f"), "c": np.array(True)}
    assert_close(run_solder("out.onnx", inputs), run_onnxruntime("m.onnx", inputs))


def test_a_loop_and_a_scan_fuse_on_the_state_that_they_pass_on():
    loop = f"""z = Loop(n, "", x) <body = trip (int64 i, bool go, float[N,4] v)
        => (bool more, float[N,4] u) {{ more = Identity(go) {layer("v", "u")} }}>"""
    scan = f"""y, all = Scan(z, rows) <num_scan_inputs = 1, body = row (float[N,4] s, float[4] r)
        => (float[N,4] next, float[4] copy)
        {{ {layer("s", "next")} same = Cast<to = 1>(r) copy = Neg(same) }}>"""
    outputs = "float[N,4] y, float[3,4] all"
    write(
        "float[N,4] x, float[3,4] rows",
        loop + scan,
        "int64 n = {3}",
        outputs=outputs,
        weights=LAYER,
    )
    fused = "FusedLinearActivation"
    assert optimized() == f"Loop[Identity {fused}] Scan[{fused} Neg]"


def test_a_size_that_changes_from_trip_to_trip_is_not_taken_for_the_first():
    body = """more = Identity(go) size = Shape<end = 1>(v) width = Shape<start = 1>(v)
        both = Add(size, width) k = Cast<to = 1>(both) m = Mul(v, k) u = Concat<axis = 0>(m, x)"""
    loop = f"""y = Loop(n, "", x) <body = trip (int64 i, bool go, float[?,4] v)
        => (bool more, float[?,4] u) {{ {body} }}>"""
    write("float[2,4] x", loop, "int64 n = {3}", outputs="float[?,4] y")
    assert optimized().count("Shape") == 1


def test_a_weight_that_both_branches_read_is_stored_once():
    then = "tw = Transpose(w) t = Add(x, tw)"
    both = f"y = If(c) {branches(then, 'ew = Transpose(w) e = Mul(x, ew)', 'float[64,64]')}"
    one = f"y = If(c) {branches(then, 'e = Mul(x, w)', 'float[64,64]')}"
    for nodes, left in ((both, "If[Add][Mul]"), (one, "If[Transpose Add][Mul]")):
        write("float[64,64] x, bool c", nodes, outputs="float[64,64] y", weights=[("w", (64, 64))])
        assert optimized() == left
        assert Path("out.onnx").stat().st_size < 1.1 * 4 * 64 * 64


def test_a_weight_that_a_branch_folds_stays_in_the_data_file():
    nodes = f"y = If(c) {branches('tw = Neg(w) t = Add(x, tw)', 'e = Neg(x)', 'float[64,64]')}"
    write("float[64,64] x, bool c", nodes, outputs="float[64,64] y", weights=[("w", (64, 64))])
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="m.data")
    assert optimized() == "If[Add][Neg]"
    assert Path("out.onnx").stat().st_size < 1024


@pytest.mark.parametrize(
    ("width", "left"), [("1", "ReduceSum Neg"), ("3", "FusedElementwise"), ("W", None)]
)
def test_a_branch_that_a_size_decides_is_inlined(width, left):
    choice = branches("t = ReduceSum<keepdims = 0>(x, one)", "e = Relu(x)", "float[]")
    nodes = f"s = Shape(x) n = Gather(s, one) c = Equal(n, one) z = If(c) {choice} y = Neg(z)"
    shape = {"1": "N", "3": "N,3", "W": "?,?"}[width]
    write(f"float[N,{width}] x", nodes, "int64[1] one = {1}", outputs=f"float[{shape}] y")
    assert optimized() == (left or "Shape Gather Equal If[ReduceSum][Relu] Neg")


@pytest.mark.parametrize(
    ("reader", "left"),
    [("y = Gemm(z, w)", "Squeeze Linear"), ("y = ReduceSum(z)", "Shape Gather Equal If")],
)
def test_a_branch_whose_rank_no_reader_takes_is_dropped(reader, left):
    choice = branches("t = Squeeze(x, last)", "e = Identity(x)", "float[]")
    nodes = f"s = Shape(x) n = Gather(s, last) c = Equal(n, one) z = If(c) {choice} {reader}"
    constants = "int64[1] one = {1}, int64[1] last = {-1}"
    write("float[N,4,T] x", nodes, constants, outputs="float[?,?] y", weights=LAYER[:1])
    assert optimized().startswith(left)


def test_a_rank_that_fails_only_behind_a_second_branch_is_dropped():
    """As PyTorch exports a squeeze before an LSTM cell."""
    squeeze = branches("t = Squeeze(x, last)", "e = Identity(x)", "float[]")
    batch = branches("t = Unsqueeze(z, last)", "e = Identity(z)", "float[]")
    nodes = f"""s = Shape(x) n = Gather(s, last) c = Equal(n, one) z = If(c) {squeeze}
        sizes = Shape(z) rank = Size(sizes) same = Equal(rank, two) other = Not(same)
        flag = Cast<to = 9>(other) h = If(flag) {batch} y = Gemm(h, w)"""
    constants = "int64[1] one = {1}, int64[1] last = {-1}, int64 two = {2}"
    write("float[N,4,T] x", nodes, constants, outputs="float[?,?] y", weights=LAYER[:1])
    assert optimized() == "Squeeze Linear"


def test_one_inlined_branch_decides_the_next():
    nodes, x = "", "x"
    for i in range(20):
        choice = branches(f"t = Unsqueeze({x}, zero)", f"e = Squeeze({x}, zero)", "float[]")
        nodes += f"s{i} = Shape({x}) r{i} = Size(s{i}) c{i} = Equal(r{i}, two)"
        x = f"z{i}"
        nodes += f" {x} = If(c{i}) {choice} "
    write("float[N,4] x", f"{nodes} y = Neg({x})", "int64[1] zero = {0}, int64 two = {2}")
    assert optimized() == "Neg"


def test_names_within_a_branch_do_not_hide_outer_ones():
    first = branches("h = Neg(x) t = Exp(h)", "e = Abs(x)")
    second = branches("h = Abs(a) t = Max(h, x)", "e = Identity(x)")
    write(FLAGGED, f"a = If(on) {first} y = If(c) {second}", "bool on = {1}")
    assert optimized("--skip", "fused_elementwise") == "Neg Exp If[Abs Max][Identity]"


def test_calls_are_inlined_each_with_its_own_attributes_and_weights():
    functions = function(
        "Layer", "(x, w, b) => (y)", layer("x", "h") + " y = local.Leak<a = 0.5>(h)"
    )
    functions += function("Leak", "<a> (x) => (y)", "y = LeakyRelu<alpha: float = @a>(x)")
    inner = branches("t = local.Layer(u, w, b)", "e = local.Leak<a = 0.25>(x)")
    write(
        FLAGGED, f"u = local.Layer(x, w, b) y = If(c) {inner}", functions=functions, weights=LAYER
    )
    block = "FusedLinearActivation LeakyRelu"
    assert optimized() == f"{block} If[{block}][LeakyRelu]"
    assert {f.domain for f in onnx.load("out.onnx").functions} == {"solder"}
    assert optimized("--skip", "inline_functions") == "Layer If[Layer][Leak]"
    assert optimized("--keep", "u") == f"Layer If[{block}][LeakyRelu]"
    assert optimized("--keep", "u/h2") == f"Linear Add Relu LeakyRelu If[{block}][LeakyRelu]"


def test_a_call_that_draws_masks_stays():
    drop = function("Drop", "(x, r, on) => (y)", "y = Dropout(x, r, on)")
    write(
        "float[N,4] x", "y = local.Drop(x, r, on)", "float r = {0.5}, bool on = {1}", functions=drop
    )
    assert (
        "would change the draws" in solder("optimize", "m.onnx", "-o", "o.onnx", "--explain").stdout
    )
    assert outline(onnx.load("o.onnx").graph.node) == "Drop"


def write_exponentials():
    spelled = "{0}1 = Neg(x) {0}2 = Exp({0}1) {0} = Reciprocal({0}2)"
    inner = branches(spelled.format("t"), "e = local.F(x)")
    write(FLAGGED, f"y = If(c) {inner}", functions=function("F", "(x) => (y)", spelled.format("y")))


def test_a_users_rule_fires_inside_and_the_report_draws_it():
    write_exponentials()
    Path("r.rules").write_text(RULE % "Exp")
    flags = ["--rules", "r.rules", "--passes", "one_exp"]
    assert optimized(*flags, "--report", "r.html") == "If[Exp][Exp]"
    assert Path("r.html").read_text().count('"rule":"one_exp"') == 2
    assert optimized(*flags, "--keep", "t2") == "If[Neg Exp Reciprocal][Exp]"
    assert optimized(*flags, "--keep", "y2") == "If[Exp][Neg Exp Reciprocal]"
    told = solder("optimize", "m.onnx", "-o", "o.onnx", *flags, "--keep", "t2", "--explain").stdout
    assert "'t2' is kept (one_exp at Reciprocal node 't' in then_branch of If node 'y')" in told


def test_a_wrong_rule_inside_is_named_and_reproduced():
    write_exponentials()
    Path("r.rules").write_text(RULE % "Tanh")
    flags = ["--rules", "r.rules", "--passes", "one_exp"]
    culprit = solder_json("optimize", "m.onnx", "-o", "out.onnx", *flags, status=1)["culprit"]
    assert culprit["rule"] == "one_exp"
    assert outline(onnx.load(culprit["reproducer"]).graph.node) == "Neg Exp Reciprocal"


def test_a_branch_that_cannot_run_is_left_as_it_is():
    inner = branches(
        "h = Identity(x) t = Reshape(h, five)", "h = Identity(x) e = Neg(h)", "float[]"
    )
    write(
        "float[2,4] x, bool c", f"y = If(c) {inner}", "int64[1] five = {5}", outputs="float[2,4] y"
    )
    assert "in its then_branch" in solder("optimize", "m.onnx", "-o", "o.onnx", "--explain").stdout
    assert outline(onnx.load("o.onnx").graph.node) == "If[Identity Reshape][Neg]"
    x = np.ones((2, 4), np.float32)
    got = run_onnxruntime("o.onnx", {"x": x, "c": np.array(False)}, check=False)
    np.testing.assert_array_equal(got["y"], -x)
