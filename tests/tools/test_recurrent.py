"""LSTM, GRU and RNN against ONNX Runtime, and their gradients against its finite differences."""

import numpy as np
import onnx
import pytest
from conftest import assert_close, run_onnxruntime, run_solder, solder, solder_json
from onnx import helper

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
BOTH = {"direction": "bidirectional"}
# The op, its optional inputs, and its attributes.
FORMS = [
    ("RNN", "", {}),
    ("RNN", "b lengths h", {**BOTH, "activations": ["Relu", "Softsign"], "clip": 0.9}),
    ("GRU", "b h", {"direction": "reverse", "clip": 0.9}),
    ("GRU", "b lengths", {**BOTH, "linear_before_reset": 1}),
    (
        "GRU",
        "h",
        {
            **BOTH,
            "linear_before_reset": 1,
            "activations": ["HardSigmoid", "Elu", "Sigmoid", "ScaledTanh"],
            "activation_alpha": [0.3, 0.8, 1.2],
            "activation_beta": [0.4, 0.7],
        },
    ),
    ("LSTM", "b lengths h c p", BOTH),
    ("LSTM", "b c", {"input_forget": 1, "clip": 0.6}),
    (
        "LSTM",
        "p",
        {
            "activations": ["Sigmoid", "LeakyRelu", "Affine"],
            "activation_alpha": [0.2, 0.5],
            "activation_beta": [0.1],
        },
    ),
]
each_form = pytest.mark.parametrize(("op", "optional", "attributes"), FORMS)


def operands(op, optional, attributes, length=5, hidden=3):
    ways, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * hidden
    shapes = {"x": (length, 4, 2), "w": (ways, width, 2), "r": (ways, width, hidden)}
    shapes |= {"b": (ways, 2 * width), "p": (ways, 3 * hidden)}
    shapes |= dict.fromkeys("hc", (ways, 4, hidden))
    random = np.random.default_rng(0)
    data = {name: random.uniform(-1, 1, shape).astype("f") for name, shape in shapes.items()}
    data["lengths"] = np.int32([length, 1, 0, length - 2])
    return {name: data[name] for name in ["x", "w", "r", *optional.split()]}


def save(path, op, data, attributes, *, with_loss=False):
    """With the loss, all that is not the lengths is a weight."""
    inputs = [name if name in data else "" for name in ("x", "w", "r", "b", "lengths", *"hcp")]
    while not inputs[-1]:
        inputs.pop()
    outputs = {"y": 4, "last_h": 3} | ({"last_c": 3} if op == "LSTM" else {})
    nodes = [helper.make_node(op, inputs, outputs, hidden_size=data["r"].shape[2], **attributes)]
    if with_loss:
        for name in outputs:
            nodes.append(helper.make_node("Exp", [name], [f"{name}.exp"]))
            nodes.append(helper.make_node("ReduceMean", [f"{name}.exp"], [f"{name}.1"], keepdims=0))
        nodes.append(helper.make_node("Sum", [f"{name}.1" for name in outputs], ["loss"]))
        outputs = {"loss": 0}
    declare = helper.make_tensor_value_info
    real = helper.np_dtype_to_tensor_dtype(data["x"].dtype)
    graph = helper.make_graph(
        nodes,
        "g",
        [
            declare(name, real if x.dtype.kind == "f" else onnx.TensorProto.INT32, [None] * x.ndim)
            for name, x in data.items()
        ],
        [declare(name, real, [None] * rank) for name, rank in outputs.items()],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, path)


@each_form
def test_gives_onnxruntimes_values(op, optional, attributes):
    data = operands(op, optional, attributes)
    save("m.onnx", op, data, attributes)
    expected = run_onnxruntime("m.onnx", data)
    for device in ("cpu", "reference"):
        assert_close(run_solder("m.onnx", data, "--device", device), expected)
    solder("optimize", "m.onnx", "-o", "saved.onnx", "--no-verify")
    assert_close(run_onnxruntime("saved.onnx", data), expected)


def test_takes_the_batch_first():
    op, optional, attributes = "LSTM", "b lengths h c", BOTH
    data = operands(op, optional, attributes)
    save("m.onnx", op, data, attributes)
    expected = {k: np.moveaxis(y, -2, 0) for k, y in run_onnxruntime("m.onnx", data).items()}
    data |= {name: np.ascontiguousarray(data[name].swapaxes(0, 1)) for name in "xhc"}
    save("m.onnx", op, data, {**attributes, "layout": 1})
    assert_close(run_solder("m.onnx", data), expected)


