"""Carrying outputs to the next run, and reading them where they lie."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import solder
from conftest import EMULATED
from decoders import CACHES, MASKINGS, PLACES, WORDS, decoder, feeds

needs_cuda = pytest.mark.skipif(not EMULATED.exists(), reason="built without the CUDA toolkit")
CUDA = pytest.param("cuda", marks=needs_cuda)
COUNTER = onnx.parser.parse_model(
    """<ir_version: 10, opset_import: ["" : 22]>
    g (float[N] x, float[N] step) => (float[N] y, float[N] turned) <int64[1] back = {-1},
        int64[1] end = {-9}, int64[1] axis = {0}> {
        y = Add(x, step) turned = Slice(x, back, end, axis, back) }"""
)


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setenv("SOLDER_CUDA_BACKEND", str(EMULATED))


class Pair:
    """A predictor that carries its cache, and ONNX Runtime, which is handed it."""

    def __init__(self, model, tolerance=1e-5, **options):
        self.predictor = solder.Predictor(model, **options)
        self.predictor.carry(CACHES)
        self.session = ort.InferenceSession(model.SerializeToString())
        self.cache, self.tolerance = {}, tolerance

    def assert_close(self, got, right):
        assert got.shape == right.shape
        assert np.abs(got - right).max() <= self.tolerance * np.abs(right).max()

    def run(self, inputs):
        logits, *cache = self.session.run(["logits", *CACHES], self.cache | inputs)
        self.cache = dict(zip(CACHES.values(), cache, strict=True))
        outputs = self.predictor.run(inputs)
        assert list(outputs) == ["logits"]
        self.assert_close(outputs["logits"], logits)

    def run_all(self, all_inputs):
        for inputs in all_inputs:
            self.run(inputs)
        for output, name in CACHES.items():
            self.assert_close(self.predictor.read(output), self.cache[name])
            self.assert_close(self.predictor.read(name), self.cache[name])


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_200_tokens_of_a_padded_batch_and_new_starts(device):
    pair = Pair(decoder(), device=device)
    pair.run_all(feeds(3, 5, 200))
    pair.run_all(feeds(3, 4, 6, seed=1))
    pair.run_all(feeds(1, 1, 6, seed=2))


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_row_that_is_hidden_throughout_sees_no_spare_room(masking):
    Pair(decoder(masking)).run_all(feeds(7, 2, 8))


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2**-5), ("fp16", 2**-8)])
def test_16_bit_weights(device, precision, tolerance):
    Pair(decoder(), tolerance, device=device, precision=precision).run_all(feeds(1, 9, 5))


def test_a_cache_that_is_given_back_and_several_tokens_at_once():
    pair, runs = Pair(decoder()), list(feeds(2, 3, 12))
    pair.run_all(runs[:6])
    saved = {name: pair.predictor.read(name) for name in CACHES.values()}
    pair.run_all(runs[6:9])
    pair.run_all([runs[6] | saved, runs[7]])
    both = np.concatenate([runs[8]["ids"], runs[9]["ids"]], 1)
    pair.run_all([runs[9] | {"ids": both}, *runs[10:]])


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_run_that_fails_leaves_the_cache(device):
    pair, runs = Pair(decoder(), device=device), list(feeds(1, 3, 7))
    pair.run_all(runs[:5])
    for bad in (runs[5] | {"ids": np.array([[WORDS]])}, runs[0] | {"ids": np.array([[WORDS] * 3])}):
        with pytest.raises(solder.Error, match="out of range"):
            pair.predictor.run(bad)
    with pytest.raises(solder.Error, match="has sizes"):
        pair.predictor.run(runs[5], out={"logits": np.zeros(3, np.float32)})
    pair.run_all(runs[5:])


def test_a_place_beyond_the_models_table_is_refused():
    pair, runs = Pair(decoder()), list(feeds(1, PLACES - 4, 5))
    pair.run_all(runs[:-1])
    with pytest.raises(solder.Error, match="out of range"):
        pair.predictor.run(runs[-1])


def test_what_cannot_be_carried_is_named():
    predictor = solder.Predictor(decoder())
    for pairs, words in [
        ({"y": "ids"}, "no output 'y'"),
        ({"logits": "ids"}, "cannot be carried to input 'ids'"),
        ({"present_k0": "past_k0", "present_v0": "past_k0"}, "two outputs"),
    ]:
        with pytest.raises(solder.Error, match=words):
            predictor.carry(pairs)
    predictor.carry(CACHES)
    with pytest.raises(solder.Error, match=r"'past_k0' .* is not set"):
        predictor.run(list(feeds(1, 2, 1))[1])
    with pytest.raises(solder.Error, match="both bound and carried"):
        predictor.bind("past_k0", np.zeros((1, 2, 0, 16), np.float32))


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_any_output_is_carried_from_the_last_run_on(device):
    predictor, step = solder.Predictor(COUNTER, device=device), {"step": np.float32([1, 2])}
    predictor.run(step | {"x": np.float32([0, 0])})
    predictor.carry({"y": "x"})
    assert [predictor.run(step)["turned"].tolist() for _ in range(2)] == [[2, 1], [4, 2]]
    assert predictor.read("y").tolist() == [3, 6]
    assert predictor.clone().output_names == ["y", "turned"]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_outputs_lie_in_place_or_go_to_the_callers_array(device):
    predictor, step = solder.Predictor(COUNTER, device=device), {"step": np.float32([1, 2, 3])}
    view = predictor.run(step | {"x": np.float32([10, 20, 30])}, copy=False)["y"]
    assert view.__dlpack_device__() == (1 if device == "cpu" else 2, 0)
    target = np.zeros(3, np.float32)
    with pytest.raises(solder.Error):
        predictor.run({"x": view, "step": np.float32([1, 2])})
    outputs = predictor.run(step | {"x": view}, out={"y": target})
    assert outputs["y"] is target
    assert target.tolist() == [12, 24, 36]
    assert outputs["turned"].tolist() == [33, 22, 11]
    with pytest.raises(ValueError, match="dense and writeable"):
        predictor.run(step | {"x": target}, out={"y": np.zeros(6, np.float32)[::2]})
    with pytest.raises(solder.Error, match=r"has sizes \[3\], but was given \[4\]"):
        predictor.run(step | {"x": target}, out={"y": np.zeros(4, np.float32)})


def test_a_view_outlives_its_predictor():
    x = np.ones(1 << 20, np.float32)
    view = solder.Predictor(COUNTER).run({"x": x, "step": x}, copy=False)["y"]
    assert not view.flags.writeable
    assert (view == 2).all()
