"""Time Solder beside PyTorch and ONNX Runtime, and print the tables of docs/performance.md."""

import argparse
import json
import os
import sys
import time
import warnings
from pathlib import Path

import decoding
import growth
import matplotlib.pyplot as plt
import numpy as np
import onnxruntime as ort
import optimizer
import precision
import single_ops
import torch
import uneven
from arena import ROOT, Contest, print_table, require_close, solder
from workloads import RATE, WORKLOADS, Quantized

FOLDER = ROOT / "build/bench"
KINDS = {
    "fused": "Solder",
    "unfused": "Solder unfused",
    "eager": "PyTorch eager",
    "compile": "torch.compile",
    "ort": "ONNX Runtime",
}
PARTS = [*WORKLOADS, "decoding", "uneven", "ops", "optimizer", "growth", "ort-target", "precision"]


def check_training(name: str, folder: Path) -> None:
    """Each draws its own dropout masks, so the losses are compared with dropout off."""
    work = WORKLOADS[name]
    work.export(folder / "still.onnx", drops=False)
    module, inputs = work.module(drops=False)
    kind = torch.optim.AdamW if work.optimizer == "adamw" else torch.optim.SGD
    update, right = kind(module.parameters(), lr=RATE), []
    for _ in range(2):
        update.zero_grad()
        loss = module(*inputs.values())
        loss.backward()
        update.step()
        right.append(loss.item())
    flags = [
        "--data",
        folder / "inputs.npz",
        "--steps",
        2,
        "--optimizer",
        work.optimizer,
        "--lr",
        RATE,
    ]
    for form in ([], ["--no-optimize"]):
        losses = json.loads(solder("train", folder / "still.onnx", *flags, *form))["losses"]
        require_close(losses, np.array(right), f"{name}: the losses")


def check_quantized(contest: Contest, work: Quantized) -> None:
    """One value that rounds the other way changes all that follows, so no two runtimes agree. Each
    must be about as near to the model before quantizing as ONNX Runtime is."""
    inputs = dict(np.load(contest.folder / "inputs.npz"))
    right = ort.InferenceSession(work.unquantized()).run(None, inputs)[0]
    errors = {name: np.linalg.norm(contest.result(name) - right) for name in contest.contestants}
    for name, error in errors.items():
        if not error <= 1.1 * errors["ort"]:
            sys.exit(f"{work.title}: {name} is off by {error}, and ONNX Runtime by {errors['ort']}")


def prepared(name: str) -> Path:
    """The model that Solder runs, which is exported once."""
    work, folder = WORKLOADS[name], FOLDER / name
    model = folder / "model.onnx"
    if not (folder / "inputs.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "inputs.npz", **work.export(model))
    if not work.optimizer:
        return model
    solder("grad", model, "--optimizer", work.optimizer, "--lr", RATE, "-o", folder / "step.onnx")
    return folder / "step.onnx"


def bandwidth(threads: int) -> float:
    """Of a copy that no cache holds, in GB/s."""
    torch.set_num_threads(threads)
    source, target, times = torch.ones(1 << 26), torch.zeros(1 << 26), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        times.append(time.perf_counter() - start)
    return 8 * (1 << 26) / min(times) / 1e9


def draw(ratios: dict[str, float], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 1 + 0.35 * len(ratios)), layout="constrained")
    titles = [WORKLOADS[name].title for name in ratios]
    axes.bar_label(
        axes.barh(titles, list(ratios.values()), color="#7fb2d9"), fmt="%.2f", label_type="center"
    )
    axes.scatter(
        [WORKLOADS[name].target for name in ratios],
        titles,
        marker="|",
        s=300,
        c="#b2182b",
        label="target",
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="Solder's speed, relative to the fastest rival")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def run_models(names: list[str], threads: int, all_peers: bool, chart: Path) -> None:
    rows, memory, ratios, peaks = [], [], {}, []
    for name in names:
        work, model = WORKLOADS[name], prepared(name)
        extra = ("eager", "compile") if all_peers and not isinstance(work, Quantized) else ()
        with Contest(model.parent, threads) as contest:
            for kind in KINDS:
                if kind in ("fused", "unfused", *work.rivals, *extra):
                    contest.add(kind, kind, name if kind in ("eager", "compile") else model)
            if work.optimizer:
                check_training(name, model.parent)
            elif isinstance(work, Quantized):
                check_quantized(contest, work)
            else:
                contest.check(contest.result("ort"))
            timed = contest.contestants
            contest.run(
                warmup=1, rounds=6, steps=int(np.clip(600 / timed["fused"].ask(2)[1], 1, 30))
            )
            peaks += [timed["fused"].ask("peak")[0] for _ in range(3)]
            rate = 1e3 * timed["fused"].ask("work")[0] / timed["fused"].median
        ratios[name] = min(timed[kind].median for kind in work.rivals) / timed["fused"].median
        cells = [
            f"{timed[k].median:.4g} ±{timed[k].spread:.0%}" if k in timed else "" for k in KINDS
        ]
        rows.append([work.title, *cells, f"{ratios[name]:.2f}", f"{work.target:g}"])
        if work.optimizer:
            fused, unfused = (timed[kind].greeting / 2**20 for kind in ("fused", "unfused"))
            sizes = [f"{fused:.0f}", f"{unfused:.0f}", f"{fused / unfused:.2f}"]
            memory.append([work.title, *sizes, f"{rate / np.median(peaks):.0%}"])
    print(f"{threads} threads; {np.median(peaks):.0f} GFLOP/s; {bandwidth(threads):.0f} GB/s\n")
    print_table(["Milliseconds", *KINDS.values(), "Ratio", "Target"], rows)
    print_table(["Training", "Arena, MiB", "Unfused", "Ratio", "Share of the peak"], memory)
    draw(ratios, chart)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="by default all")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--device", default="cpu", help="Solder's, in the single-op suite")
    parser.add_argument(
        "--all-peers", action="store_true", help="PyTorch even where it sets no target"
    )
    parser.add_argument("--charts", type=Path, default=FOLDER, help="the folder for them")
    options = parser.parse_args()
    parts = options.parts or PARTS
    warnings.simplefilter("ignore")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "solder"})
    FOLDER.mkdir(parents=True, exist_ok=True)
    print(torch.cpu.get_capabilities()["cpu_name"], flush=True)
    if names := [name for name in WORKLOADS if name in parts]:
        run_models(names, options.threads, options.all_peers, options.charts / "speed.svg")
    if "decoding" in parts:
        decoding.run(FOLDER, options.threads)
    if "uneven" in parts:
        uneven.run(FOLDER, options.threads)
    if "ops" in parts:
        single_ops.run(FOLDER, options.threads, options.device)
    if "optimizer" in parts:
        optimizer.run_costs(prepared("bert-1"))
    if "growth" in parts:
        growth.run(FOLDER)
    if "ort-target" in parts:
        kinds = {"bert-1": "bert", "minilm": "bert", "distilgpt2": "gpt2"}
        models = {WORKLOADS[name].title: (prepared(name), kind) for name, kind in kinds.items()}
        optimizer.run_ort_target(models, options.threads)
    if "precision" in parts:
        precision.run(options.charts / "precision.svg")


if __name__ == "__main__":
    main()
