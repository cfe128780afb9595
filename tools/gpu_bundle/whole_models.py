#!/usr/bin/env python3
"""Time whole models in Solder and in PyTorch on one GPU, in bfloat16, and print one table.

    whole_models.py --solder solder-gpu/bin/solder --out results [--only 'gpt2*'] [--tiny]

Weights are random, so nothing is downloaded. Exporting and compiling run side by side; then each
contestant is timed alone. PyTorch runs eager, and compiled with CUDA graphs. Training is one AdamW
step on float32 master weights, with the architecture's own dropout. `--tiny` tries the script on
a CPU.
"""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Work:
    family: str
    trains: bool
    batch: int
    length: int = 0

    @property
    def name(self) -> str:
        size = f"{self.batch}x{self.length}" if self.length else f"{self.batch}"
        return f"{self.family}-{'train' if self.trains else 'infer'}-{size}"


WORKS = [
    Work("bert", True, 32, 128),
    Work("gpt2", True, 8, 1024),
    Work("llama", True, 2, 2048),
    Work("vit", True, 64),
    Work("resnet", True, 64),
    Work("bert", False, 1, 128),
    Work("bert", False, 32, 512),
    Work("llama", False, 1, 2048),
    Work("vit", False, 64),
    Work("resnet", False, 64),
]


KERNEL_KINDS = {
    "generated": "^triton",
    "attention": "flash|fmha|sdpa|attention|dot_do_o|convert_dq",
    "convolution": "fprop|dgrad|wgrad|conv|cudnn",
    "product": "nvjet|gemm|cutlass|cublas|splitK",
    "optimizer": "multi_tensor",
    "other": "",
}


def build(work: Work, tiny: bool) -> Any:
    """BERT-base, GPT-2 small, 8 layers of TinyLlama, ViT-B/16 or ResNet-50."""
    import torch
    import transformers as t

    torch.manual_seed(0)
    small = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1} if tiny else {}
    if work.family == "bert":
        kind = t.BertForMaskedLM if work.trains else t.BertModel
        return kind(t.BertConfig(**small))
    if work.family == "gpt2":
        return t.GPT2LMHeadModel(t.GPT2Config(use_cache=False, **small))
    if work.family == "llama":
        sizes = {"hidden_size": 2048, "num_attention_heads": 32, "num_hidden_layers": 8} | small
        inner = 64 if tiny else 5632
        config = t.LlamaConfig(
            intermediate_size=inner, num_key_value_heads=4, use_cache=False, **sizes
        )
        return t.LlamaForCausalLM(config)
    if work.family == "vit":
        return t.ViTForImageClassification(t.ViTConfig(num_labels=1000, **small))
    depths = [1, 1, 1, 1] if tiny else [3, 4, 6, 3]
    return t.ResNetForImageClassification(t.ResNetConfig(num_labels=1000, depths=depths))


def inputs_of(work: Work, batch: int, length: int) -> dict[str, Any]:
    import torch

    torch.manual_seed(1)
    if not work.length:
        feed = {"pixel_values": torch.randn(batch, 3, 224, 224)}
        return feed | {"labels": torch.randint(1000, (batch,))} if work.trains else feed
    feed = {"input_ids": torch.randint(1000, 30000, (batch, length))}
    feed["attention_mask"] = torch.ones(batch, length, dtype=torch.int64)
    if work.family == "bert":
        feed["attention_mask"][1::2, -length // 8 :] = 0
    return feed | {"labels": feed["input_ids"].clone()} if work.trains else feed


def sizes_of(work: Work, tiny: bool) -> tuple[int, int]:
    return (2, 16) if tiny else (work.batch, work.length)


def export(work: Work, options: argparse.Namespace, folder: Path) -> None:
    import numpy as np
    import torch

    model, sample = build(work, options.tiny), inputs_of(work, 2, 12)

    class Call(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *values: Any) -> Any:
            return self.model(**dict(zip(sample, values, strict=True)), return_dict=False)[0]

    with torch.no_grad():  # Equal weights would be merged by the exporter.
        for parameter in model.parameters():
            parameter.add_(1e-3 * torch.randn_like(parameter))
    axes = {0: "batch", 1: "sequence"} if work.length else {0: "batch"}
    mode = torch.onnx.TrainingMode.TRAINING if work.trains else torch.onnx.TrainingMode.EVAL
    path = folder / "model.onnx"
    torch.onnx.export(
        Call().train(work.trains), tuple(sample.values()), str(path), dynamo=False,
        opset_version=17, training=mode, do_constant_folding=not work.trains,
        input_names=list(sample), output_names=["loss" if work.trains else "y"],
        dynamic_axes=dict.fromkeys(sample, axes),
    )  # fmt: skip
    feed = inputs_of(work, *sizes_of(work, options.tiny))
    np.savez(folder / "inputs.npz", **{name: value.numpy() for name, value in feed.items()})
    if work.trains:
        solder(
            options,
            "grad",
            path,
            "--params",
            "model.*",
            "--optimizer",
            "adamw",
            "--lr",
            "1e-5",
            "-o",
            path,
        )


def solder(options: argparse.Namespace, *words: object) -> dict[str, Any]:
    command = [options.solder, *map(str, words), "--json"]
    # PyTorch has CUDA's libraries of its own, so only Solder is shown the toolkit's.
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64")
    libraries = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), str(toolkit)]))
    env = os.environ | {"LD_LIBRARY_PATH": libraries}
    done = subprocess.run(command, capture_output=True, text=True, timeout=70, check=False, env=env)
    if done.returncode:
        raise RuntimeError(done.stderr.strip()[-300:])
    return {**json.loads(done.stdout), "stderr": done.stderr[-1500:]}


