"""Real exports, each with a trap for a trainer, against PyTorch's recorded results."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import CASES, run_onnxruntime, solder, solder_json

# What settles the refusal, where the file has all else that it takes.
SETTLED_BY = {
    "buffer-trained-torchscript": ["--freeze", "positions"],
    "class-axis-guessed": ["--class-axis", 1],
    "padding-row-trained-torchscript": ["--padding-row", "table.weight=0"],
    "weight-mask-trained": ["--freeze", "m"],
}


def prepare(name):
    shutil.copytree(CASES / "training" / name, ".", dirs_exist_ok=True)
    case = json.loads(Path("case.json").read_text())
    for args in case.get("before", []):
        solder(*args)
    return case


def result_named(name, told):
    if name == "losses":
        return told["losses"]
    if name == "evaluations":
        return [entry["loss"] for entry in told["evaluations"]]
    inputs = {x.name for x in onnx.load("OUT", format="protobuf").graph.input}
    return run_onnxruntime("OUT", {k: x for k, x in np.load("data.npz").items() if k in inputs})[
        name
    ]


@pytest.mark.parametrize("name", sorted(path.name for path in (CASES / "training").iterdir()))
def test_training_follows_pytorch_or_names_what_is_missing(name):
    case = prepare(name)
    if "refusal" in case:
        said = solder(*case["args"], status=2).stderr.splitlines()[-1]
        assert any(f"'{tensor}'" in said for tensor in case["refusal"]["names"]), said
        if name not in SETTLED_BY:
            return
        assert SETTLED_BY[name][0] in said
    told = solder_json(*case["args"], *SETTLED_BY.get(name, []))
    for key in case["compare"]:
        right = np.load("expected.npz")[key]
        bound = case.get("rtol", 1e-4) * np.abs(right).max()
        np.testing.assert_allclose(result_named(key, told), right, rtol=0, atol=bound, err_msg=key)


@pytest.mark.parametrize("name", ["batch-norm-folded", "computed-weight-trained-in-place"])
def test_grad_refuses_too_and_as_exported_overrules(name):
    case = prepare(name)
    grad = ["grad", "model.onnx", "--loss", "mse", "-o", "step.onnx"]
    assert "optimize=False" in solder(*grad, status=2).stderr
    solder(*grad, "--as-exported")
    first = solder_json(*case["args"], "--as-exported")["losses"][0]
    assert first == pytest.approx(np.load("expected.npz")["losses"][0], rel=1e-4)


@pytest.mark.parametrize(
    "name", ["detach-ignored", "equal-weights-merged-dynamo", "padding-row-trained-dynamo"]
)
def test_a_training_graph_follows_pytorch_too(name):
    case = prepare(name)
    rate = case["args"][case["args"].index("--lr") + 1]
    solder("grad", "model.onnx", "--loss", "mse", "-o", "step.onnx")
    solder("optimize", "step.onnx", "-o", "step.onnx")
    told = solder_json("train", "step.onnx", "--data", "data.npz", "--steps", 10, "--lr", rate)
    assert told["losses"] == pytest.approx(np.load("expected.npz")["losses"], rel=1e-4)


@pytest.mark.parametrize("name", ["equal-weights-merged-dynamo", "gate-of-one-element"])
def test_a_model_whose_records_were_lost_in_optimizing_is_refused(name):
    case = prepare(name)
    solder("optimize", "model.onnx", "-o", "model.onnx")
    assert "before it was optimized" in solder(*case["args"], status=2).stderr


@pytest.mark.parametrize("name", ["equal-weights-merged-dynamo", "zero-bias-dropped"])
def test_a_trained_model_trains_on_as_pytorch_does(name):
    case = prepare(name)
    args = case["args"].copy()
    args[args.index("--steps") + 1] = 5
    first = solder_json(*args)["losses"]
    shutil.move("OUT", "model.onnx")
    losses = first + solder_json(*args)["losses"]
    assert losses == pytest.approx(np.load("expected.npz")["losses"], rel=1e-4)


@pytest.mark.parametrize("exporter", ["dynamo", "torchscript"])
def test_attention_gets_its_dropout_back_until_it_is_written(exporter):
    x = np.random.default_rng(0).normal(size=(16, 5, 8)).astype("f")
    np.savez("d.npz", x=x, labels=x)
    job = ["--data", "d.npz", "--loss", "mse", "--steps", 3, "--lr", 0]
    model = CASES / f"dropout/attention-{exporter}.onnx"
    undropped = ((run_onnxruntime(model, {"x": x})["out"] - x) ** 2).mean()
    losses = solder_json("train", model, *job, "-o", "t.onnx")["losses"]
    assert len({round(loss, 4) for loss in [*losses, float(undropped)]}) == 4
    assert solder_json("train", "t.onnx", *job)["losses"] == pytest.approx([undropped] * 3, 1e-5)
