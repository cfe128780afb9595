import numpy as np
import pytest
from conftest import BINARY, CASES, assert_close, run_solder, solder, solder_json, tensors

EMULATED = BINARY.parents[1] / "lib/libsolder_cuda_emulated.so"
BERT = CASES / "models/bert-ts-14"
pytestmark = pytest.mark.skipif(not EMULATED.exists(), reason="built without the CUDA toolkit")


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setenv("SOLDER_CUDA_BACKEND", str(EMULATED))


def run_bert(*flags, status=0):
    data = BERT / "test_data_set_0"
    return solder(
        "run", BERT / "model.onnx", "--inputs", data, "-o", "out.npz", *flags, status=status
    )


def test_runs_a_transformer_with_no_fallback():
    assert run_bert("--device", "cuda").stderr == ""
    assert_close(np.load("out.npz"), tensors(BERT / "test_data_set_0", "output"))


def test_trains_as_the_cpu_does():
    solder("example", "feedforward", "--shape", "x=2x5x12", "--dropout", 0.3, "-o", "m.onnx")
    np.savez("x.npz", x=np.random.default_rng(0).random((2, 5, 12), np.float32))
    train = ["train", "m.onnx", "--data", "x.npz", "--steps", 4, "--optimizer", "adamw"]
    assert_close(solder_json(*train, "--device", "cuda"), {"losses": solder_json(*train)["losses"]})


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("SOLDER_EMULATED_FAULT", "no_driver", "no NVIDIA driver"),
        ("SOLDER_EMULATED_FAULT", "no_device", "finds no GPU"),
        ("SOLDER_EMULATED_FAULT", "cudaGraphLaunch", "cudaGraphLaunch failed"),
        ("SOLDER_EMULATED_MEMORY", str((32 << 20) + 4096), "out of GPU memory"),
        ("SOLDER_CUDA_BACKEND", "./missing.so", "cannot load the CUDA back end"),
        ("SOLDER_CUDA_BACKEND", "libm.so.6", "is not a Solder back end"),
    ],
)
def test_refuses_and_never_switches_to_the_cpu(monkeypatch, tmp_path, variable, value, words):
    monkeypatch.setenv(variable, value)
    assert words in run_bert("--device", "cuda", status=2).stderr
    assert not (tmp_path / "out.npz").exists()


def test_a_gpu_that_fails_is_not_reported_as_an_unverified_model(monkeypatch, tmp_path):
    monkeypatch.setenv("SOLDER_EMULATED_FAULT", "cudaGraphLaunch")
    done = solder("optimize", BERT / "model.onnx", "-o", "out.onnx", "--device", "cuda", status=2)
    assert "cudaGraphLaunch failed" in done.stderr
    assert not (tmp_path / "out.onnx").exists()


def test_the_cpu_needs_no_module(monkeypatch):
    monkeypatch.setenv("SOLDER_CUDA_BACKEND", "./missing.so")
    inputs = tensors(BERT / "test_data_set_0", "input")
    assert_close(
        run_solder(BERT / "model.onnx", inputs), tensors(BERT / "test_data_set_0", "output")
    )


def test_tf32_is_for_cuda():
    assert "--tf32 needs --device cuda" in run_bert("--tf32", status=2).stderr
