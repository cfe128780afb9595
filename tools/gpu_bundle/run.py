#!/usr/bin/env python3
"""Test and time Solder's CUDA back end on this machine's GPU, and print one table."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

TOP = Path(__file__).resolve().parent
SECONDS = {"models": 570, "attention": 240, "checks": 570}

# Each is inputs, nodes, outputs, and the bytes moved for each element of an [R,C] matrix.
X = "float[{R},{C}] x"
HALVES = "bfloat16[{R},{C}] x, bfloat16[{R},{C}] z"
DROPOUT = (
    "r = Constant<value_float=0.1>() on = Constant<value=bool {1}>() d, mask = Dropout(h, r, on)"
)
KERNELS = {
    "bias + GELU + dropout": (
        X + ", float[{C}] b",
        f"s = Add(x, b) h = Gelu(s) {DROPOUT}",
        "d, mask",
        9,
    ),
    "dropout + residual + norm": (
        X + ", float[{R},{C}] h, float[{C}] b",
        f"{DROPOUT} s = Add(d, x) y = LayerNormalization(s, b, b)",
        "y, mask, s",
        17,
    ),
    "gate, bfloat16": (HALVES, "s = Sigmoid(x) a = Mul(x, s) y = Mul(a, z)", "y", 6),
    "GELU, bfloat16": ("bfloat16[{R},{C}] x", "y = Gelu(x)", "y", 4),
    "layer norm": (X + ", float[{C}] s", "y = LayerNormalization(x, s, s)", "y", 8),
    "layer norm backward": (
        X + ", float[{R},{C}] d, float[{C}] s",
        'y, ds, dt = solder.LayerNormalizationGrad<inputs="dy,y,x,scale,shift">(d, x, x, s, s)',
        "y, ds, dt",
        12,
    ),
    "softmax": (X, "y = Softmax(x)", "y", 8),
    "column sums": (X, "k = Constant<value_ints=[0]>() y = ReduceSum(x, k)", "y", 4),
    "add": (X + ", float[{R},{C}] z", "y = Add(x, z)", "y", 12),
    "transpose": (X, "y = Transpose(x)", "y", 8),
}
COPY = (X, "y = Identity(x)", "y", 8)

# Batch, heads, heads of the keys, length, head size and dropout ratio.
ATTENTIONS = {
    "GPT-2": (8, 12, 12, 1024, 64, 0.1),
    "TinyLlama": (2, 32, 4, 2048, 64, 0.0),
    "Llama 8B": (1, 32, 8, 4096, 128, 0.0),
}
CAUSAL_ATTENTION = """<ir_version: 10, opset_import: ["": 22, "solder": 1]>
g (bfloat16[{0},{1},{3},{4}] q, bfloat16[{0},{2},{3},{4}] k, bfloat16[{0},{2},{3},{4}] v,
   bfloat16[{0},{1},{3},{4}] dy) => (y, dq, dk, dv)
