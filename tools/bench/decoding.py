"""Decoding with a key-value cache. As a contestant: decoding.py KIND MODEL TOKENS OUT THREADS

KIND is ort, or one of Solder's precisions. It talks like decoder.cc.
"""

import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from arena import ROOT, Contest, Contestant, print_table, require_close, solder
from peer import milliseconds

PROMPT, TOKENS = 8, 200
Feed = dict[str, Any]
# Takes a run's tokens and mask, and whether it starts again. Gives the logits.
Run = Callable[[Feed, bool], Any]
# The export, the language that Solder is called from, and the target.
ROWS = {
    "SmolLM2-135M, from C++": ("smollm2-cache", "c++", 1.3),
    "A 12-layer Qwen2 of width 512, from Python": ("qwen2-cache", "python", 1.25),
}


def empty_cache(shapes: dict[str, Any]) -> Feed:
    return {
        name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
        for name, shape in shapes.items()
        if name.startswith("past_")
    }


def solder_run(model: str, threads: int, precision: str) -> Run:
    from solder import Predictor

    predictor = Predictor(model, threads=threads, precision=precision)
    empty = empty_cache({name: shape for name, (_, shape) in predictor.inputs.items()})
    predictor.carry({name.replace("past", "present"): name for name in empty})
    return lambda feed, starts: predictor.run(feed | empty if starts else feed)["output"]


def onnxruntime_run(model: str, threads: int) -> Run:
    """The cache stays in ONNX Runtime's own values, so Python copies none of it."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = ort.InferenceSession(model, options)
    empty = empty_cache({x.name: x.shape for x in session.get_inputs()})
    outputs = ["output", *(name.replace("past", "present") for name in empty)]
    values: Feed = {}

    def run(feed: Feed, starts: bool) -> Any:
        for name, array in (feed | empty if starts else feed).items():
            values[name] = ort.OrtValue.ortvalue_from_numpy(array)
        logits, *cache = session.run_with_ort_values(outputs, values)
        values.update(zip(empty, cache, strict=True))
        return logits.numpy()

    return run


def contend() -> None:
    kind, model, tokens, out, threads = sys.argv[1:]
    step = (
        onnxruntime_run(model, int(threads))
        if kind == "ort"
        else solder_run(model, int(threads), kind)
    )
    ids = np.loadtxt(tokens, np.int64)[None]
    ones = np.ones_like(ids)

    def generate() -> Any:
        for total in range(PROMPT, ids.size + 1):
            fresh = ids[:, 0 if total == PROMPT else total - 1 : total]
            logits = step({"input_ids": fresh, "attention_mask": ones[:, :total]}, total == PROMPT)
        return logits

    generate().tofile(out)
    print(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(), flush=True)
    for line in sys.stdin:
        print(*(milliseconds(generate) for _ in range(int(line))), flush=True)


def run(folder: Path, threads: int) -> None:
    tokens, rows = folder / "tokens.txt", []
    np.savetxt(tokens, np.random.default_rng(0).integers(1000, 20000, PROMPT + TOKENS - 1), "%d")
    python = [sys.executable, __file__]
    for title, (name, language, target) in ROWS.items():
        exporter = [sys.executable, str(ROOT / "models/export_hub.py"), str(folder), name]
        subprocess.run(exporter, check=True, capture_output=True)
        model, for_ort = folder / name / "model.onnx", folder / name / "ort.onnx"
        solder("optimize", model, "--target", "ort", "--no-verify", "-o", for_ort)
        own = [ROOT / "build/bin/solder_bench_decoder"] if language == "c++" else [*python, "fp32"]
        commands: dict[str, list[object]] = {
            "fp32": [*own, model],
            "ort": [*python, "ort", model],
            "bf16": [*python, "bf16", model],
            "target": [*python, "ort", for_ort],
        }
        with Contest(model.parent, threads) as contest:
            timed = contest.contestants
            for kind, command in commands.items():
                timed[kind] = Contestant([*command, tokens, contest.folder / kind, threads])
            logits = {kind: np.fromfile(contest.folder / kind, np.float32) for kind in timed}
            for kind in ("fp32", "target"):
                require_close(logits[kind], logits["ort"], f"{title}: {kind}")
            for _ in range(5):
                for contestant in timed.values():
                    contestant.times += [time / TOKENS for time in contestant.ask(1)]
        cells = [f"{each.median:.3g} ±{each.spread:.0%}" for each in timed.values()]
        ratio = timed["ort"].median / timed["fp32"].median
        memory = f"{timed['fp32'].greeting / 2**20:.0f}, {timed['ort'].greeting / 2**20:.0f}"
        rows.append([title, *cells[:2], f"{ratio:.2f}", f"{target:g}", *cells[2:], memory])
    header = ["Milliseconds a token", "Solder", "ONNX Runtime", "Ratio", "Target"]
    print_table(
        [*header, "Solder in bf16", "ONNX Runtime on `--target ort`", "MiB of the first two"], rows
    )


if __name__ == "__main__":
    contend()