def torch_step(work: Work, options: argparse.Namespace, compiled: bool) -> Callable[[], None]:
    import torch
    from transformers import AttentionInterface

    device = "cpu" if options.tiny else "cuda"
    torch.backends.cudnn.benchmark = True
    model = build(work, options.tiny).to(device).train(work.trains)
    feed = {k: v.to(device) for k, v in inputs_of(work, *sizes_of(work, options.tiny)).items()}
    if work.family in ("gpt2", "llama"):
        del feed[
            "attention_mask"
        ]  # It is all ones, and without it PyTorch takes its causal kernel.
        model.loss_type = "ForCausalLM"  # Or a warning splits GPT-2's graph.
    if work.family in (
        "gpt2",
        "llama",
        "vit",
    ):  # When compiled, "sdpa" would build a dense mask anyway.
        AttentionInterface.register("maskless", AttentionInterface()["sdpa"])
        model.set_attn_implementation("maskless")
    if work.family in (
        "vit",
        "resnet",
    ):  # Or the first step sets it, and the second compiles again.
        model.config.problem_type = "single_label_classification"
    if work.family == "resnet":
        model.to(memory_format=torch.channels_last)
        feed["pixel_values"] = feed["pixel_values"].contiguous(memory_format=torch.channels_last)
    if not work.trains:
        model.bfloat16()
        feed = {k: v.bfloat16() if v.is_floating_point() else v for k, v in feed.items()}

    def forward() -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=work.trains):
            return model(**feed, return_dict=False)[0]

    for value in feed.values():
        torch._dynamo.mark_static_address(value)
    run = (
        torch.compile(forward, mode="reduce-overhead") if compiled and not options.tiny else forward
    )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        with torch.set_grad_enabled(work.trains):
            result = run()
        if work.trains:
            result.backward()
            optimizer.step()
            optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def median_ms(step: Callable[[], None], count: int) -> float:
    times = []
    for _ in range(count + 3):
        start = time.perf_counter()
        step()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[3:])


