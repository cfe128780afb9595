"""Training through calls, through ops with a function body, and of weights in Constant nodes."""

import numpy as np
import onnx
import pytest
from conftest import assert_close, run_onnxruntime, run_solder, solder, solder_json

X = np.float32([-100, -3, -0.5, 0, 0.5, 3, 100])
ABOVE = X > 0
DECAY = np.exp(np.minimum(X, 0))
# As in PyTorch, also at the kinks.
SLOPES = {
    "LeakyRelu<alpha = 0.25>(x)": np.where(ABOVE, 1, 0.25),
    "PRelu(x, k)": np.where(ABOVE, 1, 0.5),
    "Elu<alpha = 0.5>(x)": np.where(ABOVE, 1, 0.5 * DECAY),
    "Selu(x)": 1.050701 * np.where(ABOVE, 1, 1.673263 * DECAY),
    "Celu<alpha = 2.0>(x)": np.sqrt(DECAY),
    "HardSigmoid<alpha = 1.0>(x)": np.float32(X == 0),
    "HardSwish(x)": np.where(abs(X) < 3, X / 3 + 0.5, ABOVE),
    "Softsign(x)": 1 / (1 + abs(X)) ** 2,
    "ThresholdedRelu(x)": np.float32(X > 1),
}


def write(signature, nodes, functions="", opset=19):
    imports = f'opset_import: ["" : {opset}, "local" : 1]'
    text = f"<ir_version: 9, {imports}> g {signature} {{ {nodes} }}"
    for function in filter(None, functions.split(";")):
        text += f'<domain: "local", {imports}> {function}'
    onnx.save(onnx.parser.parse_model(text), "m.onnx")


def gradients(data):
    """They are the same in Solder and in ONNX Runtime."""
    floats = [name for name, x in data.items() if x.dtype.kind == "f"]
    solder("grad", "m.onnx", "--params", ",".join(floats), "-o", "g.onnx")
    found = run_solder("g.onnx", data)
    assert_close(run_onnxruntime("g.onnx", data), found)
    assert_close(found, run_onnxruntime("m.onnx", data))
    return found


@pytest.mark.parametrize("call", SLOPES)
def test_an_activation_has_pytorchs_slope(call):
    write(
        "(float[7] x) => (float loss) <float[1] k = {0.5}>",
        f"y = {call} loss = ReduceSum<keepdims = 0>(y)",
    )
    assert_close(gradients({"x": X}), {"x.grad": SLOPES[call]})


def test_a_loss_with_a_function_body():
    write("(float[2,3] x, int64[2] i) => (float loss)", "loss = NegativeLogLikelihoodLoss(x, i)")
    found = gradients({"x": np.ones((2, 3), "f"), "i": np.int64([2, 0])})
    assert_close(found, {"x.grad": -np.eye(3)[[2, 0]] / 2})


@pytest.mark.parametrize(
    "call",
    [
        "LpPool<kernel_shape = [2, 3], strides = [2, 1]>(x)",
        'Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">'
        '(x, region, "", sizes)',
        'Resize<mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "not_smaller">'
        '(x, "", "", box)',
        'ScatterElements<reduction = "mul">(x, places, x)',
    ],
)
def test_a_saved_gradient_runs_in_onnxruntime(call):
    constants = """float[8] region = {0, 0, 0.2, -0.3, 1, 1, 0.9, 1.1},
        int64[4] sizes = {1, 1, 3, 7}, int64[2] box = {5, 9}, int64 zero = {0}"""
    write(
        f"(float[1,1,4,5] x) => (float loss) <{constants}>",
        f"s = Shape(x) places = Expand(zero, s) y = {call} loss = ReduceL2<keepdims = 0>(y)",
    )
    x = np.random.default_rng(0).normal(size=(1, 1, 4, 5)).astype("f")
    found = gradients({"x": x})
    # The loss grows as that power of the input's scale.
    power = 2 if "mul" in call else 1
    assert np.vdot(found["x.grad"], x) == pytest.approx(power * found["loss"], 1e-5)


def train(*flags, steps=3, rate=0.1):
    random = np.random.default_rng(0)
    np.savez("d.npz", x=random.normal(size=(6, 2)).astype("f"))
    return solder_json("train", "m.onnx", "--data", "d.npz", "--steps", steps, "--lr", rate, *flags)


