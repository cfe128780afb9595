"""Train one small transformer in each precision, and draw the losses."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from arena import ROOT, print_table, solder

MODEL = ROOT / "models/bert-tiny-mlm"
STEPS = 200
STYLES = {"fp32": "k-", "fp16": "C0--", "bf16": "C1-.", "fp8": "C3:"}


def losses(precision: str) -> list[float]:
    flags = ["--data", MODEL / "test_data_set_0", "--steps", STEPS, "--optimizer", "adamw"]
    report = solder("train", MODEL / "model.onnx", *flags, "--precision", precision)
    return list(json.loads(report)["losses"])


def run(chart: Path) -> None:
    curves = {precision: np.array(losses(precision)) for precision in STYLES}
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    rows = []
    for precision, curve in curves.items():
        gap = curve / curves["fp32"] - 1
        left.semilogy(range(1, STEPS + 1), curve, STYLES[precision], label=precision)
        right.plot(range(1, STEPS + 1), 100 * gap, STYLES[precision])
        rows.append([precision, f"{curve[0]:.4f}", f"{curve[-1]:.4f}", f"{np.abs(gap).max():.2%}"])
    left.set(xlabel="Step", ylabel="Loss")
    right.set(xlabel="Step", ylabel="Difference from fp32, %")
    left.legend()
    figure.savefig(chart, metadata={"Date": None, "Creator": None})
    print_table(["Precision", "First loss", f"Loss {STEPS}", "Largest difference"], rows)
