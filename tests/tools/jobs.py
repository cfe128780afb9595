"""Training jobs that a test watches while they run."""

import subprocess

import numpy as np
from conftest import BINARY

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


def start(*args, launcher=()):
    command = [*launcher, BINARY, *args]
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for_a_step(process):
    assert any(line.startswith("step 3:") for line in process.stdout)


def step_in(checkpoint):
    return int(np.load(checkpoint)["steps"])
