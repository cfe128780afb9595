"""Optimize the hub's models with each tool: compare_optimizers.py SOLDER FOLDER [NAME...]

Prints the table of docs/models.md. Every result runs in ONNX Runtime with its optimizer off, and
Solder's also on its own executor.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import onnxscript.optimizer
import onnxslim
from export_hub import EXPORTS, export

Level = ort.GraphOptimizationLevel
Outputs = list[dict[str, Any]]


def session_of(model: Path, level: Any = Level.ORT_DISABLE_ALL, save_to: str = "") -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    options.optimized_model_filepath = save_to
    # Otherwise its result would refer to the original's external data.
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, "peer.data")
    return ort.InferenceSession(model, options)


def run(model: Path, data: list[Path]) -> Outputs:
    session = session_of(model)
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(names, dict(np.load(d))), strict=True)) for d in data]


def difference(got: Outputs, right: Outputs) -> float:
    """Relative to the largest expected value."""
    pairs = [(g[name], r[name]) for g, r in zip(got, right, strict=True) for name in r]
    return float(np.max([np.abs(g - r).max() / np.abs(r).max() for g, r in pairs]))


def node_count(model: Path) -> int:
    nodes = onnx.load(model, load_external_data=False).graph.node
    return sum(node.op_type != "Constant" for node in nodes)


def row(binary: str, model: Path, scratch: Path) -> list[str]:
    def solder(*arguments: object) -> Any:
        command = [binary, *map(str, arguments), "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    data, out = sorted(model.parent.glob("inputs-*.npz")), scratch / "out.onnx"
    right = run(model, data)
    fused = solder("optimize", model, "-o", out, "--no-verify")["fused"]
    blocks = [fused.get(f"Fused{op}", 0) for op in ("FeedForward", "Attention", "Convolution")]
    own = []
    for inputs in data:
        solder("run", out, "--inputs", inputs, "-o", scratch / "y.npz", "--no-optimize")
        own.append(dict(np.load(scratch / "y.npz")))
    worst = max(difference(own, right), difference(run(out, data), right))
    cells = [
        " / ".join(map(str, blocks)),
        str(node_count(model)),
        f"{node_count(out)} ({worst:.0e})",
    ]

    others: list[Callable[[], object]] = [
        lambda: solder(
            "optimize", model, "-o", out, "--no-verify", "--target", "onnx", "--opset", 23
        ),
        lambda: solder("optimize", model, "-o", out, "--no-verify", "--target", "ort"),
        lambda: session_of(model, Level.ORT_ENABLE_EXTENDED, str(out)),
        lambda: onnx.save(onnxslim.slim(onnx.load(model)), out),
        lambda: onnx.save(onnxscript.optimizer.optimize(onnx.load(model)), out),
    ]
    for optimize in others:
        try:
            optimize()
            cells.append(f"{node_count(out)} ({difference(run(out, data), right):.0e})")
        except Exception as error:
            print(f"{model}: {error}", file=sys.stderr)
            cells.append("fails")
    return cells


def main() -> None:
    binary, folder, *names = sys.argv[1:]
    tools = ["Solder", "`onnx`, opset 23", "`ort`", "ONNX Runtime", "onnxslim", "onnxscript"]
    print("| " + " | ".join(["Model", "Fused", "Nodes", *tools]) + " |\n" + "|---" * 9 + "|")
    for name in names or EXPORTS:
        with tempfile.TemporaryDirectory() as scratch:
            cells = row(binary, export(Path(folder), name), Path(scratch))
        print("| " + " | ".join([name, *cells]) + " |", flush=True)


if __name__ == "__main__":
    main()
