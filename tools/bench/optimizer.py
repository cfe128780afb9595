"""The optimizer's own time and memory, and the speed of what it writes for ONNX Runtime."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from arena import ROOT, Contest, print_table, solder

# A child starts with its parent's peak memory, so a small process does the measuring.
MEASURE = """import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)"""
PEERS = {
    "ONNX Runtime": "import onnxruntime as o; s = o.SessionOptions(); s.log_severity_level = 4; "
    "s.optimized_model_filepath = {out!r}; o.InferenceSession({model!r}, s)",
    "onnxslim": "import onnxslim; onnxslim.slim({model!r}, {out!r})",
}


def cost(out: Path, *command: object) -> list[str]:
    """The best of three."""
    runs = []
    for _ in range(3):
        out.unlink(missing_ok=True)
        words = subprocess.check_output([sys.executable, "-c", MEASURE, *map(str, command)]).split()
        runs.append([float(word) for word in words])
    seconds, mebibytes = min(runs)
    return [f"{seconds:.2f}", f"{mebibytes:.0f}"]


def own_cost(model: Path, out: Path) -> list[str]:
    return cost(out, ROOT / "build/bin/solder", "optimize", model, "-o", out, "--no-verify")


def stack(nodes: int, path: Path) -> Path:
    """Feed-forward blocks of ten nodes each."""
    block = (
        "n{0} = LayerNormalization(x{0}, s) p{0} = MatMul(n{0}, w) a{0} = Div(p{0}, root) "
        "e{0} = Erf(a{0}) g{0} = Add(e{0}, one) h{0} = Mul(p{0}, g{0}) k{0} = Mul(h{0}, half) "
        "q{0} = MatMul(k{0}, w) r{0} = Add(q{0}, s) x{1} = Add(r{0}, x{0}) "
    )
    count = nodes // 10
    body = "".join(block.format(i, i + 1) for i in range(count))
    text = f"""<ir_version: 8, opset_import: ["" : 17]> g (float[B,2] x0) => (float[B,2] x{count})
        <float[2] s = {{1, 2}}, float[2,2] w = {{1, 2, 3, 4}}, float root = {{1.41421356}},
        float one = {{1}}, float half = {{0.5}}> {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def run_costs(bert: Path) -> None:
    out = bert.with_name("out.onnx")
    rows = [[f"Solder, BERT-base ({bert.stat().st_size >> 20} MiB)", *own_cost(bert, out)]]
    for name, code in PEERS.items():
        program = code.format(model=str(bert), out=str(out))
        rows.append([f"{name}, BERT-base", *cost(out, sys.executable, "-c", program)])
    for nodes in (10_000, 100_000):
        rows.append(
            [f"Solder, {nodes:,} nodes", *own_cost(stack(nodes, bert.with_name("stack.onnx")), out)]
        )
    print_table(["Optimizing", "Seconds", "Peak MiB"], rows)


def run_ort_target(models: dict[str, tuple[Path, str]], threads: int) -> None:
    """`models` has each one's file, and its kind in ONNX Runtime's transformer optimizer."""
    from onnxruntime.transformers.optimizer import optimize_model

    rows = []
    for title, (model, kind) in models.items():
        ours, theirs = model.with_name("ours.onnx"), model.with_name("theirs.onnx")
        solder("optimize", model, "-o", ours, "--target", "ort", "--no-verify")
        optimize_model(str(model), kind, opt_level=0).save_model_to_file(str(theirs))
        with Contest(model.parent, threads) as contest:
            contest.add("ours", "ort", ours)
            contest.add("theirs", "ort", theirs)
            contest.check(np.array(contest.result("theirs")))
            contest.run(warmup=2, rounds=6, steps=3)
            a, b = (contestant.median for contestant in contest.contestants.values())
        rows.append([title, f"{a:.3g}", f"{b:.3g}", f"{b / a:.2f}"])
    print_table(
        ["In ONNX Runtime", "`--target ort`, ms", "Its transformer optimizer, ms", "Ratio"], rows
    )