<int64[2] sizes = {{{3},{3}}}, int64 one = {{1}}> {{
  low = ConstantOfShape<value = float[1] {{-3e38}}>(sizes)
  b = Trilu(low, one)
  y, w{mask} = solder.FusedAttention<{settings}>(q, k, v, b)
  dq, dk, dv = solder.FusedAttentionGrad<{settings}, inputs = "dy,y,weights{named},q,k,v,bias">
    (dy, y, w{mask}, q, k, v, b)
}}"""


class Failed(Exception):
    pass


class Run:
    def __init__(self, emulated: bool, out: Path, scratch: Path) -> None:
        self.emulated, self.out, self.scratch = emulated, out.resolve(), scratch
        self.deadline = 0.0
        self.rows: list[tuple[str, str, str]] = []
        self.log = out / "log.txt"
        self.log.write_text("")
        self.copy_rate = 0.0
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        module = "libsolder_cuda_emulated.so" if emulated else "libsolder_cuda.so"
        self.env = {**os.environ, "PATH": f"{os.environ.get('PATH', os.defpath)}:{toolkit}/bin"}
        libraries = [os.environ.get("LD_LIBRARY_PATH"), str(toolkit / "lib64")]
        self.solder_env = {
            "LD_LIBRARY_PATH": ":".join(filter(None, libraries)),
            "SOLDER_CUDA_BACKEND": str(TOP / "lib" / module),
            "SOLDER_SOURCE_DIR": str(TOP),
            "SOLDER_CACHE_DIR": os.environ.get("SOLDER_CACHE_DIR", str(scratch / "kernels")),
        }

    def call(self, *command: object, seconds: float = 90, is_solder: bool = True) -> str:
        words = [str(word) for word in command]
        left = min(seconds, self.deadline - time.monotonic())
        if left <= 0:
            raise Failed("no time was left")
        with subprocess.Popen(
            words,
            env=self.env | self.solder_env if is_solder else self.env,
            cwd=self.scratch,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                out, err = process.communicate(timeout=left)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                out, err = process.communicate()
                err += f"\nstopped after {left:.0f} s"
        with self.log.open("a") as log:
            log.write(f"$ {' '.join(words)}\n{out}{err}\n")
        if process.returncode != 0 or "so it is not used" in err:
            raise Failed((err.strip() or out.strip() or "it crashed").splitlines()[-1])
        return out

    def attempt(self, name: str, action: Callable[[], tuple[str, str]]) -> None:
        print(f"{name} ...", flush=True)
        try:
            self.rows.append((name, *action()))
        except (Failed, OSError) as error:
            self.rows.append((name, "FAILED", str(error)))

    def against(self, target: float, ratio: float) -> str:
        return "emulated" if self.emulated else "met" if ratio >= target else "below target"

    def card(self) -> tuple[str, str]:
        if self.emulated:
            return "emulated", "the times below say nothing about any GPU"
        query = "--query-gpu=name,driver_version"
        return "ok", self.call("nvidia-smi", query, "--format=csv,noheader").strip()

    def tests(self, pattern: str, *wrapper: str) -> tuple[str, str]:
        # The first to run compiles some 1,500 kernels.
        out = self.call(
            *wrapper, TOP / "bin/solder_tests", f"--gtest_filter={pattern}", seconds=300
        )
        passed = re.search(r"PASSED  \] ([1-9]\d*)", out)
        if not passed or "SKIPPED" in out:
            raise Failed("they were skipped: the CUDA device cannot be used")
        return "ok", f"{passed[1]} passed"

    def nccl(self) -> tuple[str, str]:
        """A process for each GPU. Their collectives are nodes of the captured step."""
        count = 1 if self.emulated else len(self.call("nvidia-smi", "-L").splitlines())
        meeting = self.scratch / "meeting"
        meeting.write_bytes(b"")
        job = ("env", f"SOLDER_TEST_MEETING={meeting}", f"SOLDER_TEST_RANKS={count}")

        def take_part(rank: int) -> tuple[str, str]:
            return self.tests("*/Ranks.*/cuda", *job, f"SOLDER_TEST_RANK={rank}")

        with ThreadPoolExecutor(count) as pool:
            list(pool.map(take_part, range(count)))
        return "emulated" if self.emulated else "ok", f"{count} GPU{'s' * (count > 1)}"

    def sanitizer(self, tool: str) -> tuple[str, str]:
        if self.emulated or not shutil.which("compute-sanitizer", path=self.env["PATH"]):
            return "skipped", "needs a GPU and compute-sanitizer"
        pattern = "*EveryOp/cuda:*Attention*Dropout/cuda:*Moves/cuda:*Narrow*/cuda"
        pattern += ":*RegionKernels*/cuda:*ImageKernels*/cuda:Small*/cuda*res1_drop11_tenth"
        return self.tests(pattern, "compute-sanitizer", f"--tool={tool}", "--error-exitcode=1")

    def solder(self, *arguments: object) -> Any:
        return json.loads(self.call(TOP / "bin/solder", *arguments, "--json"))

    def bandwidth(self, kernel: tuple[str, str, str, int]) -> tuple[str, str]:
        inputs, nodes, outputs, moved = kernel
        rows, columns = (8, 64) if self.emulated else (16384, 4096)
        (self.scratch / "kernel.onnxtxt").write_text(
            '<ir_version: 10, opset_import: ["": 20, "solder": 1]> '
            f"g ({inputs.format(R=rows, C=columns)}) => ({outputs}) {{ {nodes} }}"
        )
        result = self.solder("bench", "kernel.onnxtxt", "--device", "cuda")
        rate = moved * rows * columns / result["optimized"]["median_ms"] / 1e6
        if kernel is COPY:
            self.copy_rate = rate
            return "emulated" if self.emulated else "ok", f"{rate:.4g} GB/s"
        if not self.copy_rate:
            raise Failed(f"{rate:.4g} GB/s, but the copy was not measured")
        share = rate / self.copy_rate
        return self.against(0.85, share), f"{rate:.4g} GB/s, {share:.0%} of a copy (target 85%)"

    def step(self, shape: str, precision: str) -> tuple[str, str]:
        if not (self.scratch / f"{shape}.onnx").exists():
            self.solder("example", "feedforward", "--shape", f"x={shape}", "-o", "model.onnx")
            self.solder("grad", "model.onnx", "--optimizer", "sgd", "-o", f"{shape}.onnx")
        flags = ["--device", "cuda", "--repeat", "10"]
        flags += ["--tf32"] if precision == "tf32" else ["--precision", precision]
        result = self.solder("bench", f"{shape}.onnx", *flags)
        fused = result["optimized"]["median_ms"]
        ratio = result["speedup"]
        return self.against(1.2, ratio), f"{fused:.4g} ms, {ratio:.2f}x unfused (target 1.2x)"

    def whole_model(self, name: str, found: dict[str, Any]) -> tuple[str, str]:
        if "solder_ms" not in found:
            raise Failed(found.get("solder_error", "Solder's step was not measured"))
        ours = f"{found['solder_ms']:.4g} ms"
        peers = {
            mode: found[f"{mode}_ms"] for mode in ("eager", "compile") if f"{mode}_ms" in found
        }
        if "compile" not in peers:
            raise Failed(f"{ours}, but torch.compile's step was not measured")
        ratio = min(peers.values()) / found["solder_ms"]
        theirs = ", ".join(f"{mode} {ms:.4g}" for mode, ms in peers.items())
        target = 1.3 if name.endswith("-1x128") else 1.1
        return self.against(target, ratio), f"{ours}, {ratio:.2f}x the faster of PyTorch {theirs}"

    def models(self) -> None:
        """One step of each whole model, beside PyTorch eager and compiled."""
        results = self.out / "whole_models.json"
        results.unlink(missing_ok=True)
        script: list[object] = [
            sys.executable,
            TOP / "whole_models.py",
            "--solder",
            TOP / "bin/solder",
        ]
        script += ["--out", self.out, *["--tiny"] * self.emulated]
        try:
            self.call(*script, seconds=SECONDS["models"], is_solder=False)
        except Failed as error:  # It also fails for being slower than PyTorch.
            if not results.exists():
                self.rows.append(("whole models", "FAILED", str(error)))
                return
        for name, found in json.loads(results.read_text()).items():
            self.attempt(name, partial(self.whole_model, name, found))

    def attention_on(self, cores: str, cudnn: list[float]) -> tuple[str, str]:
        self.solder_env["SOLDER_TENSOR_CORES"] = cores
        try:
            result = self.solder("bench", "attention.onnxtxt", "--device", "cuda", "--profile")
        finally:
            del self.solder_env["SOLDER_TENSOR_CORES"]
        ms = {row["op"]: row["ms"] for row in result["profile"]}
        ours = [ms["FusedAttention"], ms["FusedAttentionGrad"]]
        text = f"{ours[0]:.4g} + {ours[1]:.4g} ms"
        if not cudnn:
            raise Failed(f"{text}, but cuDNN was not measured")
        forward, backward, dense = (
            cudnn[0] / ours[0],
            cudnn[1] / ours[1],
            sum(cudnn[2:]) / sum(ours),
        )
        text += f"; {forward:.2f} and {backward:.2f} of cuDNN's speed (targets 0.8 and 0.7)"
        status = self.against(1, min(forward / 0.8, backward / 0.7, dense))
        return status, f"{text}, and {dense:.2f} of it with a dense mask (target 1)"

    def cudnn(self, sizes: tuple[float, ...], times: list[float]) -> tuple[str, str]:
        script = (sys.executable, TOP / "cudnn_attention.py", "cpu" if self.emulated else "cuda")
        times += map(float, self.call(*script, *sizes, is_solder=False).split()[-4:])
        text = "{:.4g} + {:.4g} ms; with a dense mask {:.4g} + {:.4g}".format(*times)
        return "emulated" if self.emulated else "ok", text

    def attention(self) -> None:
        """Causal, forward and backward, on each kind of tensor core."""
        for name, full in ATTENTIONS.items():
            sizes = (1, 2, 1, 70, *full[4:]) if self.emulated else full
            drops = sizes[5] > 0
            settings = f"scale = {sizes[4] ** -0.5}" + drops * f", ratio = {sizes[5]}, seed = 1"
            text = CAUSAL_ATTENTION.format(
                *sizes, settings=settings, mask=drops * ", m", named=drops * ",mask"
            )
            (self.scratch / "attention.onnxtxt").write_text(text)
            cudnn: list[float] = []
            self.attempt(f"{name} attention: cuDNN", partial(self.cudnn, sizes, cudnn))
            for cores in ("mma", "wgmma"):
                self.attempt(f"{name} attention: {cores}", partial(self.attention_on, cores, cudnn))

    def checks(self) -> None:
        """The most telling first, in case time runs out."""
        self.attempt("device tests", partial(self.tests, "*/cuda"))
        self.attempt("NCCL in a captured graph", self.nccl)
        self.attempt("regression test, small", partial(self.tests, "Small*/cuda*"))
        if not self.emulated:
            self.attempt("regression test, full size", partial(self.tests, "FullSize*/cuda*"))
        for tool in ("memcheck", "racecheck"):
            self.attempt(f"compute-sanitizer {tool}", partial(self.sanitizer, tool))
        shapes = ["2x4x16"] if self.emulated else ["2x768x768", "4x4096x4096"]
        for precision in ("fp32", "tf32", "bf16", "fp16", "bf16+fp8"):
            for shape in shapes:
                self.attempt(f"{shape} {precision}: fused", partial(self.step, shape, precision))
        for name, kernel in {"copy": COPY, **KERNELS}.items():
            self.attempt(name, partial(self.bandwidth, kernel))

    def table(self) -> str:
        rows = [("Check", "Status", "Result"), ("---", "---", "---"), *self.rows]
        return "".join(f"| {name:<36} | {status:<12} | {text} |\n" for name, status, text in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", action="store_true", help="try this script without a GPU")
    parser.add_argument("--out", type=Path, default=Path(), help="folder for table.md and log.txt")
    parser.add_argument("--only", choices=SECONDS, help="run this part alone")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        run = Run(options.emulated, options.out, Path(scratch))
        for part, action in zip(SECONDS, (run.models, run.attention, run.checks), strict=True):
            if options.only in (None, part):
                run.deadline = time.monotonic() + SECONDS[part]
                if not run.rows:
                    run.attempt("GPU", run.card)
                action()
    (options.out / "table.md").write_text(run.table())
    print(f"\n{run.table()}", end="")
    return int(any(status == "FAILED" for _, status, _ in run.rows))


if __name__ == "__main__":
    sys.exit(main())
