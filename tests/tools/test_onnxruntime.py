"""What Solder writes and computes, judged by ONNX Runtime and by PyTorch's recorded results."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import (
    CASES,
    ROOT,
    assert_close,
    run_onnxruntime,
    run_solder,
    solder,
    solder_json,
    tensors,
)

OPS = [line for line in (CASES / "ops.txt").read_text().splitlines() if line and line[0] != "#"]
TRAINING = [*sorted(CASES.glob("models/train-*")), ROOT / "models/bert-tiny-mlm"]
INFERENCE = [*sorted(CASES.glob("hazards/*")), CASES / "models/bert-ts-14"]


def random_inputs(model, sizes):
    random = np.random.default_rng(0)
    inputs = {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [sizes[dim.dim_param] if dim.dim_param else dim.dim_value for dim in kind.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        numbers = (
            random.uniform(-1, 1, shape) if dtype.kind == "f" else random.integers(0, 2, shape)
        )
        inputs[value.name] = np.asarray(numbers, dtype)
    return inputs


def write_model(inputs, nodes, constants="", output="y"):
    header = '<ir_version: 10, opset_import: ["" : 20, "solder" : 1]>'
    text = f"{header} g ({inputs}) => ({output}) <{constants}> {{ {nodes} }}"
    Path("case.onnxtxt").write_text(text.replace("$", "float"))
    solder("optimize", "case.onnxtxt", "-o", "case.onnx", "--passes", "dead_code", "--no-verify")
    return onnx.load("case.onnx")


@pytest.mark.parametrize("line", OPS)
def test_each_op_and_its_gradient(line):
    inputs, nodes, constants = [*line.split("|"), ""][:3]
    model = write_model(inputs, nodes, constants)
    data = random_inputs(model, {"B": 2, "S": 5})
    expected = run_onnxruntime("case.onnx", data)
    if "seed" in nodes:  # The two draw different masks.
        assert expected["y"].shape == run_solder("case.onnx", data)["y"].shape
        return
    assert_close(run_solder("case.onnx", data, "--device", "reference"), expected)

    floats = [name for name, value in data.items() if value.dtype.kind == "f"]
    if floats and expected["y"].dtype.kind == "f":
        write_model(
            inputs, nodes + " bent = Sin(y) loss = ReduceSum<keepdims = 0>(bent)", constants, "loss"
        )
        solder("grad", "case.onnx", "-o", "grad.onnx", "--params", ",".join(floats))
        assert_close(run_onnxruntime("grad.onnx", data), run_solder("grad.onnx", data))


@pytest.mark.parametrize("sizes", [{"A": 1, "B": 4}, {"A": 4, "B": 1}, {"A": 4, "B": 4}])
def test_gradient_of_a_broadcast_that_only_the_run_decides(sizes):
    model = write_model("float[A] a, float[B] b", "p = Mul(a, b) y = ReduceSum<keepdims = 0>(p)")
    solder("grad", "case.onnx", "-o", "grad.onnx", "--params", "a")
    data = random_inputs(model, sizes)
    right = np.broadcast_to(data["b"], 4).reshape(sizes["A"], -1).sum(axis=1)
    assert_close(run_onnxruntime("grad.onnx", data), {"a.grad": right})


@pytest.mark.parametrize("case", INFERENCE, ids=lambda case: case.name)
def test_optimizing_keeps_the_results(case):
    expect = json.loads(path.read_text()) if (path := case / "expect.json").exists() else {}
    solder("optimize", next(case.glob("model.onnx*")), "-o", "out.onnx")
    if "skip_checker" not in expect:
        onnx.checker.check_model("out.onnx", full_check=True)
    ops = {f"{n.domain}.{n.op_type}".lstrip(".") for n in onnx.load("out.onnx").graph.node}
    assert ops >= set(expect.get("keeps", [])) and not ops & set(expect.get("removes", []))
    assert Path("out.onnx").stat().st_size <= expect.get("max_bytes", 1 << 20)
    run = run_solder if "skip_onnxruntime" in expect else partial(run_onnxruntime, check=False)
    for data in case.glob("test_data_set_*"):
        assert_close(run("out.onnx", tensors(data, "input")), tensors(data, "output"))


@pytest.mark.parametrize("case", TRAINING, ids=lambda case: case.name)
def test_training_matches_pytorch(case):
    curves, data = json.loads((case / "losses.json").read_text()), case / "test_data_set_0"
    chosen = solder_json("grad", case / "model.onnx", "-o", "plain.onnx")["parameters"]
    assert sorted(chosen) == sorted(curves["parameters"])
    assert (
        "FusedFeedForwardGrad" in solder_json("optimize", "plain.onnx", "-o", "fused.onnx")["fused"]
    )
    with np.load(case / "grads.npz") as grads:
        right = {f"{name}.grad": grad for name, grad in grads.items()}
    inputs = tensors(data, "input")
    for model in ("plain.onnx", "fused.onnx"):
        assert_close(run_solder(model, inputs), right)
        assert_close(run_onnxruntime(model, inputs), right)
        assert_close(run_onnxruntime(model, inputs, optimize=True), right)

    for optimizer in ("sgd", "adamw"):
        flags = ("--optimizer", optimizer, "--lr", curves[optimizer]["lr"])
        right = {"losses": np.array(curves[optimizer]["losses"])}
        result = solder_json("train", case / "model.onnx", "--data", data, "--steps", 10, *flags)
        assert_close({"losses": np.array(result["losses"])}, right)

        solder("grad", case / "model.onnx", "-o", "step.onnx", *flags)
        state, losses = {}, []
        for _ in range(3):
            outputs = run_onnxruntime("step.onnx", inputs | state)
            losses.append(outputs.pop("loss"))
            state = {name.removesuffix(".next"): value for name, value in outputs.items()}
        assert_close({"losses": np.array(losses)}, {"losses": right["losses"][:3]})


def with_fixed_masks(model, masks):
    """Replace each Dropout by the product with a given mask, which is scaled already."""
    dropouts = [node for node in model.graph.node if node.op_type == "Dropout"]
    for node, mask in zip(dropouts, masks, strict=True):
        name = node.output[0] + "_mask"
        model.graph.initializer.append(onnx.numpy_helper.from_array(mask.astype("f"), name))
        node.CopyFrom(onnx.helper.make_node("Mul", [node.input[0], name], node.output[:1]))
    return model


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_saved_fused_graph_gives_the_gradients_of_the_masks_that_onnxruntime_drew(norm):
    name = f"feedforward-{norm}-res1-drop11"
    solder("example", name, "-o", "model.onnx", "--shape", "x=2x5x8", "--dropout", 0.5)
    parameters = solder_json("grad", "model.onnx", "-o", "plain.onnx")["parameters"]
    solder("optimize", "plain.onnx", "-o", "fused.onnx")

    fused = onnx.load("fused.onnx")
    block = next(n for n in fused.graph.node if n.op_type == f"FusedFeedForward_{norm}_gelu")
    hidden, mask = block.output[1], block.output[3]
    for value, kind in ((hidden, onnx.TensorProto.FLOAT), (mask, onnx.TensorProto.BOOL)):
        fused.graph.output.append(onnx.helper.make_tensor_value_info(value, kind, [None] * 3))
    onnx.save(fused, "exposed.onnx")
    model = onnx.load("model.onnx")
    inputs = random_inputs(model, {})
    drawn = run_onnxruntime("exposed.onnx", inputs)
    masks = [drawn[hidden] != 0, drawn[mask]]
    assert all(0.3 < mask.mean() < 0.7 for mask in masks)
    assert not np.array_equal(masks[0].flat[: masks[1].size], masks[1].ravel())

    onnx.save(with_fixed_masks(model, [2 * mask for mask in masks]), "fixed.onnx")
    solder("grad", "fixed.onnx", "-o", "oracle.onnx", "--params", ",".join(parameters))
    assert_close(drawn, run_solder("oracle.onnx", inputs, "--device", "reference"))


def test_calls_of_one_function_draw_different_masks():
    call = 'solder.FusedLinearActivation<activation = "gelu", ratio = 0.5, seed = {}>(x, w)'
    nodes = f"a = {call.format(11)} b = {call.format(900)}"
    model = write_model("float[8,8] x, float[8,8] w", nodes, output="a, b")
    assert len(model.functions) == 1
    outputs = run_onnxruntime("case.onnx", random_inputs(model, {}))
    assert not np.array_equal(outputs["a"] == 0, outputs["b"] == 0)


def test_a_saved_resize_gradient_loads_where_sizes_are_unknown():
    model = write_model(
        "float[N,1,2,3] x, float[1,1,1,1] w, float[A,B,C,D] g",
        'c = Conv(x, w) r = Resize<mode = "linear", axes = [2, 3]>(c, "", "", s) p = Mul(r, g) '
        "y = ReduceSum<keepdims = 0>(p)",
        "int64[2] s = {4, 5}",
    )
    solder("grad", "case.onnx", "-o", "grad.onnx", "--params", "w")
    data = random_inputs(model, {"N": 2, "A": 1, "B": 1, "C": 4, "D": 5})
    assert_close(run_onnxruntime("grad.onnx", data), run_solder("grad.onnx", data))


@pytest.mark.parametrize("call", ["MaxPool<kernel_shape = [2]>(x)", "Gather<axis = 2>(x, i)"])
def test_a_saved_float16_gradient_that_scatters_runs(call):
    nodes = f"p = {call} f = Cast<to = 1>(p) y = ReduceSum<keepdims = 0>(f)"
    write_model("float16[1,1,4] x", nodes, "int64[3] i = {1, 1, 3}")
    solder("grad", "case.onnx", "-o", "grad.onnx", "--params", "x")
    data = {"x": np.array([[[0, 2, 1, 3]]], np.float16)}
    assert run_onnxruntime("grad.onnx", data)["x.grad"].tolist() == [[[0, 2, 0, 1]]]
