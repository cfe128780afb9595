"""Random numbers and Fourier transforms."""

from itertools import product

import numpy as np
import onnx
import pytest
from conftest import assert_close, run_solder, solder, solder_json
from numpy.lib.stride_tricks import sliding_window_view
from test_op_sweeps import Sweep, floats

DRAWS = 40_000


def scalar(number, dtype=np.int64):
    return np.array(number, dtype)


def test_random_ops_follow_their_distributions(device):
    sweep = Sweep(21)
    like = sweep.given(np.zeros((2, DRAWS // 2), "f"))
    logits = np.log(floats([1, 2, 5], [3, 1, 4])) + floats([0], [500])
    logits[0, 0] = -np.inf
    names = [
        *sweep.case("RandomNormal", shape=[DRAWS], mean=3.0, scale=2.0),
        *sweep.case("RandomNormalLike", like, dtype=onnx.TensorProto.DOUBLE),
        *sweep.case("RandomUniform", shape=[DRAWS], low=-1.0, high=3.0),
        *sweep.case("RandomUniformLike", sweep.given(np.zeros(DRAWS, "e"))),
        *sweep.case("Bernoulli", np.tile(floats([0], [0.2], [1]), DRAWS)),
        *sweep.case("Multinomial", logits, sample_size=DRAWS),
    ]
    results = run_solder(sweep.save(), sweep.inputs, "--device", device)
    normal, unit, uniform, half, coins, classes = map(results.get, names)
    assert (unit.dtype, half.dtype, classes.dtype) == ("d", "e", "i")
    unit = unit.ravel()
    for z in ((normal - 3) / 2, unit):
        assert np.percentile(z, [2.275, 15.87, 50, 84.13]) == pytest.approx(
            [-2, -1, 0, 1], abs=0.06
        )
    assert abs(np.corrcoef([normal[1:], unit[1:], unit[:-1]]) - np.eye(3)).max() < 0.03
    for u in ((uniform + 1) / 4, half.astype("f")):
        assert u.min() >= 0 and u.max() < 1
        assert np.percentile(u, [10, 50, 90]) == pytest.approx([0.1, 0.5, 0.9], abs=0.01)
    assert coins.mean(1) == pytest.approx([0, 0.2, 1], rel=0.05)
    shares = [np.bincount(row, minlength=3) / DRAWS for row in classes]
    np.testing.assert_allclose(shares, [[0, 2 / 7, 5 / 7], [3 / 8, 1 / 8, 4 / 8]], rtol=0.05)


def test_optimizing_keeps_each_draw_and_writes_no_seed():
    sweep = Sweep(17)
    x = sweep.normal(9)
    sweep.node("RandomNormalLike", x)  # Dropping this one must not renumber the others.
    free = [sweep.case("Neg", *sweep.node("RandomNormalLike", x))[0] for _ in range(2)]
    seeded = [sweep.case("RandomUniform", shape=[9], seed=0.5)[0] for _ in range(2)]
    assert "verified by ONNX Runtime" in solder("optimize", sweep.save(), "-o", "out.onnx").stdout
    drawing = [n for n in onnx.load("out.onnx").graph.node if n.op_type.startswith("Random")]
    assert len(drawing) == 4
    assert [a.f for n in drawing for a in n.attribute if "seed" in a.name] == [0.5, 0.5]
    before = run_solder("sweep.onnx", sweep.inputs)
    sweep.compare(run_solder("out.onnx", sweep.inputs), before)
    assert (before[free[0]] != before[free[1]]).all()
    assert (before[seeded[0]] == before[seeded[1]]).all()
    assert (run_solder("out.onnx", sweep.inputs, "--seed", 1)[free[0]] != before[free[0]]).all()


def test_noise_is_fresh_at_each_step_and_passes_no_gradient():
    text = """<ir_version: 10, opset_import: ["" : 18]> g (float[N,2] x) => (float loss)
        <float[2] w = {1, 2}> {
            mean = Mul(x, w) noise = RandomNormalLike(mean) z = Add(mean, noise)
            loss = ReduceSum<keepdims = 0>(z)
        }"""
    onnx.save(onnx.parser.parse_model(text), "vae.onnx")
    x = {"x": floats([3, 4])}
    solder("grad", "vae.onnx", "-o", "grad.onnx")
    assert run_solder("grad.onnx", x)["w.grad"].tolist() == [3, 4]
    np.savez("zeros.npz", x=0 * x["x"])
    assert (
        len(set(solder_json("train", "vae.onnx", "--data", "zeros.npz", "--steps", 3)["losses"]))
        == 3
    )


def as_parts(z):
    return np.stack([z.real, z.imag], -1)


def test_dft_of_any_length():
    sweep, expected = Sweep(20), {}
    # One has a prime factor that takes a convolution, and one is cropped and padded.
    lengths = [(1, 1), (2, 2), (60, 60), (64, 64), (74, 74), (211, 211), (9, 4), (5, 14), (6, 7)]
    for (size, n), parts, inverse, onesided in product(lengths, [1, 2], [0, 1], [0, 1]):
        x = sweep.normal(2, size, 3, parts)
        z = sweep.inputs[x].astype("d") @ [1, 1j][:parts]
        [y] = sweep.case("DFT", x, scalar(n), scalar(-3), inverse=inverse, onesided=onesided)
        if inverse and onesided:
            expected[y] = np.fft.irfft(z, n, 1)[..., None]
        else:
            spectrum = (np.fft.ifft if inverse else np.fft.fft)(z, n, 1)
            expected[y] = as_parts(spectrum[:, : n // 2 + 1 if onesided else n])
    sweep.check(expected)


@pytest.mark.parametrize("n", [4, 5, 6, 9])
def test_the_gradient_of_an_inverse_from_half_a_spectrum(n):
    sweep = Sweep(17)
    x = sweep.normal(1, 4, 2)
    weights = sweep.random.standard_normal((n, 1), "f")
    [y] = sweep.node("DFT", x, scalar(n), inverse=1, onesided=1)
    [loss] = sweep.case("ReduceSum", *sweep.node("Mul", y, weights), keepdims=0)
    solder("grad", sweep.save(), "--loss", loss, "--params", x, "-o", "grad.onnx")
    right = np.concatenate([np.fft.irfft(np.eye(4) * unit, n) @ weights for unit in (1, 1j)], 1)
    assert_close(run_solder("grad.onnx", sweep.inputs), {f"{x}.grad": right[None]})


def test_stft(device):
    sweep, expected = Sweep(17), {}
    window = sweep.normal(20)
    # PyTorch exports a real signal without its last axis.
    signals = [((2, 53, 1), 1), ((2, 53, 2), 0), ((1, 20, 1), 0), ((2, 31), 1)]
    for (shape, onesided), has_window in product(signals, [False, True]):
        x = sweep.normal(*shape)
        frame = [window] if has_window else [None, scalar(20)]
        [y] = sweep.case("STFT", x, scalar(7), *frame, onesided=onesided)
        z = np.atleast_3d(sweep.inputs[x]).astype("d")
        frames = sliding_window_view(z @ [1, 1j][: z.shape[2]], 20, 1)[:, ::7]
        spectra = np.fft.fft(frames * (sweep.inputs[window] if has_window else 1))
        expected[y] = as_parts(spectra[..., : 11 if onesided else 20])
    sweep.check(expected, device)


@pytest.mark.parametrize("opset", [17, 20])
def test_mel_filters_and_saved_transforms(opset):
    sweep = Sweep(opset)
    sweep.case("STFT", sweep.normal(2, 53, 1), scalar(5), None, scalar(16), onesided=1)
    sweep.case("DFT", sweep.normal(2, 4, 8, 1))
    for bins, length, edges in [(8, 16, (0, 4000)), (40, 400, (20, 7600)), (5, 63, (300, 7900))]:
        sizes = map(scalar, (bins, length, 16000))
        sweep.case("MelWeightMatrix", *sizes, *(scalar(edge, "f") for edge in edges))
    sweep.check(sweep.in_onnxruntime())
    sweep.check_optimized()


def test_faint_bins_of_a_steady_signal_have_a_phase():
    """A vocoder divides one part by the other, so both must not be 0 where they are not."""
    sweep = Sweep(17)
    levels = sweep.random.uniform(-0.1, 0.1, (200, 1)).astype("f")
    window = np.hanning(21)[:20].astype("f")
    [y] = sweep.case("STFT", sweep.given(levels.repeat(20, 1)), scalar(5), window)
    bins = run_solder(sweep.save(), sweep.inputs)[y][:, 0] @ [1, 1j]
    np.testing.assert_allclose(bins, levels * np.fft.rfft(window.astype("d")), rtol=1e-4)
