"""CUDA arrays from a stand-in producer, on the emulator."""

import ctypes
from ctypes import c_char_p, c_int32, c_size_t, c_void_p

import numpy as np
import onnx
import pytest
import solder
from conftest import BINARY

EMULATED = BINARY.parents[1] / "lib/libsolder_cuda_emulated.so"
CUDA = 2
DOUBLING = onnx.parser.parse_model(
    '<ir_version: 10, opset_import: ["" : 22]> g (float[N] x) => (float[N] y) { y = Add(x, x) }'
)

pytestmark = pytest.mark.skipif(not EMULATED.exists(), reason="built without the CUDA toolkit")


def function(library, name, result, *arguments):
    return ctypes.PYFUNCTYPE(result, *arguments)((name, library))


class ManagedTensorStart(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("device_type", c_int32))


class Producer:
    """Its writes reach the GPU only ahead of the stream that a consumer names."""

    def __init__(self, size):
        library = ctypes.CDLL(EMULATED)
        self.write = function(
            library, "solder_stand_in_write", c_int32, c_void_p, c_void_p, c_size_t, c_void_p
        )
        self.free = function(library, "solder_stand_in_free", c_int32, c_void_p)
        self.pending = np.zeros(size, np.float32)
        allocate = function(library, "solder_stand_in_allocate", c_void_p, c_size_t)
        self.address = allocate(self.pending.nbytes)
        self.streams = []

    def __dlpack_device__(self):
        return CUDA, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.streams.append(stream)
        if stream is not None:
            host = self.pending.ctypes.data
            assert self.write(self.address, host, self.pending.nbytes, stream) == 0
        capsule = self.pending.__dlpack__()
        pointer_in = function(
            ctypes.pythonapi, "PyCapsule_GetPointer", c_void_p, ctypes.py_object, c_char_p
        )
        tensor = ManagedTensorStart.from_address(pointer_in(capsule, b"dltensor"))
        tensor.data, tensor.device_type = self.address, CUDA
        return capsule


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


@pytest.fixture(params=[Producer, OldProducer])
def x(request, monkeypatch):
    monkeypatch.setenv("SOLDER_CUDA_BACKEND", str(EMULATED))
    producer = request.param(3)
    yield producer
    assert producer.free(producer.address) == 0


def test_each_run_waits_for_the_producer(x):
    predictor = solder.Predictor(DOUBLING, device="cuda")
    predictor.bind("x", x)
    for value in (1, 2):
        x.pending[:] = value
        assert predictor.run()["y"].tolist() == [2 * value] * 3
    x.pending[:] = 3
    assert predictor.clone().run({"x": x})["y"].tolist() == [6] * 3
    first, second, of_clone = x.streams
    assert first == second != of_clone


def test_an_array_on_another_device_is_given_no_stream(x):
    with pytest.raises(solder.Error, match="on cpu:0, but was given memory on cuda:0"):
        solder.Predictor(DOUBLING).run({"x": x})
    assert set(x.streams) == {None}
    on_gpu = solder.Predictor(DOUBLING, device="cuda")
    assert on_gpu.run({"x": np.float32([4])})["y"] == 8


def test_a_trainer_takes_a_batch_from_the_gpu(x):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 22]> g (float[N] x) => (float loss)
        <float[1] w = {2}> { y = Mul(x, w) loss = ReduceSum<keepdims = 0>(y) }"""
    )
    trainer = solder.Trainer(model, {"x": np.float32([0])}, device="cuda", lr=0.125)
    for value, loss in [(1, 6), (2, 9.75)]:
        x.pending[:] = value
        assert trainer.step({"x": x}) == loss
    assert trainer.evaluate({"x": x}).loss == 5.25
    assert None not in x.streams