def kernel_times(step: Callable[[], None]) -> dict[str, list[float]]:
    """For each kind of kernel in one step, the launches and the milliseconds."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    kinds: dict[str, list[float]] = {}
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            kind = next(
                kind for kind, words in KERNEL_KINDS.items() if re.search(words, event.name)
            )
            count, ms = kinds.get(kind, [0, 0.0])
            kinds[kind] = [count + 1, round(ms + event.device_time / 1e3, 4)]
    return kinds


def rival(work: Work, options: argparse.Namespace, pipe: Any) -> None:
    """Compile, report that, wait for the word, and only then take times."""
    import torch

    warnings.filterwarnings("ignore")
    torch.set_num_threads(2)
    result: dict[str, Any] = {}
    try:
        start = time.perf_counter()
        step = torch_step(work, options, compiled=True)
        step()
        result["compile_s"] = time.perf_counter() - start
        median_ms(step, 1)
        torch.cuda.empty_cache()
    except Exception:  # Eager may still run.
        result["error"] = traceback.format_exc()[-600:]
    pipe.send("ready")
    pipe.recv()
    if "error" not in result:
        result["compile_ms"] = median_ms(step, 2 if options.tiny else 20)
        result["compile_mib"] = torch.cuda.memory_reserved() >> 20
    result["eager_ms"] = median_ms(torch_step(work, options, False), 2 if options.tiny else 20)
    if "error" not in result and not options.tiny:
        with contextlib.suppress(Exception):  # Last, since a profiler slows what follows it.
            result["compile_kernels"] = kernel_times(step)
    pipe.send(result)


def exporter(work: Work, options: argparse.Namespace, folder: Path) -> None:
    import torch

    warnings.filterwarnings("ignore")
    torch.set_num_threads(2)
    export(work, options, folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--solder", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", default="*", help="comma-separated globs")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--no-torch", action="store_true", help="time Solder alone")
    parser.add_argument("--compile-seconds", type=float, default=240)
    options = parser.parse_args()
    works = [w for w in WORKS if any(fnmatch.fnmatch(w.name, g) for g in options.only.split(","))]
    results: dict[str, dict[str, Any]] = {work.name: {} for work in works}
    options.out.mkdir(parents=True, exist_ok=True)
    context, began = multiprocessing.get_context("spawn"), time.monotonic()

    def note(work: Work, found: dict[str, Any]) -> None:
        results[work.name] |= found
        (options.out / "whole_models.json").write_text(json.dumps(results, indent=1))
        brief = {k: v for k, v in found.items() if k != "solder"}
        print(f"{time.monotonic() - began:4.0f} s {work.name} {brief}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        exporters, rivals = [], []
        for work in works:
            Path(scratch, work.name).mkdir()
            exporters.append(
                context.Process(target=exporter, args=(work, options, Path(scratch, work.name)))
            )
            exporters[-1].start()
            if not options.no_torch:
                ours, theirs = context.Pipe()
                rivals.append(
                    (work, context.Process(target=rival, args=(work, options, theirs)), ours)
                )
                rivals[-1][1].start()
                theirs.close()
        for process in exporters:
            process.join()
        ready = [
            p.poll(max(0, began + options.compile_seconds - time.monotonic())) for *_, p in rivals
        ]
        for (_, process, _), is_ready in zip(rivals, ready, strict=True):
            if not is_ready:
                process.kill()
        for work, process, pipe in reversed(rivals):  # The small ones first, to free memory.
            try:
                pipe.recv()
                pipe.send("go")
                note(work, pipe.recv() if pipe.poll(40) else {"error": "PyTorch took too long"})
            except (EOFError, OSError):
                note(work, {"error": "PyTorch did not finish"})
            process.kill()
            process.join()
        for work in sorted(works, key=lambda work: work.family == "resnet"):
            folder = Path(scratch, work.name)
            repeat = 1 if options.tiny or work.name == "resnet-train-64" else 5
            try:
                found = solder(
                    options, "bench", folder / "model.onnx", "--inputs", folder / "inputs.npz",
                    "--device", "cpu" if options.tiny else "cuda", "--precision", "bf16",
                    "--warmup", 1, "--repeat", repeat, "--profile",
                )  # fmt: skip
                note(work, {"solder": found, "solder_ms": found["optimized"]["median_ms"]})
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                note(work, {"solder_error": str(error)})

    print(
        "\n| Work | Solder ms | unfused | eager | compiled | ratio | kernels | MiB | compiled MiB |"
    )
    print("|---" * 9 + "|")
    ratios = []
    for name, r in results.items():
        nan = float("nan")
        ours = r.get("solder", {}).get("optimized", {})
        unfused = r.get("solder", {}).get("unoptimized", {}).get("median_ms", nan)
        ratios.append(
            min(r.get("eager_ms", nan), r.get("compile_ms", 1e9)) / ours.get("median_ms", nan)
        )
        times = [
            ours.get("median_ms", nan),
            unfused,
            r.get("eager_ms", nan),
            r.get("compile_ms", nan),
        ]
        sizes = [ours.get("kernels"), ours.get("peak_bytes", 0) >> 20, r.get("compile_mib")]
        print(
            f"| {name}", *(f"{x:.2f}" for x in (*times, ratios[-1])), *sizes, sep=" | ", end=" |\n"
        )
    return 0 if all(ratio >= 1 for ratio in ratios) else 1


if __name__ == "__main__":
    sys.exit(main())
