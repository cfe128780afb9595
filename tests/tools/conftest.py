import json
import os
import subprocess
from collections.abc import Generator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
import pytest

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests/cases"
BINARY = Path(os.environ.get("SOLDER", ROOT / "build/bin/solder"))
EMULATED = BINARY.parents[1] / "lib/libsolder_cuda_emulated.so"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """With SOLDER_NO_SKIPS, a test that lacks a tool or a back end fails."""
    report = yield
    if "SOLDER_NO_SKIPS" in os.environ and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"SOLDER_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["reference", "cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda" and not EMULATED.exists():
        pytest.skip("built without the CUDA toolkit")
    monkeypatch.setenv("SOLDER_CUDA_BACKEND", str(EMULATED))
    return request.param


@pytest.fixture
def job(in_scratch_folder):
    """The model and the data that `jobs.JOB` trains."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[N,6] x) => (float[N,3] logits) <float r = {0.2}, bool on = {1}> {
          ["/body/0/MatMul"] z = MatMul(x, "onnx::MatMul_7") h = Relu(z) d = Dropout(h, r, on)
          logits = MatMul(d, "head.weight") }""")
    random = np.random.default_rng(0)
    for name, shape in [("onnx::MatMul_7", (6, 9)), ("head.weight", (9, 3))]:
        weight = random.normal(0, 0.3, shape).astype("f")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, "m.onnx")
    Path("data").mkdir()
    x = random.normal(size=(31, 6))
    np.save("data/x.npy", x.astype("f"))
    np.save("data/labels.npy", x[:, :3].argmax(1))


def solder(*args, status=0):
    done = subprocess.run([BINARY, *map(str, args)], capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def solder_json(*args, status=0):
    return json.loads(solder(*args, "--json", status=status).stdout)


def run_solder(model, inputs, *flags):
    np.savez("in.npz", **inputs)
    solder("run", model, "--inputs", "in.npz", "-o", "out.npz", "--no-optimize", *flags)
    with np.load("out.npz") as outputs:
        return dict(outputs)


def run_onnxruntime(model, inputs, *, optimize=False, check=True):
    if check:
        onnx.checker.check_model(model, full_check=True)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(model), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def tensors(folder, kind):
    protos = map(onnx.load_tensor, folder.glob(f"{kind}_*.pb"))
    return {proto.name: onnx.numpy_helper.to_array(proto) for proto in protos}


def assert_close(actual, expected):
    assert expected
    for name, right in expected.items():
        right = np.asarray(right)
        assert np.shape(actual[name]) == right.shape, name
        bound = 1e-4 * np.abs(right).max(initial=0) + 1e-6 if right.dtype.kind == "f" else 0
        np.testing.assert_allclose(actual[name], right, rtol=0, atol=bound, err_msg=name)
