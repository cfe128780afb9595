"""Files for other runtimes, and files that are large, quantized or pinned."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import CASES, ROOT, assert_close, run_onnxruntime, run_solder, solder, tensors
from decoders import CACHES, decoder, feeds

MODELS = [path for path in sorted(CASES.glob("models/*")) if not path.name.startswith("train")]
BERT = CASES / "models/bert-ts-14/model.onnx"


def ops_in(path):
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in onnx.load(path).graph.node}


def write(graph, opset=17):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "own" : 1]>'
    onnx.save(onnx.parser.parse_model(header + graph), "in.onnx")
    return "in.onnx"


@pytest.mark.parametrize("case", MODELS, ids=lambda case: case.name)
@pytest.mark.parametrize("flags", ["solder", "onnx", "onnx --opset 24", "ort"])
def test_each_target_keeps_the_results_at_each_size(case, flags):
    solder("optimize", case / "model.onnx", "-o", "out.onnx", "--target", *flags.split())
    allowed = {"", {"solder": "solder", "ort": "com.microsoft"}.get(flags, "")}
    model = onnx.load("out.onnx")
    assert {node.domain for node in model.graph.node} <= allowed
    assert flags == "solder" or not model.functions
    for data in case.glob("test_data_set_*"):
        inputs, right = tensors(data, "input"), tensors(data, "output")
        assert_close(run_onnxruntime("out.onnx", inputs), right)
        assert_close(run_solder("out.onnx", inputs), right)


def test_targets_use_the_ops_that_they_have():
    solder("optimize", BERT, "-o", "out.onnx", "--target", "onnx", "--opset", 23)
    assert ops_in("out.onnx") >= {"LayerNormalization", "Gelu", "Attention"}
    solder("optimize", BERT, "-o", "out.onnx", "--target", "ort")
    own = ("BiasGelu", "SkipLayerNormalization", "MultiHeadAttention")
    assert ops_in("out.onnx") >= {f"com.microsoft.{op}" for op in own}


@pytest.mark.parametrize("masking", ["lowest", "guarded"])
@pytest.mark.parametrize(
    ("length", "attention"), [("S", "MultiHeadAttention"), (1, "GroupQueryAttention")]
)
def test_a_decoder_gets_onnxruntimes_ops_and_keeps_padded_rows(masking, length, attention):
    onnx.save(decoder(masking, length), "in.onnx")
    solder("optimize", "in.onnx", "-o", "out.onnx", "--target", "ort")
    assert ops_in("out.onnx") >= {f"com.microsoft.{op}" for op in (attention, "RotaryEmbedding")}
    cache = {}
    for inputs in feeds(4, 3 if length == "S" else 1, 3):
        right = run_onnxruntime("in.onnx", cache | inputs)
        assert_close(run_onnxruntime("out.onnx", cache | inputs), right)
        cache = {name: right[output] for output, name in CACHES.items()}


def test_rotary_positions_take_an_empty_batch():
    model = decoder()
    del model.graph.output[2:], model.graph.output[0]
    onnx.save(model, "in.onnx")
    solder("optimize", "in.onnx", "-o", "out.onnx", "--target", "ort")
    assert "com.microsoft.RotaryEmbedding" in ops_in("out.onnx")
    assert run_onnxruntime("out.onnx", next(feeds(0, 3, 0)))["present_k0"].shape == (0, 2, 3, 16)


def test_tables_whose_halves_differ_are_no_rotary_embedding():
    model = decoder()
    table = next(x for x in model.graph.initializer if x.name == "sines")
    table.raw_data = table.raw_data[:-4] + bytes(4)
    onnx.save(model, "in.onnx")
    solder("optimize", "in.onnx", "-o", "out.onnx", "--target", "ort")
    assert "com.microsoft.RotaryEmbedding" not in ops_in("out.onnx")


@pytest.mark.parametrize("is_causal", [True, False])
def test_only_a_causal_mask_makes_a_group_query_attention(is_causal):
    hidden = "-1e38" if is_causal else "-3"
    model = write(
        f"""g (float[2,4,2,8] q, float[2,2,1,2,8] k) => (float[2,4,2,8] y)
        <float[2,2] m = {{0, {hidden}, 1, 0}}, int64[3] twice = {{2, 1, 1}},
        int64[4] all = {{2, 4, 2, 8}}> {{
        e = Expand(k, twice) r = Reshape(e, all) t = Transpose<perm = [0, 1, 3, 2]>(r)
        s = MatMul(q, t) a = Add(s, m) w = Softmax(a) y = MatMul(w, r) }}"""
    )
    assert "verified" in solder("optimize", model, "-o", "out.onnx", "--target", "ort").stdout
    assert ("com.microsoft.GroupQueryAttention" in ops_in("out.onnx")) == is_causal


@pytest.mark.parametrize("flags", ["solder", "onnx --opset 23", "ort", "ort --opset 23"])
@pytest.mark.parametrize("guard", ["p = Identity(w)", "n = IsNaN(w) p = Where(n, zero, w)"])
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_each_target_gives_a_hidden_row_what_the_original_does(flags, guard, kind):
    model = write(
        f"""g ({kind}[B,2,S,4] q, {kind}[B,1,1,S] m) => ({kind}[B,2,S,4] y) <{kind} zero = {{0}}> {{
        t = Transpose<perm = [0, 1, 3, 2]>(q) s = MatMul(q, t) a = Add(s, m) w = Softmax(a)
        {guard} y = MatMul(p, q) }}"""
    )
    solder("optimize", model, "-o", "out.onnx", "--target", *flags.split())
    is_fused = any("Attention" in op for op in ops_in("out.onnx"))
    assert is_fused == (kind == "float" or flags == "solder")
    dtype = np.dtype("f" if kind == "float" else "e")
    lowest = np.finfo(dtype).min
    rows = [[0, -np.inf, lowest], [-np.inf] * 3, [lowest] * 3, [lowest, -np.inf, lowest]]
    inputs = {
        "q": np.random.default_rng(0).random((4, 2, 3, 4)).astype(dtype),
        "m": np.array(rows, dtype).reshape(4, 1, 1, 3),
    }
    for run in (run_onnxruntime, run_solder):
        got, right = (run(path, inputs)["y"] for path in ("out.onnx", model))
        np.testing.assert_allclose(got, right, atol=4 * np.finfo(dtype).eps, rtol=0)


def test_the_standard_attention_gets_no_row_that_a_runtime_takes_for_hidden():
    case = CASES / "hazards/lowest-float-mask-row"
    solder("optimize", case / "model.onnxtxt", "-o", "out.onnx", "--target", "onnx", "--opset", 23)
    model = onnx.load("out.onnx")
    [mask] = [node.input[3] for node in model.graph.node if node.op_type == "Attention"]
    model.graph.output.append(onnx.helper.make_tensor_value_info(mask, 1, [None] * 4))
    onnx.save(model, "out.onnx")
    given = run_onnxruntime("out.onnx", tensors(case / "test_data_set_0", "input"))[mask]
    assert given.max(axis=-1).min() > -1e30  # On a GPU, ONNX Runtime hides from there down.


def test_functions_are_inlined_and_subgraphs_follow_the_opset():
    model = write(
        """g (float[2,3] x, bool c) => (float[2,1] y) { t = own.Twice(x)
        y = If(c) <then_branch = a () => (float[2,1] p) { p = ReduceMax<axes = [1]>(t) },
                   else_branch = b () => (float[2,1] q) { q = ReduceMin<axes = [1]>(t) }> }
        <domain: "own", opset_import: ["" : 17]> Twice (v) => (r) { r = Add(v, v) }"""
    )
    solder("optimize", model, "-o", "out.onnx", "--target", "onnx", "--opset", 21)
    assert ops_in("out.onnx") == {"Add", "If"}
    inputs = {"x": np.arange(6, dtype="f").reshape(2, 3), "c": np.array(True)}
    assert_close(run_onnxruntime("out.onnx", inputs), {"y": np.array([[4], [10]], "f")})


@pytest.mark.parametrize(("opset", "target"), [(12, "solder"), (17, "onnx")])
def test_inlining_keeps_a_functions_default_attributes(opset, target):
    model = write(
        f"""g (float[2] x) => (float[2] y) {{ y = own.Bend(x) }}
        <domain: "own", opset_import: ["" : {opset}]>
        Bend <slope: float = 0.5> (v) => (r) {{ r = LeakyRelu<alpha: float = @slope>(v) }}""",
        opset,
    )
    solder("optimize", model, "-o", "out.onnx", "--target", target)
    for run in (run_onnxruntime, run_solder):
        assert_close(run("out.onnx", {"x": np.array([-4, 4], "f")}), {"y": np.array([-2.0, 4])})


def test_a_norm_with_a_wider_scale_keeps_its_casts():
    model = write(
        """g (float16[2,4] x, float[4] w) => (float[2,4] y) <float e = {0.1}, int64[1] k = {1}> {
        c = Cast<to = 1>(x) q = Mul(c, c) m = ReduceMean(q, k) p = Add(m, e) d = Sqrt(p)
        u = Div(c, d) y = Mul(u, w) }""",
        23,
    )
    solder("optimize", model, "-o", "out.onnx")
    assert ops_in("out.onnx") == {"Cast", "RMSNormalization"}
    onnx.checker.check_model("out.onnx", full_check=True)


def test_what_a_target_cannot_take_is_refused():
    model = write("g (float[2] x) => (float[2] y) { y = own.Op(x) }")
    assert "own.Op" in solder("optimize", model, "-o", "o", "--target", "onnx", status=2).stderr
    assert "not 13" in solder("optimize", model, "-o", "o", "--opset", 13, status=2).stderr


def test_shape_pins_every_axis_of_that_name():
    solder("optimize", BERT, "-o", "out.onnx", "--shape", "input_ids=3x11")
    graph = onnx.load("out.onnx").graph
    for value in [*graph.input, graph.output[0]]:
        assert [dim.dim_value for dim in value.type.tensor_type.shape.dim[:2]] == [3, 11]
    assert "Shape" not in ops_in("out.onnx")


@pytest.mark.parametrize("target", ["solder", "onnx", "ort"])
def test_quantized_weights_stay_quantized(target):
    model = write(
        """g (float[B,2] x) => (float[B,2] y)
        <int8[2,2] w = {1, -2, 3, 127}, float s = {0.25}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) b = DequantizeLinear(w, s, z)
        p = MatMul(a, b) y = Relu(p) }"""
    )
    assert (
        "verified by ONNX Runtime"
        in solder("optimize", model, "-o", "out.onnx", "--target", target).stdout
    )
    assert ops_in("out.onnx") == ops_in(model)
    assert "w" in [tensor.name for tensor in onnx.load("out.onnx").graph.initializer]


def test_a_model_over_two_gigabytes_loads_runs_and_saves():
    rows = (1 << 21) + 5
    model = onnx.load(write("g (int64[1] i) => (float[1,256] y) { y = Gather(w, i) }"))
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[rows, 256], data_location=1)
    weight.external_data.add(key="location", value="w.bin")
    Path("in.onnx").write_bytes(model.SerializeToString())
    last = np.arange(256, dtype="f")
    with Path("w.bin").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    solder("optimize", "in.onnx", "-o", "out.onnx")
    try:
        assert_close(run_solder("out.onnx", {"i": np.array([-1])}), {"y": last[None]})
    finally:
        Path("out.onnx.data").unlink()


def test_the_op_table_is_the_registrys():
    assert solder("ops").stdout in (ROOT / "docs/ops.md").read_text()
