"""Fine-tuning MiniLM on text of uneven length, from Python, beside PyTorch.

As a program it is one contestant: uneven.py KIND THREADS. It talks like worker.cc, and answers
"memory" with its peak in MiB, and what it had before it began to train.
"""

import itertools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from arena import Contest, Contestant, print_table, require_close
from workloads import MINILM, RATE

KINDS = {"solder": "Solder", "eager": "PyTorch eager", "compile": "torch.compile"}
ROWS, LONGEST, ROUNDS, STEPS = 16, 256, 5, 4
SPEED_TARGET, MEMORY_TARGET = 1.4, 0.7
Batch = dict[str, Any]
Step = Callable[[Batch], float]


def batch_number(number: int) -> Batch:
    """Half of the texts are under 40 tokens, and a few are long, as in reviews."""
    random = np.random.default_rng(number)
    lengths = random.lognormal(np.log(40), 0.6, (ROWS, 1)).clip(4, LONGEST).astype(int)
    mask = (np.arange(lengths.max()) < lengths).astype(np.int64)
    ids = random.integers(1000, 20000, mask.shape) * mask
    arrays = {"input_ids": ids, "attention_mask": mask, "labels": random.integers(2, size=ROWS)}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def classifier() -> Any:
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)


def step_of(kind: str, module: Any, threads: int) -> Step:
    if kind == "solder":
        import solder.torch

        return solder.torch.Trainer(
            module, batch_number(0), optimizer="adamw", lr=RATE, threads=threads
        ).step
    forward = torch.compile(module, dynamic=True) if kind == "compile" else module
    optimizer = torch.optim.AdamW(module.parameters(), RATE, fused=True)

    def step(batch: Batch) -> float:
        optimizer.zero_grad()
        loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


def peak_mebibytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def contend(kind: str, threads: int) -> None:
    torch.set_num_threads(threads)
    module, batches = classifier().train(), map(batch_number, itertools.count())
    before, start = peak_mebibytes(), time.perf_counter()
    step = step_of(kind, module, threads)
    step(next(batches))
    print(time.perf_counter() - start, flush=True)
    for line in sys.stdin:
        if line.strip() == "memory":
            print(peak_mebibytes(), before, flush=True)
            continue
        for batch in itertools.islice(batches, int(line)):
            start = time.perf_counter()
            step(batch)
            print(1e3 * (time.perf_counter() - start), end=" ")
        print(flush=True)


def check(threads: int) -> None:
    """With dropout off, since each draws its own masks."""
    steps = (step_of(kind, classifier(), threads) for kind in ("solder", "eager"))
    ours, right = ([step(batch_number(i)) for i in range(3)] for step in steps)
    require_close(ours, np.array(right), "fine-tuning on uneven text: the losses")


def run(folder: Path, threads: int) -> None:
    check(threads)
    with Contest(folder, threads) as contest, TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        timed = contest.contestants
        for kind in KINDS:
            timed[kind] = Contestant([sys.executable, __file__, kind, threads])
        contest.run(warmup=2, rounds=ROUNDS, steps=STEPS)
        memory = {kind: timed[kind].ask("memory") for kind in KINDS}
    means = {kind: float(np.mean(timed[kind].times)) for kind in KINDS}
    peaks = {kind: peak for kind, (peak, _) in memory.items()}
    added = {kind: peak - before for kind, (peak, before) in memory.items()}
    rival = min("eager", "compile", key=means.__getitem__)

    def row(title: str, figures: dict[str, float], ratio: float, target: float) -> list[str]:
        return [title, *(f"{x:.0f}" for x in figures.values()), f"{ratio:.2f}", f"{target:g}"]

    print_table(
        ["Uneven text", *KINDS.values(), "Ratio", "Target"],
        [
            row("Mean step, ms", means, means[rival] / means["solder"], SPEED_TARGET),
            row("Peak of the process, MiB", peaks, peaks["solder"] / peaks[rival], MEMORY_TARGET),
            row("Of that, training's", added, added["solder"] / added[rival], MEMORY_TARGET),
            ["To the first step, s", *(f"{timed[k].greeting:.1f}" for k in KINDS), "", ""],
        ],
    )


if __name__ == "__main__":
    contend(sys.argv[1], int(sys.argv[2]))
