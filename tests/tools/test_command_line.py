import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import CASES, ROOT, assert_close, run_solder, solder, solder_json, tensors
from google.protobuf import text_format

BERT = ROOT / "models/bert-tiny.onnx"
FFN = CASES / "models/train-ffn-pre-res1-drop11"
HEADER = '<ir_version: 10, opset_import: ["" : 20, "com.example" : 1]>'


def write(name, graph):
    Path(name).write_text(HEADER + graph)
    return name


def refusal(*args):
    done = solder(*args, status=2)
    assert done.stderr.count("\n") == 1 and done.stderr.startswith("solder: ")
    return done.stderr


def test_optimize_reports_and_a_second_run_changes_nothing():
    report = solder_json("optimize", BERT, "-o", "once.onnx")
    blocks = {"FusedAttention": 2, "FusedFeedForward": 2, "FusedLinearResidualNorm": 2}
    assert report["fused"] == blocks | {"FusedElementwise": 1}
    assert report["nodes_after"] < report["nodes_before"]
    assert report["verification"]["status"] == "agree"
    assert report["verification"]["judge"] == "onnxruntime"
    said = solder("optimize", "once.onnx", "-o", "twice.onnx").stdout
    assert re.search(r"^verified by ONNX Runtime [\d.]+: largest difference 0 ", said, re.MULTILINE)
    assert Path("twice.onnx").read_bytes() == Path("once.onnx").read_bytes()


def test_bench_profiles_each_op_and_writes_a_trace():
    report = solder_json("bench", BERT, "--repeat", 2, "--profile", "--trace", "trace.json")
    calls = {row["op"]: row["calls"] for row in report["profile"]}
    assert calls["FusedAttention"] == 2 and sum(calls.values()) == report["optimized"]["kernels"]
    assert sum(row["share"] for row in report["profile"]) == pytest.approx(1)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" and event["tid"] == 1 for event in events) == sum(calls.values())


def test_passes_can_be_chosen_and_skipped():
    chosen = solder_json("optimize", BERT, "-o", "a.onnx", "--passes", "fused_feedforward")
    assert chosen["fused"] == {"FusedFeedForward": 2}
    assert (
        "FusedFeedForward"
        not in solder_json("optimize", BERT, "-o", "a.onnx", "--skip", "raise_gelu")["fused"]
    )
    assert "fused_feedforward" in [entry["name"] for entry in solder_json("passes")["passes"]]


def test_a_result_that_rounding_decides_is_unverified():
    # Raising the norm changes its rounding, and a subtraction and a huge factor lay that bare.
    model = write(
        "m.onnxtxt",
        """g (float[9,33] x) => (float[9,33] y)
        <float eps = {1e-5}, float big = {1e9}, int64[1] k = {1}> {
            m = ReduceMean(x, k) c = Sub(x, m) q = Mul(c, c) v = ReduceMean(q, k) e = Add(v, eps)
            d = Sqrt(e) u = Div(c, d) far = Mul(u, big) y = Sin(far) }""",
    )
    strict = solder("optimize", model, "-o", "out.onnx", "--rtol", 1e-4, status=1)
    assert "the results differ" in strict.stdout
    assert not Path("out.onnx").exists()
    assert "own rounding decides" in solder("optimize", model, "-o", "out.onnx").stdout


def test_optimize_says_why_a_result_is_unverified():
    said = solder("optimize", CASES / "hazards/custom-op-named-relu/model.onnxtxt", "-o", "o.onnx")
    assert "unverified: com.example.Relu node 'a' is not supported" in said.stdout


