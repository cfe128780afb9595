"""Contestants in processes of their own, which take turns."""

import signal
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]


class Contestant:
    """It is stopped between its turns, since idle threads of OpenMP and ONNX Runtime spin."""

    def __init__(self, command: list[object]) -> None:
        words = [str(word) for word in command]
        self.process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.times: list[float] = []
        self.greeting = self.answer()[0]  # What it says once it is ready.

    def answer(self) -> list[float]:
        assert self.process.stdout
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.process.args!r} failed")
        self.process.send_signal(signal.SIGSTOP)
        return [float(word) for word in line.split()]

    def ask(self, request: object) -> list[float]:
        self.process.send_signal(signal.SIGCONT)
        print(request, file=self.process.stdin, flush=True)
        return self.answer()

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def spread(self) -> float:
        """Half the distance between the quartiles, relative to the median."""
        low, _, high = statistics.quantiles(self.times)
        return (high - low) / 2 / self.median


@dataclass
class Contest:
    """All run the same work, on the inputs in `folder`."""

    folder: Path
    threads: int
    device: str = "cpu"
    contestants: dict[str, Contestant] = field(default_factory=dict)

    def __enter__(self) -> "Contest":
        return self

    def __exit__(self, *_: object) -> None:
        for contestant in self.contestants.values():
            contestant.process.kill()
            contestant.process.wait()

    def add(self, name: str, kind: str, work: object) -> None:
        files = [work, self.folder / "inputs.npz", self.folder / f"{name}.npz"]
        solder = [ROOT / "build/bin/solder_bench_worker", *files, self.device, self.threads, kind]
        peer = [sys.executable, Path(__file__).with_name("peer.py"), kind, *files, self.threads]
        self.contestants[name] = Contestant(solder if kind in ("fused", "unfused") else peer)

    def result(self, name: str) -> Any:
        return np.load(self.folder / f"{name}.npz")["y"]

    def check(self, right: Any) -> None:
        for name in self.contestants:
            require_close(self.result(name), right, f"{self.folder.name}: {name}")

    def run(self, warmup: int, rounds: int, steps: int) -> None:
        for contestant in self.contestants.values():
            contestant.ask(warmup)
        for _ in range(rounds):
            for contestant in self.contestants.values():
                contestant.times += contestant.ask(steps + 1)[1:]  # The first finds cold caches.


def require_close(got: Any, right: Any, who: str) -> None:
    error = np.abs(np.asarray(got) - right).max()
    if not error <= 1e-4 * np.abs(right).max() + 1e-6:
        sys.exit(f"{who} is off by {error}")


def solder(*arguments: object) -> str:
    command = [str(word) for word in (ROOT / "build/bin/solder", *arguments, "--json")]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def print_table(header: list[str], rows: list[list[str]]) -> None:
    lines = ["| " + " | ".join(row) + " |" for row in [header, *rows]]
    print(lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n", flush=True)
