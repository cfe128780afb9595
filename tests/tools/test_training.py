"""`solder train` as a job: checkpoints, signals, and several processes."""

import json
import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from conftest import BINARY, ROOT, run_onnxruntime, solder, solder_json

BERT = ROOT / "models/bert-tiny-mlm/model.onnx"
MPIRUN = shutil.which("mpirun", path=f"{sys.prefix}/bin")
EMULATED = BINARY.parents[1] / "lib/libsolder_cuda_emulated.so"
JOB = [
    "train",
    "m.onnx",
    "--data",
    "data",
    "--loss",
    "cross-entropy",
    "--batch-size",
    5,
    "--optimizer",
    "adamw",
    "--lr",
    0.05,
]
needs_mpi = pytest.mark.skipif(
    not MPIRUN or not (BINARY.parents[1] / "lib/libsolder_mpi.so").exists(),
    reason="built without MPI",
)


@pytest.fixture(autouse=True)
def job(in_scratch_folder):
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


def start(*args, launcher=()):
    command = [*launcher, BINARY, *args]
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for_a_step(process):
    assert any(line.startswith("step 3:") for line in process.stdout)


def step_in(checkpoint):
    return int(np.load(checkpoint)["steps"])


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
        (["--accumulate", 2, "--precision", "fp16"], "use bfloat16"),
    ]:
        done = solder(*JOB, "--steps", 1, *flags, status=2)
        assert words in done.stderr
        assert "step 1" not in done.stdout
    for label in (-1, 3):
        np.save("data/labels.npy", np.where(np.arange(31) == 29, label, 0))
        assert f"has {label} in row 29" in solder(*JOB, "--steps", 1, status=2).stderr
    np.save("data/labels.npy", np.zeros(30, int))
    assert "30 rows" in solder(*JOB, "--steps", 1, status=2).stderr


def ranks(count):
    shared_memory = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    return [MPIRUN, "--allow-run-as-root", "--oversubscribe", *shared_memory, "-n", count]


def together(*args):
    with start(*args, "--threads", 1, "--json", launcher=ranks(2)) as process:
        out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return json.loads(out)


@needs_mpi
def test_two_ranks_train_as_one_does():
    alone = solder_json(*JOB, "--steps", 9, "--eval", "data", "-o", "one.onnx")
    told = together(*JOB, "--steps", 9, "--eval", "data", "-o", "two.onnx")
    assert told["losses"] == pytest.approx(alone["losses"], rel=2e-5)
    assert told["evaluations"][1] == pytest.approx(alone["evaluations"][1], rel=2e-5)
    solder("verify", "one.onnx", "two.onnx")
    together(*JOB, "--steps", 4, "--checkpoint", "c")
    assert together(*JOB, "--steps", 9, "--resume", "c")["losses"] == told["losses"][4:]


@needs_mpi
def test_a_signal_to_mpirun_saves_a_checkpoint():
    forever = [*JOB, "--threads", 1, "--steps", 10**9, "--checkpoint", "c"]
    with start(*forever, launcher=ranks(2)) as process:
        try:
            wait_for_a_step(process)
            process.send_signal(signal.SIGUSR1)
            process.communicate(timeout=120)
        finally:
            process.terminate()
    assert process.returncode == 130
    assert step_in("c") >= 3


@needs_mpi
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM"])
def test_a_step_that_mpirun_cuts_short_leaves_the_one_before(stop):
    forever = [*JOB, "--threads", 1, "--steps", 10**9]
    other = ["sh", "-c", 'echo $$ > pid; exec "$@"', "sh", BINARY, *forever]
    with start(*forever, ":", "-n", 1, *other, launcher=ranks(1)) as process:
        try:
            wait_for_a_step(process)
            os.kill(int(Path("pid").read_text()), signal.SIGSTOP)  # So the step cannot end.
            process.send_signal(signal.Signals[stop])
            process.communicate(timeout=120)
        finally:
            process.terminate()
    assert step_in("m.checkpoint.npz") >= 3


@needs_mpi
def test_a_launcher_whose_processes_do_not_meet_is_an_error(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    said = solder(*JOB, "--steps", 1, "-o", "t.onnx", status=2).stderr
    assert "has 2 processes, but MPI has joined 1" in said
    assert not Path("t.onnx").exists()


@needs_mpi
def test_two_ranks_weigh_a_models_own_loss_by_its_labels():
    ids = np.random.default_rng(0).integers(1, 50, (5, 6))
    labels = np.where(ids % 3 == 0, ids, -100)
    labels[3:] = -100
    ones = np.ones_like(ids)
    np.savez("d.npz", input_ids=ids, attention_mask=ones, token_type_ids=0 * ones, labels=labels)
    job = ["train", BERT, "--data", "d.npz", "--steps", 4, "--lr", 0.1]
    assert together(*job)["losses"] == pytest.approx(solder_json(*job)["losses"], rel=2e-5)


@needs_mpi
@pytest.mark.skipif(not EMULATED.exists(), reason="built without the CUDA toolkit")
def test_two_ranks_on_emulated_cuda(monkeypatch):
    monkeypatch.setenv("SOLDER_CUDA_BACKEND", str(EMULATED))
    told = together(*JOB, "--steps", 8, "--device", "cuda")
    assert told["losses"] == pytest.approx(solder_json(*JOB, "--steps", 8)["losses"], rel=2e-5)


@needs_mpi
@pytest.mark.parametrize("how", ["killed", "refused", "done early"])
def test_a_rank_that_ends_ends_the_job(how):
    forever = [*JOB, "--threads", 1, "--steps", 10**9]
    other = {
        "killed": ["sh", "-c", 'echo $$ > pid; exec "$@"', "sh", BINARY, *forever],
        "refused": [BINARY, *forever, "--resume", "missing"],
        "done early": [BINARY, *forever[:-1], 5],
    }[how]
    with start(*forever, ":", "-n", 1, *other, launcher=ranks(1)) as process:
        try:
            if how == "killed":
                wait_for_a_step(process)
                os.kill(int(Path("pid").read_text()), signal.SIGKILL)
            process.communicate(timeout=120)
        finally:
            process.terminate()
    assert process.returncode > 0


def test_one_process_does_not_load_mpi(monkeypatch):
    monkeypatch.setenv("LD_DEBUG", "files")
    loaded = solder(*JOB, "--steps", 1).stderr
    assert "libsolder.so" in loaded
    assert "libmpi" not in loaded