@pytest.mark.parametrize("suffix", ["onnx", "onnxtxt"])
def test_what_solder_does_not_understand_passes_through(suffix):
    model = onnx.parser.parse_model(
        HEADER
        + """g (float[B,2] x, bool c, seq(float[2]) list) => (float[B,2] y, seq(float[2]) more)
        <string[1] words = {"a b"}, float[2] w = {1, 2}, float[B,2] b> {
            [first] a = com.example.Op<tags = ["p", "q"], k = 2>(x, "", words)
            b = com.example.Twice(a)
            more = SequenceInsert(list, w)
            y = If(c) <then_branch = t () => (float[B,2] p) { p = Softsign(b) },
                       else_branch = e () => (float[B,2] q) { q = Add(b, w) }> }
        <domain: "com.example", opset_import: ["" : 20]> Twice (v) => (r) { r = Add(v, v) }"""
    )
    graph = model.graph
    branch = graph.node[3].attribute[0].g
    parts = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info]
    for index, part in enumerate([*parts, *graph.initializer, *model.functions, branch.node[0]]):
        part.doc_string = f'line "{index}"\nnext é'
        part.metadata_props.add(key="key", value=str(index))
    model.producer_name, model.model_version = "someone", 7
    onnx.save(model, "in.onnx")

    solder("optimize", "in.onnx", "-o", f"between.{suffix}", "--skip", "inline_functions")
    solder("optimize", f"between.{suffix}", "-o", "out.onnx", "--skip", "inline_functions")
    result = onnx.load("out.onnx")
    for each in (model, result):
        weight = each.graph.initializer[1]
        weight.raw_data = onnx.numpy_helper.to_array(weight).tobytes()
        weight.ClearField("float_data")

    def lines(each):
        return [
            line
            for line in text_format.MessageToString(each).splitlines()
            if not line.endswith(': ""')
        ]

    assert lines(result) == lines(model)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("missing.onnx", None, "No such file"),
        ("empty.onnx", b"", "is empty"),
        ("cut.onnx", BERT.read_bytes()[:5000], "truncated"),
        ("cut_at_a_field.onnx", BERT.read_bytes()[:-4], "truncated"),
        ("words.onnx", b"hello, world", "not an ONNX model"),
        ("broken.onnxtxt", HEADER.encode() + b"\ng (float x) => (float y) {\n y = ", "line: 3"),
        (
            "invalid.onnxtxt",
            HEADER.encode() + b"g (float x) => (float y) { y = Add(x) }",
            "Add node 'y'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(name, contents, words):
    if contents is not None:
        Path(name).write_bytes(contents)
    said = refusal("optimize", name, "-o", "out.onnx")
    assert name in said and words in said
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("optimize", BERT), "--output is required"),
        (("optimise", BERT), "optimise"),
        (("optimize", BERT, "-o", "no/such/folder.onnx"), "cannot write"),
        (("optimize", BERT, "-o", "o.onnx", "--skip", "nope"), "choose from common_subexpressions"),
        (("optimize", BERT, "-o", "o.onnx", "--device", "abacus"), "unknown device"),
        (("optimize", BERT, "-o", "o.onnx", "--shape", "input_ids=2xx"), "NAME=SIZES"),
        (("optimize", BERT, "-o", "o.onnx", "--shape", "ids=2x3"), "no input 'ids'"),
        (("grad", BERT, "-o", "o.onnx"), "none can be the loss"),
        (("run", BERT, "--inputs", ".", "-o", "o.npz"), "was not given"),
        (("example", "nope", "-o", "o.onnx"), "unknown example"),
    ],
)
def test_bad_usage_gets_one_line(args, words):
    assert words in refusal(*args)
    assert not list(Path().iterdir())


def test_verify_exits_by_its_verdict():
    a = write("a.onnxtxt", "g (float[N] x) => (float[N] y) { y = Gelu(x) }")
    b = write("b.onnxtxt", 'g (float[N] x) => (float[N] y) { y = Gelu<approximate = "tanh">(x) }')
    assert (
        solder_json("verify", a, b, "--shape", "x=99", status=1)["verification"]["status"]
        == "differ"
    )
    assert solder_json("verify", a, b, "--rtol", 1e-2)["verification"]["status"] == "agree"


def test_verify_trains_both_graphs():
    solder("grad", FFN / "model.onnx", "-o", "a.onnx", "--optimizer", "sgd", "--lr", 0.01)
    solder("optimize", "a.onnx", "-o", "b.onnx")
    solder("grad", FFN / "model.onnx", "-o", "c.onnx", "--optimizer", "sgd", "--lr", 0.01001)
    solder("verify", "a.onnx", "b.onnx", "--steps", 20)
    solder("verify", "a.onnx", "c.onnx")
    solder("verify", "a.onnx", "c.onnx", "--steps", 20, status=1)


def test_grad_says_that_it_raises_the_opset():
    Path("m.onnxtxt").write_text(
        """<ir_version: 7, opset_import: ["" : 13]> g (int64[3] i) => (float y)
        <float[2] w = {1, 2}> { p = Gather(w, i) y = ReduceMean<axes = [0], keepdims = 0>(p) }"""
    )
    assert "raised the opset from 13 to 17" in solder("grad", "m.onnxtxt", "-o", "g.onnx").stdout
    onnx.checker.check_model("g.onnx", full_check=True)


def test_train_writes_the_model_with_its_trained_weights():
    data = FFN / "test_data_set_0"
    common = ("--data", data, "--lr", 0.05)
    losses = solder_json("train", FFN / "model.onnx", *common, "--steps", 3)["losses"]
    solder("train", FFN / "model.onnx", *common, "--steps", 2, "-o", "trained.onnx")
    assert [value.name for value in onnx.load("trained.onnx").graph.input] == ["x", "target"]
    assert_close(run_solder("trained.onnx", tensors(data, "input")), {"loss": losses[2]})


def test_run_reads_and_writes_every_form_of_data():
    model = write("m.onnxtxt", "g (float[N] x) => (float[N] y) { y = Neg(x) }")
    x = np.array([1, 2], "f")
    for folder in ("npy", "pb"):
        Path(folder).mkdir()
    np.save("npy/x.npy", x)
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "pb/input_0.pb")
    np.savez_compressed("x.npz", x=x)
    for source in ("npy", "pb", "x.npz"):
        solder("run", model, "--inputs", source, "-o", f"{source}-out")
        assert_close(tensors(Path(f"{source}-out"), "output"), {"y": -x})


def test_bench_show_and_version():
    report = solder_json("bench", BERT, "--repeat", 1, "--warmup", 0)
    assert report["optimized"]["kernels"] < report["unoptimized"]["kernels"]
    assert {"median_ms", "peak_bytes"} <= report["optimized"].keys()
    assert solder_json("show", BERT)["outputs"]["pooler_output"] == "float[batch,32]"
    assert "= Softmax(" in solder("show", BERT, "--text").stdout
    assert solder("--version").stdout.startswith("solder 0.")
