"""Recomputing, and what a plan says of the memory and the collectives of one rank."""

import re

import numpy as np
import onnx
import onnx.parser
import pytest
from conftest import EMULATED, solder, solder_json

LAYERS, WIDTH = 8, 8
TRAINING = ["--loss", "mse", "--optimizer", "adamw", "--lr", 0.01]
LARGE = ["--device", "cuda", "--precision", "bf16", *TRAINING]
needs_cuda = pytest.mark.skipif(not EMULATED.exists(), reason="built without the CUDA toolkit")


def write_blocks(width):
    layer = """n{0} = LayerNormalization(x{0}, s{0}) p{0} = MatMul(n{0}, u{0}) h{0} = Gelu(p{0})
        o{0} = MatMul(h{0}, v{0}) d{0} = Dropout(o{0}, r, on) x{1} = Add(x{0}, d{0}) """
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        g (float[N,{width}] x0) => (float[N,{width}] x{LAYERS}) <float r = {{0.2}}, bool on = {{1}}>
        {{ {"".join(layer.format(i, i + 1) for i in range(LAYERS))} }}""")
    random = np.random.default_rng(0)
    for i in range(LAYERS):
        for name, shape in {"s": [width], "u": [width, 4 * width], "v": [4 * width, width]}.items():
            weight = random.normal(0, 0.3, shape).astype("f")
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"{name}{i}"))
    onnx.save(model, "m.onnx")


def plan(rows, width, *flags):
    sizes = ["--shape", f"x0={rows}x{width},labels={rows}x{width}"]
    return solder_json("plan", "m.onnx", *sizes, *flags)


def flops_of(step):
    return sum(launch["flops"] for launch in step["launches"])


def test_recomputing_changes_no_bit(device):
    write_blocks(WIDTH)
    rows = np.random.default_rng(1).normal(size=(2, 256, WIDTH)).astype("f")
    np.savez("d.npz", x0=rows[0], labels=rows[1])
    flags = [*TRAINING, "--device", device, *["--precision", "bf16"] * (device == "cuda")]
    kept, lean = plan(256, WIDTH, *flags), plan(256, WIDTH, *flags, "--recompute")
    assert lean["memory"]["arena"] < 0.5 * kept["memory"]["arena"]
    assert flops_of(kept) < flops_of(lean) <= 4 / 3 * flops_of(kept)
    job = ["train", "m.onnx", "--data", "d.npz", "--steps", 3, *flags]
    expected = solder_json(*job)["losses"]
    assert solder_json(*job, "--recompute")["losses"] == expected
    halfway = (kept["peak_bytes"] + lean["peak_bytes"]) // 2
    assert solder_json(*job, "--memory-limit", halfway)["losses"] == expected


@needs_cuda
def test_a_limit_takes_the_least_recomputing_that_fits():
    write_blocks(128)
    kept, lean = plan(8192, 128, *LARGE), plan(8192, 128, *LARGE, "--recompute")
    assert plan(8192, 128, *LARGE, "--memory-limit", kept["peak_bytes"]) == kept
    times = [kept["estimated_ms"]]
    for share in (0.25, 0.5, 0.75):
        limit = int(share * lean["peak_bytes"] + (1 - share) * kept["peak_bytes"])
        step = plan(8192, 128, *LARGE, "--memory-limit", limit)
        assert step["peak_bytes"] <= limit
        times.append(step["estimated_ms"])
    assert times == sorted(set(times))
    assert times[-1] < lean["estimated_ms"]


def test_a_limit_that_the_longest_batch_breaks_is_refused_at_the_start():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[N,S,2] x) => (float loss) <float[2,2] w = {1, 2, 3, 4}>
        { p = MatMul(x, w) t = Tanh(p) loss = ReduceSum<keepdims = 0>(t) }""")
    onnx.save(model, "m.onnx")
    lengths = np.array([2, 3, 2, 50_000])
    np.savez("d.npz", x=np.ones((lengths.sum(), 2), "f"), **{"x.lengths": lengths})
    job = ["train", "m.onnx", "--data", "d.npz", "--pad", "x=0", "--batch-size", 2, "--no-shuffle"]
    done = solder(*job, "--steps", 2, "--memory-limit", "100kB", status=2)
    assert "step 1" not in done.stdout
    needed = int(re.search(r"a step needs (\d+)", done.stderr)[1])
    assert needed > 2 * 50_000 * 2 * 4
    solder(*job, "--steps", 2, "--memory-limit", needed - 1, status=2)
    assert len(solder_json(*job, "--steps", 2, "--memory-limit", needed)["losses"]) == 2


@needs_cuda
def test_a_rank_reduces_during_its_backward_pass_and_keeps_a_part_of_the_state():
    write_blocks(768)
    alone = plan(8192, 768, *LARGE)
    whole = plan(8192, 768, *LARGE, "--ranks", 8)
    sharded = plan(8192, 768, *LARGE, "--ranks", 8, "--shard-optimizer")
    assert whole["memory"]["state"] == pytest.approx(alone["memory"]["state"], abs=8)
    assert sharded["memory"]["state"] == pytest.approx(alone["memory"]["state"] / 8, abs=16)
    for step, rounds in ((whole, 1), (sharded, 2)):
        kinds = [launch["kind"] for launch in step["launches"]]
        calls = [launch for launch in step["launches"] if launch["kind"] == "collective"]
        assert "host" not in kinds
        assert {call["stream"] for call in calls} == {1}
        sent = sum(call["bytes"] for call in calls)
        assert sent == pytest.approx(rounds * alone["memory"]["weights"], rel=1e-3)
        assert kinds[kinds.index("collective") :].count("product") > LAYERS
        assert step["collective_ms"] / 3 < step["overlapped_ms"] < step["collective_ms"]
