"""How the time of grad, optimize and plan grows with the graph, on deep graphs and on wide ones."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from arena import print_table, solder

WIDTH = 4
LAYERS = (1_000, 10_000)
TARGET = 15


def linear(x: str, i: int, weight: int | None = None) -> str:
    w = i if weight is None else weight
    return f"p{i} = MatMul({x}, w{w}) q{i} = Add(p{i}, b{w}) r{i} = Tanh(q{i}) "


def plain(count: int) -> str:
    layers = (linear(f"r{i - 1}" if i else "x", i) for i in range(count))
    return "".join(layers) + f"y = Identity(r{count - 1})"


def residual(count: int) -> str:
    block = (
        "n{0} = LayerNormalization(h{0}, s{0}) p{0} = MatMul(n{0}, w{0}) q{0} = Add(p{0}, b{0}) "
        "r{0} = Relu(q{0}) t{0} = MatMul(r{0}, v{0}) h{1} = Add(t{0}, h{0}) "
    )
    blocks = "".join(block.format(i, i + 1) for i in range(count))
    return f"h0 = Identity(x) {blocks} y = Identity(h{count})"


def shared_weight(count: int) -> str:
    layers = (linear(f"r{i - 1}" if i else "x", i, weight=0) for i in range(count))
    return "".join(layers) + f"y = Identity(r{count - 1})"


def fan(count: int) -> str:
    """Each layer reads the first one's result."""
    return linear("x", count) + "".join(linear(f"r{count}", i) for i in range(count))


def one_sum(count: int) -> str:
    return fan(count) + f"y = Sum({', '.join(f'r{i}' for i in range(count))})"


def running_sum(count: int) -> str:
    sums = (f"a{i} = Add({f'a{i - 1}' if i > 1 else 'r0'}, r{i}) " for i in range(1, count))
    return fan(count) + "".join(sums) + f"y = Identity(a{count - 1})"


def joined(count: int) -> str:
    return fan(count) + f"y = Concat<axis=1>({', '.join(f'r{i}' for i in range(count))})"


GRAPHS: dict[str, Callable[[int], str]] = {
    "Deep: linear layers": plain,
    "Deep: residual blocks": residual,
    "Deep: one weight in every layer": shared_weight,
    "Wide: one Sum": one_sum,
    "Wide: a chain of Adds": running_sum,
    "Wide: one Concat": joined,
}


def write(body: str, path: Path) -> None:
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[B,{WIDTH}] x) => (float loss) '
        f"{{ {body} loss = ReduceMean<keepdims=0>(y) }}"
    )
    random = np.random.default_rng(0)
    for name in sorted({x for node in model.graph.node for x in node.input if x[0] in "wvbs"}):
        values = random.normal(0, 0.3, [WIDTH] * (2 if name[0] in "wv" else 1))
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(values.astype(np.float32), name)
        )
    onnx.save(model, path)


def seconds(words: list[object], runs: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(runs):
        solder(*words)
    return (time.perf_counter() - start) / runs


def commands(folder: Path, count: int) -> dict[str, list[object]]:
    model, step, out = (folder / f"growth-{count}-{name}.onnx" for name in ("model", "step", "out"))
    return {
        "grad": ["grad", model, "--optimizer", "adamw", "-o", step],
        "optimize": ["optimize", step, "--no-verify", "-o", out],
        "plan": ["plan", out, "--no-optimize", "--device", "cuda"],
    }


def cell(small: list[object], large: list[object]) -> str:
    """The small runs go before and after the large one, so both sizes meet the same noise."""
    before, long, after = seconds(small, 3), seconds(large), seconds(small, 3)
    return f"{long:.2f} s, {2 * long / (before + after):.1f}x"


def run(folder: Path) -> None:
    small, large = (commands(folder, count) for count in LAYERS)
    rows = []
    for title, body in GRAPHS.items():
        for count in LAYERS:
            write(body(count), folder / f"growth-{count}-model.onnx")
        rows.append([title, *(cell(small[name], large[name]) for name in small)])
    print(
        f"{LAYERS[1]:,} layers, and how many times as long as {LAYERS[0]:,} (target: {TARGET}x)\n"
    )
    print_table(["Graph", *small], rows)
