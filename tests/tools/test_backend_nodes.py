"""ONNX's own node tests, from the installed package: each passes, or is refused as unsupported."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
from conftest import BINARY

BATCH = BINARY.with_name("solder_batch")
NODES = Path(onnx.__file__).parent / "backend/test/data/node"
# Their expected values come from NumPy's random numbers.
RANDOM = {"test_training_dropout", "test_training_dropout_default"}
RANDOM |= {f"{name}_mask" for name in RANDOM}
RANDOM |= {case.name for case in NODES.glob("test_bernoulli*")}
# Their expected values contradict the formula of the specification, and ONNX Runtime.
DISPUTED = {f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")}
# Its indices count in a smaller image than the result, unlike ONNX Runtime's and PyTorch's.
DISPUTED |= {"test_maxunpool_export_with_output_shape"}
# They expect 2e-7, the rounding error of a float32 transform, where the result is 0.
DISPUTED |= {"test_dft_inverse", "test_dft_inverse_opset19"}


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


def run_all(cases: list[Path]) -> list[tuple[int, str]]:
    """The exit status of `solder run` on each, and what it printed. See batch.cc."""
    line = "run\t{0}/model.onnx\t--inputs\t{0}/test_data_set_0\t-o\t{0.name}\t--threads\t1\n"
    lines = "".join(map(line.format, cases))
    done = subprocess.run(BATCH, input=lines, capture_output=True, text=True, check=False)
    answers = [answer.split(" ", 1) for answer in done.stdout.split("\0")[:-1]]
    assert done.returncode == 0, f"it stopped at {cases[len(answers) :][:1]}: {done.stderr}"
    return [(int(status), printed) for status, printed in answers]


def outcome(case: Path, status: int, printed: str) -> str:
    if status == 2 and "not supported" in printed:
        return "unsupported"
    if status != 0:
        return f"exit {status}: {printed}"
    expected = outputs_in(case / "test_data_set_0")
    pairs = list(zip(outputs_in(Path(case.name)), expected, strict=True))
    if case.name in RANDOM and all(got.shape == right.shape for got, right in pairs):
        return "random"
    if all(is_close(*pair) for pair in pairs):
        return "passed"
    return "disputed" if case.name in DISPUTED else "wrong"


def test_node_tests_pass_or_are_refused() -> None:
    cases = sorted(NODES.iterdir())
    outcomes = [outcome(case, *answer) for case, answer in zip(cases, run_all(cases), strict=True)]
    fine = ("passed", "unsupported", "random", "disputed")
    print({kind: outcomes.count(kind) for kind in fine})
    bad = [f"{c.name}: {o.strip()}" for c, o in zip(cases, outcomes, strict=True) if o not in fine]
    assert not bad, "\n".join(bad)
    assert outcomes.count("passed") >= 1600
