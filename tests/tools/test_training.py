"""`solder train` as a job: checkpoints, signals, and several processes."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from conftest import BINARY, ROOT, run_onnxruntime, solder, solder_json
from jobs import JOB, start, step_in, wait_for_a_step

BERT = ROOT / "models/bert-tiny-mlm/model.onnx"
EMULATED = BINARY.parents[1] / "lib/libsolder_cuda_emulated.so"
pytestmark = pytest.mark.usefixtures("job")


def test_an_inference_model_is_trained_and_written_back():
    done = solder(
        *JOB, "--epochs", 9, "--eval", "data", "--eval-every", 50, "-o", "t.onnx", "--json"
    )
    told = json.loads(done.stdout)
    assert len(told["losses"]) == 9 * 7
    assert [entry["step"] for entry in told["evaluations"]] == [0, 50, 63]
    assert told["evaluations"][0]["accuracy"] < 0.6 < 0.9 < told["evaluations"][-1]["accuracy"]
    assert "'body.0.weight'" in done.stderr
    trained, original = onnx.load("t.onnx").graph, onnx.load("m.onnx").graph
    assert (trained.input, trained.output) == (original.input, original.output)
    assert {w.name for w in trained.initializer} == {"onnx::MatMul_7", "head.weight"}
    guesses = run_onnxruntime("t.onnx", {"x": np.load("data/x.npy")})["logits"].argmax(1)
    assert (guesses == np.load("data/labels.npy")).mean() == pytest.approx(
        told["evaluations"][-1]["accuracy"]
    )
    assert solder_json(*JOB, "--steps", 1, "--freeze", "body.*")["parameters"] == ["head.weight"]


def test_data_beyond_the_memory_is_mapped(monkeypatch):
    for name in ("x", "labels"):
        np.save(f"data/{name}.npy", np.repeat(np.load(f"data/{name}.npy"), 8000, 0))
    np.save("data/x.npy", np.load("data/x.npy").astype("d"))
    monkeypatch.setenv("SOLDER_MEMORY_LIMIT", str(1 << 20))
    assert len(solder_json(*JOB, "--steps", 3)["losses"]) == 3


def test_resuming_runs_the_remainder_bit_for_bit():
    whole = solder_json(*JOB, "--steps", 12, "-o", "a.onnx")["losses"]
    first = solder_json(*JOB, "--steps", 9, "--checkpoint", "c")["losses"]
    assert "exists" in solder(*JOB, "--steps", 9, "--checkpoint", "c", status=2).stderr
    assert (
        first + solder_json(*JOB, "--steps", 12, "--resume", "c", "-o", "b.onnx")["losses"] == whole
    )
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    assert solder_json(*JOB, "--steps", 12, "--resume", "c")["losses"] == []
    shutil.copy("a.onnx", "m.onnx")
    assert "another model" in solder(*JOB, "--steps", 13, "--resume", "c", status=2).stderr


@pytest.mark.parametrize(("version", "flags"), [("v1", JOB[4:]), ("v2", [])])
def test_a_checkpoint_of_each_version_goes_on_as_it_did(version, flags):
    folder = ROOT / "tests/formats/v1/checkpoint"
    job = [folder / "model.onnx", "--data", folder / "data.npz", *flags, "--steps", 12]
    shutil.copy(ROOT / "tests/formats" / version / "checkpoint/step-9.npz", "c")
    losses = solder_json("train", *job, "--resume", "c")["losses"]
    assert losses == pytest.approx(json.loads((folder / "losses.json").read_text()), rel=1e-4)


def test_resuming_keeps_each_setting_that_it_is_not_given():
    flags = ["--accumulate", 2, "--seed", 3, "--clip-norm", 0.1, "--freeze", "body.*"]
    flags += ["--warmup", 2, "--decay", "cosine", "--decay-steps", 9, "--precision", "bf16"]
    whole = solder_json(*JOB, *flags, "--steps", 8)["losses"]
    solder(*JOB, *flags, "--steps", 3, "--checkpoint", "c")
    assert solder_json(*JOB[:4], "--resume", "c", "--steps", 5)["losses"] == whole[3:5]
    faster = solder_json(*JOB[:4], "--resume", "c", "--steps", 8, "--lr", 1)["losses"]
    assert faster[0] == whole[5]
    assert faster[1] != whole[6]
    assert np.load("c")["settings/lr"] == 1


def test_a_run_that_diverges_keeps_a_checkpoint_from_before():
    np.save("data/labels.npy", np.load("data/x.npy")[:, :3])
    job = [*JOB[:4], "--loss", "mse"]
    solder(*job, "--lr", 0.05, "--steps", 40, "--checkpoint", "c.npz")
    before = dict(np.load("c.npz"))
    flags = ["--resume", "c.npz", "--lr", 30, "--steps", 900, "--checkpoint-every", 1]
    assert "c.sound.npz holds step 40" in solder(*job, *flags, status=2).stderr
    assert (np.load("c.sound.npz")["state/head.weight"] == before["state/head.weight"]).all()


def test_a_full_disk_does_not_end_the_run():
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))  # The model fits.

    flags = ["--steps", 6, "--checkpoint", "c", "--checkpoint-every", 2, "-o", "t.onnx"]
    command = list(map(str, [BINARY, *JOB, *flags]))
    done = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=limit_files, check=False
    )
    assert done.stderr.count("training goes on") >= 3
    assert done.returncode == 2
    assert {path.name for path in Path().iterdir()} == {"data", "m.onnx", "t.onnx"}
    solder(*JOB, "--steps", 6, "-o", "whole.onnx")
    assert Path("t.onnx").read_bytes() == Path("whole.onnx").read_bytes()


def test_epochs_count_on_after_a_change_of_batch_size():
    solder(*JOB, "--steps", 8, "--checkpoint", "c")
    job = [*JOB[:7], 13, *JOB[8:], "--resume", "c"]
    assert len(solder_json(*job, "--epochs", 3)["losses"]) == 2 + 3
    assert (np.load("c")["epoch"], np.load("c")["row"]) == (3, 0)
    assert solder_json(*job, "--epochs", 2)["losses"] == []


def test_a_checkpoint_that_cannot_be_written_does_not_cost_the_model():
    Path("gone").mkdir()
    flags = ["--steps", 20000, "--checkpoint", "gone/c", "-o", "t.onnx"]
    with start(*JOB, *flags) as process:
        wait_for_a_step(process)  # It cannot end before its output is read.
        Path("gone").rmdir()
        assert "wrote t.onnx" in process.stdout.read()
        assert "cannot write" in process.stderr.read()
    assert process.returncode == 2


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGPIPE"])
def test_ctrl_c_saves_a_checkpoint(stop):
    with start(*JOB, "--steps", 10**9, "-o", "t.onnx") as process:
        wait_for_a_step(process)
        process.send_signal(signal.Signals[stop])
        assert "--resume t.checkpoint.npz" in process.stdout.read()
    assert process.returncode == 130
    assert not Path("t.onnx").exists()
    steps = ["--steps", step_in("t.checkpoint.npz") + 2]
    assert (
        solder_json(*JOB, *steps, "--resume", "t.checkpoint.npz")["losses"]
        == solder_json(*JOB, *steps)["losses"][-2:]
    )


def test_a_kill_during_a_save_leaves_the_last_checkpoint_whole():
    # Saving takes nearly all of such a run's time.
    solder(*JOB, "--steps", 1, "--checkpoint", "c")
    for attempt in range(8):
        with start(*JOB, "--steps", 10**9, "--resume", "c", "--checkpoint-every", 1) as process:
            assert any(line.startswith("step") for line in process.stdout)
            time.sleep(attempt * 0.0013)
            process.kill()
    steps = ["--steps", step_in("c") + 2]
    assert step_in("c") > 8
    assert (
        solder_json(*JOB, *steps, "--resume", "c")["losses"]
        == solder_json(*JOB, *steps)["losses"][-2:]
    )


def test_a_nan_stops_the_run_and_spares_the_checkpoint():
    x = np.load("data/x.npy")
    x[22] = np.inf
    np.save("data/x.npy", x)
    flags = [
        "--steps",
        9,
        "--no-shuffle",
        "--checkpoint",
        "c",
        "--checkpoint-every",
        2,
        "-o",
        "t.onnx",
    ]
    said = solder(*JOB, *flags, status=2).stderr
    assert "nan at step 5; 4 steps done, and c holds step 4" in said
    assert step_in("c") == 4
    assert not Path("t.onnx").exists()


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    subprocess.run(
        list(map(str, [BINARY, *JOB, "--steps", 4])), stdout=theirs, stderr=theirs, check=True
    )
    os.close(theirs)
    shown = b""
    while b"4/4" not in shown or not shown.endswith(b"\n"):
        shown += os.read(ours, 4096)
    os.close(ours)
    assert b"[####################] 4/4  loss " in shown
    assert b"steps/s  0:00:00 left" in shown
    assert b"step 1:" not in shown


def test_mistakes_are_named_before_the_first_step():
    for flags, words in [
        (["-o", "missing/t.onnx"], "cannot write"),
        (["--labels", "y"], "no input 'labels'"),
        (["--loss-output", "z"], "no output 'z'"),
        (["--freeze", "*"], "nothing to train"),
        (["--momentum", 0.9], "momentum is for SGD"),
        (["--checkpoint-every", 1], "needs --checkpoint"),
        (["--memory-limit", "2kB"], "a step needs"),
        (["--timeout", 0], "above 0"),
    ]:
        done = solder(*JOB, "--steps", 1, *flags, status=2)
        assert words in done.stderr
        assert "step 1" not in done.stdout
    for label in (-1, 3):
        np.save("data/labels.npy", np.where(np.arange(31) == 29, label, 0))
        assert f"has {label} in row 29" in solder(*JOB, "--steps", 1, status=2).stderr
    np.save("data/labels.npy", np.zeros(30, int))
    assert "30 rows" in solder(*JOB, "--steps", 1, status=2).stderr
