from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import CASES, ROOT, run_onnxruntime, run_solder, solder, solder_json, tensors

MLM = ROOT / "models/bert-tiny-mlm"
TRAINED = [MLM, *sorted((CASES / "models").glob("train-*"))]
MODELS = [case for case in sorted((CASES / "models").iterdir()) if case not in TRAINED]


def name_of(case):
    return case.name


def assert_near(actual, expected, relative):
    assert expected
    for name, right in expected.items():
        assert actual[name].dtype == right.dtype
        bound = relative * np.abs(right).max()
        np.testing.assert_allclose(actual[name], right, rtol=0, atol=bound, err_msg=name)


def train(case, *flags, model=None):
    data = ["--data", case / "test_data_set_0", "--steps", 10]
    optimizer = [] if model else ["--optimizer", "adamw"]
    return solder_json("train", model or case / "model.onnx", *data, *optimizer, *flags)


@pytest.mark.parametrize("case", MODELS, ids=name_of)
def test_converted_models_are_valid_and_close(case):
    data = case / "test_data_set_1"
    inputs, expected = tensors(data, "input"), tensors(data, "output")
    for target in ("solder", "onnx", "ort"):
        flags = ["--precision", "fp16", "--target", target]
        report = solder_json("optimize", case / "model.onnx", "-o", "fp16.onnx", *flags)
        assert 0 < report["verification"]["relative_l2"] < 5e-3
        assert_near(run_onnxruntime("fp16.onnx", inputs, optimize=True), expected, 5e-3)
    for precision in ("bf16", "bf16+fp8"):
        solder("optimize", case / "model.onnx", "-o", "out.onnx", "--precision", precision)
        onnx.checker.check_model("out.onnx", full_check=True)


def test_float16_halves_the_weights():
    model = CASES / "models/gpt2-dynamo-18/model.onnx"
    solder("optimize", model, "-o", "out.onnx", "--precision", "fp16")
    before, after = (
        sum(len(tensor.raw_data) for tensor in onnx.load(path).graph.initializer)
        for path in (model, "out.onnx")
    )
    assert after < 0.55 * before


@pytest.mark.parametrize("case", TRAINED, ids=name_of)
def test_training_follows_float32(case):
    right = train(case)["losses"]
    for flags, bound in [
        (["fp16"], 0.02),
        (["bf16"], 0.02),
        (["bf16", "--no-optimize"], 0.02),
        (["fp8"], 0.1),
        (["bf16+fp8", "--fp8-master", "fp16", "--fp8-power-of-two"], 0.1),
    ]:
        losses = train(case, "--precision", *flags)["losses"]
        assert losses != right
        np.testing.assert_allclose(losses, right, rtol=bound, err_msg=str(flags))


@pytest.mark.parametrize("precision", ["fp16", "fp8"])
def test_onnxruntime_runs_a_converted_training_step(precision):
    solder("grad", MLM / "model.onnx", "--optimizer", "sgd", "--lr", 0.1, "-o", "step.onnx")
    solder("optimize", "step.onnx", "-o", "out.onnx", "--precision", precision)
    inputs = tensors(MLM / "test_data_set_0", "input")
    ours, theirs = run_solder("out.onnx", inputs), run_onnxruntime("out.onnx", inputs)
    assert theirs["loss"] == pytest.approx(ours["loss"], rel=5e-3)
    for name, value in ours.items():
        bound = {"rtol": 0.2} if ".fp8." in name else {"rtol": 0, "atol": 0.01}
        np.testing.assert_allclose(theirs[name], value, err_msg=name, **bound)


def test_onnxruntime_optimizes_and_runs_scaled_master_weights():
    flags = ["--precision", "fp8", "--fp8-master", "fp16"]
    solder("optimize", MLM / "model.onnx", "-o", "out.onnx", *flags)
    inputs = tensors(MLM / "test_data_set_0", "input")
    theirs = run_onnxruntime("out.onnx", inputs, optimize=True)
    assert theirs["loss"] == pytest.approx(run_solder("out.onnx", inputs)["loss"], rel=5e-3)


