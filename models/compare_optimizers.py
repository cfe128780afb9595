"""Optimize the hub's models with each tool: compare_optimizers.py SOLDER FOLDER [NAME...]

Prints the tables of docs/models.md. Every result runs in ONNX Runtime with its optimizer off, and
Solder's also on its own executor. A model that cannot be downloaded is left out.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import onnxscript.optimizer
import onnxslim
from export_hub import EXPORTS, export
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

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


def nodes_in(nodes: Any) -> int:
    """With those of subgraphs, and without constants."""
    inner = (nodes_in(attribute.g.node) for node in nodes for attribute in node.attribute)
    return len([node for node in nodes if node.op_type != "Constant"]) + sum(inner)


def node_count(model: Path) -> int:
    return nodes_in(onnx.load(model, load_external_data=False).graph.node)


def seconds_of(action: Callable[[], object]) -> str:
    start = time.perf_counter()
    action()
    return f"{time.perf_counter() - start:.2f}"


def rows(binary: str, model: Path, scratch: Path) -> tuple[list[str], list[str]]:
    """Of the table of nodes, and of the table of times."""

    def solder(*arguments: object) -> Any:
        command = [binary, *map(str, arguments), "--json"]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def optimize(*flags: object) -> Any:
        return solder("optimize", model, "-o", out, "--no-verify", *flags)

    def own_run(inputs: Path) -> dict[str, Any]:
        solder("run", out, "--inputs", inputs, "-o", scratch / "y.npz", "--no-optimize")
        return dict(np.load(scratch / "y.npz"))

    data, out = sorted(model.parent.glob("inputs-*.npz")), scratch / "out.onnx"
    right = run(model, data)
    fused: dict[str, int] = {}
    times = [seconds_of(lambda: fused.update(optimize()["fused"]))]
    blocks = [fused.get(f"Fused{op}", 0) for op in ("FeedForward", "Attention", "Convolution")]
    worst = f"{difference(run(out, data), right):.0e}"
    try:
        own = [own_run(inputs) for inputs in data]
        worst = f"{max(float(worst), difference(own, right)):.0e}"
    except subprocess.CalledProcessError as error:
        print(f"{model}: {error.stderr.decode()}", file=sys.stderr)
        worst += ", but Solder cannot run it"
    cells = [" / ".join(map(str, blocks)), str(node_count(model)), f"{node_count(out)} ({worst})"]

    others: list[Callable[[], object]] = [
        lambda: optimize("--target", "onnx", "--opset", 23),
        lambda: optimize("--target", "ort"),
        lambda: session_of(model, Level.ORT_ENABLE_EXTENDED, str(out)),
        lambda: onnx.save(onnxslim.slim(onnx.load(model)), out),
        lambda: onnx.save(onnxscript.optimizer.optimize(onnx.load(model)), out),
    ]
    for other in others:
        try:
            seconds = seconds_of(other)
            cells.append(f"{node_count(out)} ({difference(run(out, data), right):.0e})")
            times.append(seconds)
        except Exception as error:
            print(f"{model}: {error}", file=sys.stderr)
            cells.append("fails")
            times.append("fails")
    return cells, times


def line(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def heading(titles: list[str]) -> str:
    return line(titles) + "\n" + "|---" * len(titles) + "|"


def main() -> None:
    binary, folder, *names = sys.argv[1:]
    tools = ["Solder", "`onnx`, opset 23", "`ort`", "ONNX Runtime", "onnxslim", "onnxscript"]
    print(heading(["Model", "Fused", "Nodes", *tools]))
    timed = ["", heading(["Seconds to optimize", *tools])]
    for name in names or EXPORTS:
        try:
            model = export(Path(folder), name)
        except (HfHubHTTPError, LocalEntryNotFoundError, subprocess.CalledProcessError):
            print(f"{name}: it cannot be downloaded", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            cells, times = rows(binary, model, Path(scratch))
        print(line([name, *cells]), flush=True)
        timed.append(line([name, *times]))
    print("\n".join(timed))


if __name__ == "__main__":
    main()
