"""ONNX's own node tests, from the installed package: each passes, or is refused as unsupported."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from conftest import BINARY

NODES = Path(onnx.__file__).parent / "backend/test/data/node"
# Their expected values come from NumPy's random numbers.
RANDOM = {"test_training_dropout", "test_training_dropout_default"}
RANDOM |= {f"{name}_mask" for name in RANDOM}


def outputs_in(folder):
    files = sorted(folder.glob("output_*.pb"), key=lambda file: int(file.stem.split("_")[1]))
    return [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


def is_close(got, right):
    if (got.dtype, got.shape) != (right.dtype, right.shape):
        return False
    if right.dtype.kind in "iub":
        return np.array_equal(got, right)
    # ONNX's own tolerances: 1e-3, and two steps of bfloat16.
    rtol = 2**-6 if right.dtype.name == "bfloat16" else 1e-3
    return np.allclose(got.astype("d"), right.astype("d"), rtol, 1e-7, equal_nan=True)


def outcome(case, scratch):
    data, out = case / "test_data_set_0", scratch / case.name
    command = [BINARY, "run", case / "model.onnx", "--inputs", data, "-o", out, "--threads", "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 2 and "not supported" in done.stderr:
        return "unsupported"
    if done.returncode != 0:
        return f"exit {done.returncode}: {done.stderr}"
    pairs = list(zip(outputs_in(out), outputs_in(data), strict=True))
    if case.name in RANDOM and all(got.shape == right.shape for got, right in pairs):
        return "random"
    return "passed" if all(is_close(*pair) for pair in pairs) else "wrong"


def test_node_tests_pass_or_are_refused(tmp_path):
    cases = sorted(NODES.iterdir())
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda case: outcome(case, tmp_path), cases))
    fine = ("passed", "unsupported", "random")
    print({kind: outcomes.count(kind) for kind in fine})
    bad = [f"{c.name}: {o.strip()}" for c, o in zip(cases, outcomes, strict=True) if o not in fine]
    assert not bad, "\n".join(bad)
    assert outcomes.count("passed") >= 1100
