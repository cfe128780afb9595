"""Training models as exporters really write them."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from conftest import run_onnxruntime, solder, solder_json

KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
FOLDED = "pkg.onnxscript.optimizer.folded_from"
CLASSIFY = ["--loss", "cross-entropy"]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def export(graph, weights, metadata=None, producer=""):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {graph}')
    for name, weight in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    for name, entry in (metadata or {}).items():
        info = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, weights[name].shape)
        onnx.helper.set_metadata_props(info, entry)
        model.graph.value_info.append(info)
    model.producer_name = producer
    onnx.save(model, "m.onnx")


def train(*flags, model="m.onnx", steps=3):
    job = ["train", model, "--data", "d.npz", "--steps", steps, "--lr", 0.1, "-o", "t.onnx"]
    done = solder(*job, "--json", *flags)
    return json.loads(done.stdout) | {"said": done.stderr}


def refusal(*flags):
    return solder("train", "m.onnx", "--data", "d.npz", "--steps", 1, *flags, status=2).stderr


def trained():
    return {w.name: onnx.numpy_helper.to_array(w) for w in onnx.load("t.onnx").graph.initializer}


def cross_entropy(scores, labels, axis):
    picked = np.take_along_axis(scores, np.expand_dims(labels, axis), axis).squeeze(axis)
    return (np.log(np.exp(scores).sum(axis)) - picked).mean()


def test_statistics_masks_and_class_weights_are_not_trained():
    ones = np.ones(3, "f")
    export(
        """(float[N,3] x, int64[N] labels) => (float loss) {
          c = Sub(x, "m.mean") d = Div(c, "m.std")
          n = BatchNormalization(d, "m.s", "m.b", "m.mu", "m.var")
          z = Add(n, "m.mask") loss = SoftmaxCrossEntropyLoss(z, labels, "loss.weight") }""",
        {
            f"m.{name}": ones * (i + 1)
            for i, name in enumerate(["mean", "std", "s", "b", "mu", "var"])
        }
        | {"m.mask": np.array([0, 0, -np.inf], "f"), "loss.weight": np.array([1, 2, 3], "f")},
    )
    np.savez("d.npz", x=normal(8, 3), labels=np.arange(8) % 2)
    told = train("--batch-size", 2, "--accumulate", 2, "--eval", "d.npz")
    assert told["parameters"] == ["m.s", "m.b"]
    assert "('m.mean' and 5 more): they are not trained" in told["said"]
    assert train("--params", "m.*")["parameters"] == ["m.s", "m.b"]
    assert train("--params", "m.mu,m.s")["parameters"] == ["m.s", "m.mu"]


def test_what_the_dynamo_exporter_records_is_used_and_kept():
    export(
        """(float[N,3] x) => (float[N,3] y) {
          a = Mul(x, val_1) b = Add(a, offset) c = MatMul(b, val_2)
          d = Add(c, shift) y = Add(d, shift) }""",
        {"val_1": normal(1), "offset": normal(3), "val_2": normal(3, 3), "shift": np.zeros(3, "f")},
        {
            "val_1": {FOLDED: "['val_7', 'val_8']"},
            "offset": {KIND: "BUFFER"},
            "val_2": {FOLDED: "['head.weight']"},
            "shift": {KIND: "PARAMETER"},
        },
    )
    np.savez("d.npz", x=normal(4, 3), labels=np.arange(4) % 3)
    told = train(*CLASSIFY)
    assert told["parameters"] == ["val_2", "shift"]
    solder("optimize", "t.onnx", "-o", "t.onnxtxt", "--passes", "dead_code")
    assert train(*CLASSIFY, "--freeze", "head.*", model="t.onnxtxt")["parameters"] == ["shift"]


def test_what_the_exporter_computed_from_a_weight_is_refused():
    export(
        """(float[N,3] x) => (float[N,3] y) {
          a = Sub(x, prior_mean) b = Mul(a, cos) y = Add(b, embedding_1) }""",
        {"prior_mean": normal(3), "cos": normal(1, 3), "embedding_1": -normal(3)},
        {
            "prior_mean": {KIND: "PARAMETER"},
            "cos": {FOLDED: "['rotary.inv_freq', 'val_3']"},
            "embedding_1": {FOLDED: "['arange', 'wpe.weight']"},
        },
    )
    np.savez("d.npz", x=normal(4, 3), labels=np.arange(4) % 3)
    assert "computed 'embedding_1' from parameter 'wpe.weight'" in refusal(*CLASSIFY)
    assert train(*CLASSIFY, "--as-exported")["parameters"] == ["prior_mean", "embedding_1"]
    assert train(*CLASSIFY, "--freeze", "*wpe*")["parameters"] == ["prior_mean"]
    assert train(*CLASSIFY, "--params", "rotary.*")["parameters"] == ["cos"]


def test_a_frozen_weight_stays_though_its_alias_is_anothers_name():
    export(
        """(float[N,3] x) => (float[N,3] y) {
          ["/m/MatMul"] a = MatMul(x, val_1) y = Mul(a, "m.weight") }""",
        {"val_1": normal(3, 3), "m.weight": normal(3)},
    )
    np.savez("d.npz", x=normal(4, 3), labels=np.arange(4) % 3)
    train(*CLASSIFY, "--freeze", "val_1")
    assert (trained()["val_1"] == normal(3, 3)).all()
    assert (trained()["m.weight"] != normal(3)).all()


def test_a_renamed_weight_goes_by_its_node_or_its_bias():
    export(
        """(float[N,3] x) => (float[N,3] y) {
          ["/body/body.0/body.0.1/MatMul"] a = MatMul(x, "onnx::MatMul_1")
          b = MatMul(a, val_2) y = Add(b, "head.bias") }""",
        {"onnx::MatMul_1": normal(3, 3), "val_2": -normal(3, 3), "head.bias": normal(3)},
    )
    np.savez("d.npz", x=normal(4, 3), labels=np.arange(4) % 3)
    assert train(*CLASSIFY, "--params", "body.0.1.weight")["parameters"] == ["onnx::MatMul_1"]
    assert train(*CLASSIFY, "--params", "head.*")["parameters"] == ["val_2", "head.bias"]


def test_a_weight_and_its_transposed_copy_train_as_one():
    table = normal(5, 3)
    graph = """(int64[N] x) => (float[N,5] y) {{
          e = Gather("emb.weight", x) {} y = MatMul(e, val_0) }}"""
    np.savez("d.npz", x=np.arange(5), labels=np.roll(np.arange(5), 1))
    export(graph.format('val_0 = Transpose("emb.weight")'), {"emb.weight": table})
    expected = train(*CLASSIFY)["losses"]
    export(graph.format(""), {"emb.weight": table, "val_0": table.T})
    for flags in ([], ["--params", "val_0"]):
        told = train(*CLASSIFY, *flags)
        assert told["losses"] == pytest.approx(expected, rel=1e-6)
        assert "'val_0' is a transposed copy of 'emb.weight'" in told["said"]
        assert (trained()["val_0"] == trained()["emb.weight"].T).all()
        assert (trained()["emb.weight"] != table).all()


@pytest.mark.parametrize(("producer", "ddof"), [("", 0), ("pytorch", 1)])
def test_a_batch_norm_in_training_mode_keeps_its_running_statistics(producer, ddof):
    export(
        """(float[N,3] x) => (float[N,3] y) <float r = {0.5}, bool on = {1}> {
          n, p, q = BatchNormalization<training_mode = 1>(x, s, b, mu, var)
          y = Dropout(n, r, on) }""",
        {"s": normal(3), "b": -normal(3), "mu": np.zeros(3, "f"), "var": np.ones(3, "f")},
        producer=producer,
    )
    x, labels = normal(8, 3) * 2 + 1, np.arange(8) % 3
    np.savez("d.npz", x=x, labels=labels)
    told = train(*CLASSIFY, "--eval", "d.npz")
    kept = 0.9**3
    assert trained()["mu"] == pytest.approx((1 - kept) * x.mean(0), rel=1e-5)
    assert trained()["var"] == pytest.approx(kept + (1 - kept) * x.var(0, ddof=ddof), rel=1e-5)
    scores = run_onnxruntime("t.onnx", {"x": x})["y"]
    assert told["evaluations"][1]["loss"] == pytest.approx(cross_entropy(scores, labels, 1), 1e-5)
    train(*CLASSIFY, "--precision", "bf16", "--checkpoint", "c")
    assert np.load("c")["state/mu"] == pytest.approx((1 - kept) * x.mean(0), abs=0.02)
    parts = [*CLASSIFY, "--batch-size", 4, "--accumulate", 2]
    assert "--split-statistics" in refusal(*parts)
    train(*parts, "--split-statistics", "--training-mode")
    norm = onnx.load("t.onnx").graph.node[0]
    assert onnx.helper.get_node_attr_value(norm, "training_mode") == 1


def test_a_batch_norm_that_is_called_twice_counts_both_calls():
    export(
        """(float[N,3] x) => (float[N,3] y) {
          a, p, q = BatchNormalization<training_mode = 1>(x, s, b, mu, var) z = Mul(x, x)
          c, r, t = BatchNormalization<training_mode = 1>(z, s, b, mu, var) y = Add(a, c) }""",
        {"s": normal(3), "b": -normal(3), "mu": np.zeros(3, "f"), "var": np.ones(3, "f")},
    )
    x, labels = normal(8, 3), np.arange(8) % 3
    np.savez("d.npz", x=x, labels=labels)
    told = train(*CLASSIFY, "--eval", "d.npz", steps=1)
    assert trained()["mu"] == pytest.approx(0.09 * x.mean(0) + 0.1 * (x * x).mean(0), rel=1e-5)
    scores = run_onnxruntime("t.onnx", {"x": x})["y"]
    assert told["evaluations"][1]["loss"] == pytest.approx(cross_entropy(scores, labels, 1), 1e-5)


@pytest.mark.parametrize("axis", [1, 3])
def test_the_class_axis_is_the_one_that_fits_the_labels_or_is_asked_for(axis):
    for width, flags in [(4, []), (3, ["--class-axis", axis])]:
        sizes = f"[N,3,3,{width}]"
        export(f"(float{sizes} x) => (float{sizes} y) {{ y = Mul(x, w) }}", {"w": normal(3, 1, 1)})
        x = normal(2, 3, 3, width)
        labels = x.argmin(axis)
        np.savez("d.npz", x=x, labels=labels)
        expected = cross_entropy(x * normal(3, 1, 1), labels, axis)
        assert train(*CLASSIFY, *flags)["losses"][0] == pytest.approx(expected, rel=1e-5)
    assert "give --class-axis" in refusal(*CLASSIFY)


@pytest.mark.parametrize("norm", ["ReduceL2(a, last)", "Sqrt(s)"])
def test_a_norm_at_zero_has_no_gradient(norm):
    export(
        f"""(float[N,3] x) => (float loss) <int64[1] last = {{1}}> {{
          a = Mul(x, w) q = Mul(a, a) s = ReduceSum(q, last) n = {norm}
          loss = ReduceSum<keepdims = 0>(n) }}""",
        {"w": np.ones(3, "f")},
        producer="pytorch",
    )
    np.savez("d.npz", x=np.array([[0, 0, 0], [3, 4, 0]], "f"))
    train(steps=1)
    assert trained()["w"] == pytest.approx([1 - 0.9 / 5, 1 - 1.6 / 5, 1])


def test_the_parts_of_a_split_into_a_sequence_have_gradients():
    graph = """(float[N,4] x) => (float[N,2] y)
          <int64 two = {{2}}, int64 i = {{0}}, int64 j = {{1}}> {{
          a = Mul(x, w) {} y = Mul(p, q) }}"""
    np.savez("d.npz", x=normal(4, 4), labels=np.arange(4) % 2)
    export(graph.format("p, q = Split<axis = 1, num_outputs = 2>(a)"), {"w": normal(4)})
    expected = train(*CLASSIFY)["losses"]
    parts = "s = SplitToSequence<axis = 1>(a, two) p = SequenceAt(s, i) q = SequenceAt(s, j)"
    export(graph.format(parts), {"w": normal(4)})
    assert train(*CLASSIFY, "--batch-size", 2, "--accumulate", 2)["losses"] == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("batch", [[], ["--batch-size", 4]])
def test_labels_may_have_or_lack_a_last_axis_of_one(batch):
    x, labels = normal(4, 3), np.arange(4) % 2
    export("(float[N,3] x) => (float[N,1] y) { y = MatMul(x, w) }", {"w": normal(3, 1)})
    np.savez("d.npz", x=x, labels=x[:, 0])
    expected = ((x @ normal(3, 1) - x[:, :1]) ** 2).mean()
    assert train("--loss", "mse", *batch)["losses"][0] == pytest.approx(expected, rel=1e-5)
    export("(float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", {"w": normal(3, 2)})
    np.savez("d.npz", x=x, labels=labels[:, None])
    expected = cross_entropy(x @ normal(3, 2), labels, 1)
    assert train(*CLASSIFY, *batch)["losses"][0] == pytest.approx(expected, rel=1e-5)


def test_a_batch_size_that_is_built_into_the_loss_cannot_change():
    export(
        """(float[2,3] x) => (float loss) <float two = {2}> {
          a = Mul(x, w) b = ReduceSum<keepdims = 0>(a) [mean] loss = Div(b, two) }""",
        {"w": normal(3)},
    )
    np.savez("d.npz", x=normal(4, 3))
    job = ["train", "m.onnx", "--data", "d.npz", "--steps", 1, "--batch-size"]
    assert len(solder_json(*job, 2)["losses"]) == 1
    assert "Div node 'mean' may rely on that" in solder(*job, 4, status=2).stderr


def test_a_range_whose_start_and_step_are_floats_has_a_known_length():
    export(
        """(float[N,4] x) => (int64[N] y) <float zero = {0}, float one = {1}> {
          s = Shape<end = 1>(x) n = Squeeze(s) a = CastLike(zero, n) b = CastLike(one, n)
          r = Range(a, n, b) y = Neg(r) }""",
        {},
    )
    assert "r: int64[N]" in solder("show", "m.onnx", "--text").stdout


def test_a_size_that_comes_from_a_remainder_is_known():
    export(
        """(float[N,4] x) => (float[N,2,2] y)
          <int64[1] zero = {0}, int64[1] three = {3}, int64[1] two = {2}> {
          a = Mul(x, w) s = Shape(a) end = Mod(three, two) first = Slice(s, zero, end)
          sizes = Concat<axis = 0>(first, two, two) b = Reshape(a, sizes) y = Tanh(b) }""",
        {"w": normal(4)},
    )
    assert "b: float[N,2,2]" in solder("show", "m.onnx", "--text").stdout
