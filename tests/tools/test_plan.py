"""solder plan, and the estimates beside measured times."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import BINARY, CASES, solder, solder_json

BERT = CASES / "models/bert-ts-14/model.onnx"
EMULATED = BINARY.parents[1] / "lib/libsolder_cuda_emulated.so"
needs_cuda = pytest.mark.skipif(not EMULATED.exists(), reason="built without the CUDA toolkit")


def write(inputs, nodes):
    head = '<ir_version: 10, opset_import: ["" : 20]>'
    Path("m.onnxtxt").write_text(f"{head} g ({inputs}) => (y) {{ {nodes} }}")
    return "m.onnxtxt"


@needs_cuda
@pytest.mark.parametrize(
    ("gpu", "flops", "bandwidth"), [([], 650e12, 2.6e12), (["--gpu", "a100"], 205e12, 1.6e12)]
)
def test_plans_for_a_gpu_that_is_not_there(gpu, flops, bandwidth):
    model = write("float16[N,8192] x, float16[8192,8192] w", "p = MatMul(x, w) y = Neg(p)")
    rows, width = 1 << 22, 8192
    plan = solder_json("plan", model, "--device", "cuda", "--shape", f"x={rows}x{width}", *gpu)
    product, negation = plan["launches"]
    matrix, weight = 2 * rows * width, 2 * width * width
    assert (product["kind"], product["nodes"], product["threads"]) == ("product", ["p"], None)
    assert (product["flops"], product["bytes"]) == (2 * rows * width**2, 2 * matrix + weight)
    assert (negation["op"], negation["kind"], negation["bytes"]) == ("Neg", "other", 2 * matrix)
    assert negation["threads"] > 1 << 20
    seconds = product["flops"] / flops + negation["bytes"] / bandwidth + 2 * 2e-6
    assert plan["estimated_ms"] == pytest.approx(1e3 * seconds)
    assert plan["peak_bytes"] == sum(plan["memory"].values()) > 3 * matrix + weight
    assert (
        "does not fit"
        in solder("plan", model, "--device", "cuda", "--shape", f"x={rows}x{width}").stdout
    )


@needs_cuda
def test_shows_what_would_run_on_the_host():
    model = write("float[4,9] x", "k = Constant<value_ints = [2]>() y, i = TopK(x, k)")
    assert [x["kind"] for x in solder_json("plan", model, "--device", "cuda")["launches"]] == [
        "host"
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_names_the_models_own_nodes(device):
    plan = solder_json("plan", BERT, "--device", device, "--precision", "bf16")
    nodes = onnx.load(BERT).graph.node
    named = {name for launch in plan["launches"] for name in launch["nodes"]}
    assert {node.name for node in nodes if node.op_type == "MatMul"} <= named
    assert named <= {node.name for node in nodes}


def test_takes_the_flags_that_choose_passes():
    def ops(*flags):
        return {launch["op"] for launch in solder_json("plan", BERT, *flags)["launches"]}

    assert "FusedFeedForward" in ops()
    assert not any(op.startswith("Fused") for op in ops("--no-optimize"))
    assert "decompose" in solder("passes").stdout


def test_lists_and_verifies_the_lowered_graph():
    model = write("float[N,4] x", "y = Softplus(x)")
    plan = solder_json("plan", model, "--text", "--verify")
    assert "Softplus" not in plan["text"]
    assert plan["verification"]["status"] == "agree"
    assert "Softplus" in solder("plan", model, "--skip", "decompose", status=2).stderr


def test_asks_for_a_value_that_decides_the_plan():
    model = write("float[6] x, int64[2] s", "r = Reshape(x, s) y = Softmax(r)")
    assert "input 's'; give it with --inputs" in solder("plan", model, status=2).stderr
    np.savez("s.npz", s=np.array([2, 3]))
    assert solder_json("plan", model, "--inputs", "s.npz")["launches"][0]["bytes"] == 48


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpu", "h100"], "--gpu needs --device cuda"),
        pytest.param(["--device", "cuda", "--gpu", "tpu"], "choose from a100", marks=needs_cuda),
        (["--shape", "z=3"], "'z'"),
        (["--shape", f"x={1 << 62}"], "input 'x': "),
        (["--report", "m.onnxtxt"], "this command reads it"),
    ],
)
def test_refuses(flags, words):
    assert words in solder("plan", write("float[N] x", "y = Neg(x)"), *flags, status=2).stderr


@needs_cuda
def test_a_profile_on_cuda_has_the_plans_estimate(monkeypatch):
    monkeypatch.setenv("SOLDER_CUDA_BACKEND", str(EMULATED))
    model = write(
        "float[8,8] x",
        "p = MatMul(x, x) k = Constant<value_ints = [2]>() t, i = TopK(p, k) y = Softmax(t)",
    )
    flags = ["--device", "cuda"]
    profile = solder_json("bench", model, *flags, "--repeat", 2, "--profile", "--trace", "t.json")[
        "profile"
    ]
    assert all(row["ms"] > 0 for row in profile)
    estimate = solder_json("plan", model, *flags)["estimated_ms"]
    assert sum(row["estimated_ms"] for row in profile) == pytest.approx(estimate)
    events = [x for x in json.loads(Path("t.json").read_text())["traceEvents"] if x["ph"] == "X"]
    assert len(events) == 6
    assert all(event["args"]["estimated_us"] > 0 for event in events)