def test_16_bit_parameters_train_on_float32_masters():
    solder("optimize", MLM / "model.onnx", "-o", "half.onnx", "--precision", "bf16")
    data = ["--data", MLM / "test_data_set_0"]
    solder("train", "half.onnx", *data, "--steps", 1, "--checkpoint", "c", "-o", "t.onnx")
    assert {x.dtype.name for name, x in np.load("c").items() if "state/" in name} == {"float32"}
    before, after = (onnx.load(name).graph.initializer for name in ("half.onnx", "t.onnx"))
    assert {w.name: w.data_type for w in after} == {w.name: w.data_type for w in before}


def test_training_resumes_from_a_saved_fp8_graph():
    solder("grad", MLM / "model.onnx", "--optimizer", "adamw", "-o", "step.onnx")
    solder("optimize", "step.onnx", "-o", "0.onnx", "--precision", "fp8", "--fp8-master", "fp16")
    data = ["--data", MLM / "test_data_set_0"]
    whole = solder_json("train", "0.onnx", *data, "--steps", 12)["losses"]
    train(MLM, "-o", "10.onnx", model="0.onnx")
    assert solder_json("train", "10.onnx", *data, "--steps", 2)["losses"] == whole[10:]


def test_a_float32_model_gets_its_weights_back_in_float32():
    losses = train(MLM, "--precision", "fp8", "--fp8-master", "fp16", "-o", "out.onnx")["losses"]
    loss = run_onnxruntime("out.onnx", tensors(MLM / "test_data_set_0", "input"))["loss"]
    assert 0.9 * losses[-1] < loss < losses[-2]


def test_merged_projections_can_be_excluded_by_name():
    def layers(*flags):
        model = ROOT / "models/bert-tiny.onnx"
        report = solder_json("optimize", model, "-o", "out.onnx", "--precision", "fp8", *flags)
        return report["passes"][-1]["rewrites"]

    assert layers() - layers("--fp8-exclude", "*layer.0.*") == 4


def test_fp8_options_need_fp8():
    flags = ["--precision", "fp16", "--fp8-window", 4]
    done = solder("optimize", MLM / "model.onnx", "-o", "out.onnx", *flags, status=2)
    assert "need --precision fp8" in done.stderr


@pytest.mark.parametrize("name", ["fp16-timestep-fourier-features", "qdq-conv-under-fp16"])
def test_angles_and_quantized_ops_keep_their_results(name):
    case = CASES / "hazards" / name
    data = case / "test_data_set_0"
    solder("optimize", case / "model.onnxtxt", "-o", "out.onnx", "--precision", "fp16")
    assert_near(run_onnxruntime("out.onnx", tensors(data, "input")), tensors(data, "output"), 2e-3)


def test_an_angle_that_a_function_takes_stays_float32():
    Path("m.onnxtxt").write_text("""<ir_version: 10, opset_import: ["" : 20, "local" : 1]>
        g (float[1,1] t) => (float[1,1] y) <float[1,1] f = {0.7498942}> {
            a = MatMul(t, f) y = local.wave(a)
        }
        <domain: "local", opset_import: ["" : 20]> wave (x) => (y) { y = Sin(x) }""")
    t = np.float32([[999.3]])
    y = run_solder("m.onnxtxt", {"t": t}, "--precision", "fp16")["y"]
    np.testing.assert_allclose(y, np.sin(t * np.float32(0.7498942)), atol=1e-5)


def test_a_run_that_overflows_writes_nothing():
    Path("m.onnxtxt").write_text("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[1,1] x) => (float[1,1] y) <float[1,1] w = {300}, float k = {0.0001}> {
            h = MatMul(x, w) a = Abs(h) s = Mul(a, k) y = Sigmoid(s)
        }""")
    np.savez("x.npz", x=np.float32([[300]]))
    run = ["run", "m.onnxtxt", "--inputs", "x.npz", "-o", "y.npz", "--precision"]
    assert "float16 overflows in 'h'" in solder(*run, "fp16", status=2).stderr
    assert not Path("y.npz").exists()
    solder(*run, "bf16")
    assert list(np.load("y.npz")) == ["y"]