WEIGHTS = {"w": "float[2,2] {0.5, -1, 0.25, 2}", "b": "float[2] {0.1, -0.2}"}
STORED = ", ".join(tensor.replace(" {", f" {name} = {{") for name, tensor in WEIGHTS.items())
PLAIN = "h = Gemm(x, w, b) a = Elu(h) s = Mul(a, a) loss = ReduceMean<keepdims = 0>(s)"


@pytest.fixture
def plain_losses():
    write(f"(float[N,2] x) => (float loss) <{STORED}>", PLAIN)
    losses = train()["losses"]
    assert losses[2] < losses[0]
    return losses


def test_trains_through_nested_functions(plain_losses):
    write(
        f"(float[N,2] x) => (float loss) <{STORED}>",
        "a = local.Layer(x, w, b) s = Mul(a, a) loss = ReduceMean<keepdims = 0>(s)",
        """Dense (x, w, b) => (y) { y = Gemm(x, w, b) };
        Layer (x, w, b) => (y) { h = local.Dense(x, w, b) y = Elu(h) }""",
    )
    losses = train("--batch-size", 3, "--accumulate", 2, "--no-shuffle")["losses"]
    assert losses == pytest.approx(plain_losses, 1e-5)


def test_a_dropout_in_a_function_is_off_in_the_trained_model():
    write(
        f"(float[N,2] x) => (float loss) <{STORED}>",
        PLAIN.replace("Elu", "local.Drop"),
        """Drop (x) => (y) { r = Constant<value = float {0.5}>() on = Constant<value = bool {1}>()
            y = Dropout(x, r, on) }""",
    )
    train("-o", "out.onnx", rate=1e-12)
    x = np.ones((50, 2), "f")
    assert_close(run_onnxruntime("out.onnx", {"x": x}), {"loss": (0.85**2 + 0.8**2) / 2})


def test_trains_the_weights_in_constant_nodes(plain_losses):
    constants = WEIGHTS | {"one": "float[1] {1}"}
    nodes = "".join(f"{name} = Constant<value = {tensor}>() " for name, tensor in constants.items())
    write(
        "(float[N,2] x) => (float loss)",
        nodes + PLAIN.replace("a = Elu(h)", "g = Mul(h, one) a = Elu(g)"),
    )
    assert train("-o", "out.onnx", steps=2)["losses"] == pytest.approx(plain_losses[:2], 1e-5)
    assert_close(run_onnxruntime("out.onnx", dict(np.load("d.npz"))), {"loss": plain_losses[2]})
    assert solder_json("grad", "m.onnx", "--params", "one", "-o", "g.onnx")["parameters"] == ["one"]


@pytest.mark.parametrize("opset", [12, 13])
def test_an_old_batch_norm_trains_though_its_statistics_are_read(opset):
    losses = []
    for version, call in [
        (opset, "y, mean, variance, saved_mean, saved_variance = BatchNormalization"),
        (15, "y, mean, variance = BatchNormalization<training_mode = 1>"),
    ]:
        write(
            f"(float[N,2] x) => (float loss, float[2] mean) <{STORED}, float[2] m = {{0, 0}}, "
            "float[2] v = {1, 1}>",
            f"h = MatMul(x, w) {call}(h, b, b, m, v) e = Exp(y) loss = ReduceMean<keepdims = 0>(e)",
            opset=version,
        )
        losses.append(train()["losses"])
    assert losses[0] == losses[1]


def test_a_batch_of_sequences_is_split_only_along_its_rows():
    def write_gru(order):
        weights = ", ".join(
            f"float[1,3,{n}] {name} = {{{', '.join(['0.5', '-0.3', '0.8'] * n)}}}"
            for name, n in [("w", 1), ("r", 1)]
        )
        write(
            f"(float[N,2] x) => (float loss) <{weights}, int64[1] last = {{2}}>",
            f"""u = Unsqueeze(x, last) t = Transpose<perm = {order}>(u)
            y, h = GRU<hidden_size = 1>(t, w, r) s = Mul(y, h)
            loss = ReduceMean<keepdims = 0>(s)""",
        )

    parts = ("--batch-size", 4, "--accumulate", 2, "--no-shuffle")
    write_gru([1, 0, 2])
    assert train(*parts)["losses"] == pytest.approx(train()["losses"], 1e-5)
    write_gru([0, 1, 2])
    refusal = solder("train", "m.onnx", "--data", "d.npz", "--steps", 1, *parts, status=2)
    assert "GRU node 'y' may compare rows" in refusal.stderr