def save_gradients(op, data, attributes):
    save("m.onnx", op, data, attributes, with_loss=True)
    names = [name for name in data if name != "lengths"]
    solder("grad", "m.onnx", "--params", ",".join(names), "-o", "g.onnx")
    return names


@each_form
def test_gradients_are_the_slopes_of_the_loss(op, optional, attributes):
    data = operands(op, optional, attributes)
    names = save_gradients(op, data, attributes)
    found = run_solder("g.onnx", data)
    assert_close(run_onnxruntime("g.onnx", data), found)

    # The reference device computes in float64, so differences can be small.
    data = {name: x.astype("d") if name in names else x for name, x in data.items()}
    save("m.onnx", op, data, attributes, with_loss=True)
    random = np.random.default_rng(1)
    steps = {name: 1e-6 * random.normal(size=data[name].shape) for name in names}
    ahead, behind = (
        run_solder("m.onnx", data | {name: data[name] + sign * steps[name] for name in names})
        for sign in (1, -1)
    )
    terms = [np.vdot(found[f"{name}.grad"], steps[name]) for name in names]
    assert sum(terms) == pytest.approx(
        (ahead["loss"] - behind["loss"]) / 2, abs=1e-5 * np.abs(terms).sum()
    )


def test_a_training_graph_can_be_written_in_standard_ops():
    data = operands("GRU", "b lengths", BOTH)
    save_gradients("GRU", data, BOTH)
    solder("optimize", "g.onnx", "-o", "plain.onnx", "--target", "onnx", "--no-verify")
    assert not onnx.load("plain.onnx").functions
    assert_close(run_onnxruntime("plain.onnx", data), run_solder("g.onnx", data))


def test_weights_that_torchscript_joined_are_chosen_together():
    data = operands("GRU", "b", {})
    save("m.onnx", "GRU", data, {}, with_loss=True)
    model = onnx.load("m.onnx")
    model.producer_name = "pytorch"
    del model.graph.input[1:]
    model.graph.node[0].name = "/cell/GRU_1"
    for slot, name in enumerate("wrb", 1):
        model.graph.node[0].input[slot] = folded = f"onnx::GRU_{slot}"
        model.graph.initializer.append(onnx.numpy_helper.from_array(data[name], folded))
    onnx.save(model, "m.onnx")
    grad = ("grad", "m.onnx", "-o", "g.onnx", "--freeze")
    assert solder_json(*grad, "cell.weight_hh_l1,cell.bias*")["parameters"] == ["onnx::GRU_1"]
    assert "only together" in solder(*grad, "cell.bias_ih_l1", status=2).stderr


def test_a_longer_sequence_has_no_more_tasks():
    save_gradients("LSTM", operands("LSTM", "b", {}), {})
    shapes = ("--shape", "w=1x12x2", "--shape", "r=1x12x3", "--shape", "b=1x24")
    short, long = (
        len(solder_json("plan", "g.onnx", *shapes, "--shape", f"x={length}x4x2")["launches"])
        for length in (5, 5000)
    )
    assert short == long


def test_an_empty_sequence_leaves_the_first_state():
    data = operands("GRU", "h", {}, length=0)
    save("m.onnx", "GRU", data, {})
    assert_close(run_solder("m.onnx", data), {"y": np.zeros((0, 1, 4, 3)), "last_h": data["h"]})


@pytest.mark.parametrize(
    ("change", "attributes", "words"),
    [
        ({"lengths": np.int32([6, 1, 1, 1])}, {}, "out of range"),
        ({"lengths": np.int32([-1, 1, 1, 1])}, {}, "out of range"),
        ({"w": np.zeros((1, 4, 2), "f")}, {}, "input 1 is float[1,4,2]"),
        ({}, {"activations": ["Gelu"]}, "the activation 'Gelu' is not supported"),
        ({}, {"direction": "sideways"}, "its direction is 'sideways'"),
    ],
)
def test_refuses(change, attributes, words):
    data = operands("RNN", "lengths", {}) | change
    save("m.onnx", "RNN", data, attributes)
    np.savez("in.npz", **data)
    assert words in solder("run", "m.onnx", "--inputs", "in.npz", "-o", "o.npz", status=2).stderr
