"""Training in several processes, on the cpu and on emulated GPUs."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import BINARY, EMULATED, ROOT, solder, solder_json
from jobs import JOB, start, step_in, wait_for_a_step
from onnx.numpy_helper import to_array

BERT = ROOT / "models/bert-tiny-mlm/model.onnx"
MPIRUN = shutil.which("mpirun", path=f"{sys.prefix}/bin")
SHARDED = "--shard-optimizer"
FOREVER = [*JOB, "--threads", 1, "--steps", 10**9]
WITH_PID = ["sh", "-c", 'echo $$ > pid; exec "$@"', "sh", BINARY]

pytestmark = [
    pytest.mark.usefixtures("job"),
    pytest.mark.skipif(
        not MPIRUN or not (BINARY.parents[1] / "lib/libsolder_mpi.so").exists(),
        reason="built without MPI",
    ),
]
needs_cuda = pytest.mark.skipif(not EMULATED.exists(), reason="built without the CUDA toolkit")
CUDA = pytest.param("cuda", marks=needs_cuda)


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setenv("SOLDER_CUDA_BACKEND", str(EMULATED))


def ranks(count):
    shared_memory = ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    return [MPIRUN, "--allow-run-as-root", "--oversubscribe", *shared_memory, "-n", count]


def together(*args, count=2):
    with start(*args, "--threads", 1, "--json", launcher=ranks(count)) as process:
        out, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    return json.loads(out)


def failure_of(*args, count=1, meanwhile=None):
    with start(*args, launcher=ranks(count)) as process:
        try:
            if meanwhile:
                wait_for_a_step(process)
                meanwhile(process)
            _, errors = process.communicate(timeout=120)
        finally:
            process.terminate()
    assert process.returncode > 0
    return errors


def signal_other_rank(number):
    os.kill(int(Path("pid").read_text()), number)


def states_in(checkpoint):
    return {name: x for name, x in np.load(checkpoint).items() if name.startswith("state/")}


def test_two_ranks_train_as_one_does():
    alone = solder_json(*JOB, "--steps", 9, "--eval", "data", "-o", "one.onnx")
    told = together(*JOB, "--steps", 9, "--eval", "data", "-o", "two.onnx")
    assert told["losses"] == pytest.approx(alone["losses"], rel=2e-5)
    assert told["evaluations"][1] == pytest.approx(alone["evaluations"][1], rel=2e-5)
    solder("verify", "one.onnx", "two.onnx")
    together(*JOB, "--steps", 4, "--checkpoint", "c")
    assert together(*JOB, "--steps", 9, "--resume", "c")["losses"] == told["losses"][4:]


def test_two_ranks_weigh_a_models_own_loss_by_its_labels():
    ids = np.random.default_rng(0).integers(1, 50, (5, 6))
    labels = np.where(ids % 3 == 0, ids, -100)
    labels[3:] = -100
    ones = np.ones_like(ids)
    np.savez("d.npz", input_ids=ids, attention_mask=ones, token_type_ids=0 * ones, labels=labels)
    job = ["train", BERT, "--data", "d.npz", "--steps", 4, "--lr", 0.1]
    assert together(*job)["losses"] == pytest.approx(solder_json(*job)["losses"], rel=2e-5)


# Batches of five rows make uneven parts, and an epoch's last, of one row, leaves ranks with none.
@needs_cuda
@pytest.mark.parametrize(
    ("count", "flags", "precision", "tolerance"),
    [
        (2, [SHARDED, "--accumulate", 2], "fp32", 2e-5),
        (3, [], "fp32", 2e-5),
        (4, [], "bf16", 2**-7),
        (3, [SHARDED], "bf16", 2**-7),
        (2, ["--accumulate", 2], "fp16", 2**-10),
        (4, [SHARDED], "fp16", 2**-10),
    ],
)
def test_gpus_train_as_one_does(count, flags, precision, tolerance):
    job = [*JOB, "--steps", 9, "--device", "cuda", "--precision", precision, *flags]
    alone = solder_json(*job)["losses"]
    assert together(*job, count=count)["losses"] == pytest.approx(alone, rel=tolerance)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_sharded_checkpoint_is_whole_and_resumes_on_other_ranks(device):
    job = [*JOB, "--clip-norm", 0.5, "--device", device]
    expected = solder_json(*JOB, "--clip-norm", 0.5, "--steps", 9)["losses"]
    solder(*JOB, "--clip-norm", 0.5, "--steps", 4, "--checkpoint", "one")
    together(*job, SHARDED, "--steps", 4, "--checkpoint", "four", count=4)
    one, four = states_in("one"), states_in("four")
    assert one.keys() == four.keys()
    for name, state in one.items():
        np.testing.assert_allclose(four[name], state, rtol=1e-3, atol=1e-7, strict=True)
    rest = together(*job, "--steps", 9, "--resume", "four", "--checkpoint", "two")["losses"]
    assert rest == pytest.approx(expected[4:], rel=2e-5)
    alone = solder_json(*JOB, "--steps", 9, "--resume", "four")["losses"]
    assert alone == pytest.approx(expected[4:], rel=2e-5)


def test_ranks_agree_on_an_overflow_that_one_of_them_meets():
    x = np.load("data/x.npy")
    x[0] *= 3000
    np.save("data/x.npy", x)
    job = [*JOB, "--steps", 3, "--no-shuffle", "--precision", "fp16"]
    alone, told = solder_json(*job), together(*job, SHARDED)
    assert told["skipped_steps"] == alone["skipped_steps"] == 1
    assert told["loss_scale"] == alone["loss_scale"]
    assert told["losses"] == pytest.approx(alone["losses"], rel=2**-10)


def test_a_graph_with_its_own_optimizer_is_sharded():
    settings = ["--optimizer", "sgd", "--lr", 0.1, "--momentum", 0.9, "--clip-norm", 0.5]
    solder("grad", "m.onnx", "--loss", "cross-entropy", *settings, "-o", "g.onnx")
    job = ["train", "g.onnx", "--data", "data", "--batch-size", 5, "--steps", 9]
    alone = solder_json(*job, "-o", "one.onnx")["losses"]
    told = together(*job, SHARDED, "-o", "three.onnx", count=3)
    assert told["losses"] == pytest.approx(alone, rel=2e-5)
    one, three = (onnx.load(name).graph.initializer for name in ("one.onnx", "three.onnx"))
    for a, b in zip(one, three, strict=True):
        np.testing.assert_allclose(to_array(b), to_array(a), rtol=1e-3, atol=1e-6, strict=True)


def test_a_checkpoint_of_one_batch_resumes_on_other_ranks():
    job = ["train", "m.onnx", "--data", "data", "--loss", "cross-entropy", "--optimizer", "adamw"]
    expected = solder_json(*job, "--steps", 6)["losses"]
    solder(*job, "--steps", 2, "--checkpoint", "c")
    told = together(*job, "--steps", 4, "--resume", "c")["losses"]
    told += solder_json(*job, "--steps", 6, "--resume", "c")["losses"]
    assert told == pytest.approx(expected[2:], rel=2e-5)


@pytest.mark.parametrize("flags", [[], [SHARDED]])
def test_a_signal_to_mpirun_saves_a_checkpoint(flags):
    with start(*FOREVER, *flags, "--checkpoint", "c", launcher=ranks(2)) as process:
        try:
            wait_for_a_step(process)
            process.send_signal(signal.SIGUSR1)
            process.communicate(timeout=120)
        finally:
            process.terminate()
    assert process.returncode == 130
    assert step_in("c") >= 3


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM"])
def test_a_step_that_mpirun_cuts_short_leaves_the_one_before(stop):
    def cut_short(process):
        signal_other_rank(signal.SIGSTOP)  # So the step cannot end.
        process.send_signal(signal.Signals[stop])

    failure_of(*FOREVER, ":", "-n", 1, *WITH_PID, *FOREVER, meanwhile=cut_short)
    assert step_in("m.checkpoint.npz") >= 3


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("SIGKILL", "rank 2"), ("SIGSTOP", "rank 2 kept the others waiting for 8 seconds")],
)
def test_a_rank_that_dies_or_hangs_is_named_and_ends_the_job(device, fault, words):
    job = [*JOB, "--device", device, SHARDED]
    together(*job, "--steps", 1, "--checkpoint", "c", count=3)  # It also compiles the kernels.
    job += ["--threads", 1, "--steps", 10**9, "--resume", "c", "--checkpoint-every", 1]
    job += ["--timeout", 8]
    words_of_job = [*job, ":", "-n", 1, *WITH_PID, *job]
    said = failure_of(
        *words_of_job, count=2, meanwhile=lambda _: signal_other_rank(signal.Signals[fault])
    )
    assert words in said
    last = step_in("c")
    assert last >= 3
    assert solder_json(*JOB, "--resume", "c", "--steps", last + 1, "--device", "cpu")["losses"]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ([*FOREVER, "--resume", "missing"], "on rank 1: "),
        ([*FOREVER[:-1], 5], "rank 1 of this job has ended"),
    ],
)
def test_a_rank_that_ends_ends_the_job(other, words):
    assert words in failure_of(*FOREVER, ":", "-n", 1, BINARY, *other)


@needs_cuda
@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("GPUS", "1", "ranks 0 and 1 have the same GPU"),
        ("FAULT", "network", "NCCL: a call to another GPU failed"),
    ],
)
def test_faults_of_the_gpus_end_the_job(monkeypatch, variable, value, words):
    monkeypatch.setenv(f"SOLDER_EMULATED_{variable}", value)
    assert words in failure_of(*JOB, "--device", "cuda", "--steps", 9, count=2)


@needs_cuda
def test_the_stand_in_refuses_ranks_whose_calls_differ():
    job = [*JOB, "--device", "cuda", "--steps", 9]
    said = failure_of(*job, ":", "-n", 1, BINARY, *job, "--freeze", "head.weight")
    assert "calls to NCCL differ" in said


def test_a_launcher_whose_processes_do_not_meet_is_an_error(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    said = solder(*JOB, "--steps", 1, "-o", "t.onnx", status=2).stderr
    assert "has 2 processes, but MPI has joined 1" in said
    assert not Path("t.onnx").exists()


def test_one_process_does_not_load_mpi(monkeypatch):
    monkeypatch.setenv("LD_DEBUG", "files")
    loaded = solder(*JOB, "--steps", 1).stderr
    assert "libsolder.so" in loaded
    assert "libmpi" not in loaded
