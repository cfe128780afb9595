import dataclasses
import inspect
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import solder
from conftest import ROOT, assert_close, run_onnxruntime, tensors
from conftest import solder as command

MLM = ROOT / "models/bert-tiny-mlm/model.onnx"
DATA = tensors(MLM.parent / "test_data_set_0", "input")
EXAMPLES = ROOT / "docs/examples"


def model_of(signature, nodes):
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 22]> g {signature} {{ {nodes} }}'
    )


def doubling():
    return solder.Predictor(model_of("(float[N] x) => (float[N] y)", "y = Add(x, x)"))


def ops_of(model):
    return [node.op_type.split("_")[0] for node in model.graph.node]


def test_optimize_takes_each_form_of_a_model(tmp_path):
    fused = solder.optimize(onnx.load(MLM))
    assert "FusedFeedForward" in ops_of(fused)
    assert onnx.load_from_string(solder.optimize(MLM.read_bytes())) == fused
    assert solder.optimize(MLM, "fused.onnx") is None
    assert onnx.load("fused.onnx") == fused
    assert_close(solder.Predictor(fused).run(DATA), run_onnxruntime(tmp_path / "fused.onnx", DATA))
    assert not solder.optimize(fused, target="onnx").functions


def test_a_wrong_rule_raises_and_writes_nothing(tmp_path):
    rules = tmp_path / "wrong.rules"
    rules.write_text("f (x) => (y) { y = Exp(x) } g (x) => (y) { y = Abs(x) }")
    with pytest.raises(solder.VerificationError, match="the results differ"):
        solder.optimize(EXAMPLES / "model.onnxtxt", "out.onnx", rules=rules)
    assert not (tmp_path / "out.onnx").exists()


def test_a_model_that_cannot_run_warns():
    model = model_of("(float[2,2] x) => (float y)", "y = com.example.Secret(x)")
    model.opset_import.add(domain="com.example", version=1)
    with pytest.warns(UserWarning, match="unverified.*Secret"):
        solder.optimize(model)


def test_onnxruntime_judges_what_solder_cannot_run():
    nodes = "m = MatMul(x, x) text = Cast<to = 8>(m) y = Cast<to = 1>(text)"
    model = model_of("(float[2,2] x) => (float[2,2] y)", nodes)
    verdict = solder.verify(model, solder.optimize(model))
    assert (verdict.status, verdict.judge) == ("agree", "onnxruntime")
    with pytest.raises(solder.VerificationError, match="change of precision"):
        solder.optimize(model, "half.onnx", precision="fp16")
    assert not Path("half.onnx").exists()


def test_gradients_fuse_and_verify():
    step = solder.grad(onnx.load(MLM), optimizer="sgd", lr=0.1)
    manager = solder.PassManager(["fused_feedforward"])
    fused = manager.apply(step)
    assert ops_of(fused).count("FusedFeedForwardGrad") == manager.rewrites["fused_feedforward"] > 0
    assert solder.verify(step, fused, DATA, steps=3)
    verdict = solder.verify(step, solder.grad(MLM, optimizer="sgd", lr=0.2), DATA)
    assert (bool(verdict), verdict.status) == (False, "differ")


def test_passes_take_options():
    manager = solder.PassManager([("mixed_precision", {"type": "bfloat16"})])
    types = {tensor.data_type for tensor in manager.apply(onnx.load(MLM)).graph.initializer}
    assert onnx.TensorProto.BFLOAT16 in types
    with pytest.raises(solder.Error, match="no option 'kind'; it takes type"):
        solder.PassManager([("mixed_precision", {"kind": 1})])
    with pytest.raises(solder.Error, match=r"choose from .*dead_code"):
        solder.PassManager(["none"])


@pytest.mark.parametrize(
    "name", ["float", "double", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool"]
)
def test_each_type_comes_back(name):
    dtype = np.dtype({"float": np.float32, "bfloat16": ml_dtypes.bfloat16}.get(name, name))
    predictor = solder.Predictor(model_of(f"({name}[N,3] x) => (y)", "y = Transpose(x)"))
    assert predictor.inputs == {"x": (dtype, (None, 3))}
    for rows in (2, 0):
        x = np.arange(3 * rows).reshape(3, rows).astype(dtype).T
        np.testing.assert_array_equal(predictor.run({"x": x})["y"], x.T, strict=True)


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack])
def test_a_bound_array_is_read_as_it_is_by_then(wrap):
    x = np.zeros(2, np.float32)
    predictor = doubling()
    predictor.bind("x", wrap(x))
    for value in (1, 2):
        x[:] = value
        assert predictor.run()["y"].tolist() == [2 * value] * 2


def test_an_input_is_not_copied():
    model = model_of("(float[N] x) => (float[1] y)", "y = ReduceMax(x)")
    predictor = solder.Predictor(model, memory_limit_bytes=1 << 16)
    assert predictor.run({"x": np.arange(1 << 20, dtype=np.float32)})["y"] == (1 << 20) - 1


def test_mistakes_leave_the_predictor_usable():
    predictor = doubling()
    x = np.ones(2, np.float32)
    for error, words, inputs in [
        (TypeError, "NumPy or DLPack array, not list", {"x": [1.0, 2.0]}),
        (solder.Error, "is float, but was given double", {"x": np.ones(2)}),
        (solder.Error, "no input 'z'", {"x": x, "z": x}),
        (solder.Error, "is not set", {}),
        (TypeError, "in a dict by name, not as ndarray", x),
    ]:
        with pytest.raises(error, match=words):
            predictor.run(inputs)
    assert predictor.run({"x": x})["y"].tolist() == [2, 2]
    with pytest.raises(TypeError, match="not list"):
        solder.optimize([MLM])


def test_an_overflow_is_an_error():
    model = model_of("(float[1,1] x) => (float[1,1] y)", "h = MatMul(x, x) y = Tanh(h)")
    predictor = solder.Predictor(model, precision="fp16")
    with pytest.raises(solder.Error, match="float16 overflows in 'h'"):
        predictor.run({"x": np.float32([[300]])})
    assert predictor.run({"x": np.float32([[30]])})["y"] == 1


def test_a_fixed_axis_can_be_made_dynamic():
    model = model_of("(float[2] x) => (float[2] y)", "y = Neg(x)")
    assert solder.Predictor(model, input_sizes={"x": [None]}).inputs["x"][1] == (None,)


def test_a_forked_child_can_run():
    predictor = solder.Predictor(model_of("(float[N,N] x) => (y)", "y = MatMul(x, x)"), threads=2)
    inputs = {"x": np.ones((256, 256), np.float32)}
    predictor.run(inputs)
    child = multiprocessing.get_context("fork").Process(
        target=predictor.run, args=[inputs], daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_threads_may_share_a_predictor_or_clone_it():
    predictor = doubling()

    def run(size):
        own = predictor.clone() if size % 2 else predictor
        return own.run({"x": np.ones(size, np.float32)})["y"].sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(50))) == list(range(0, 100, 2))


@pytest.mark.parametrize("call", ["optimize", "run"])
def test_other_threads_run_while_it_works(call):
    predictor = solder.Predictor(model_of("(float[N,N] x) => (y)", "y = MatMul(x, x)"))._core
    x = np.ones((512, 512), np.float32)
    predictor.input("x").set(x, False, False)
    graph = solder._core.Graph.load(MLM)
    settings = (
        solder._core.File(MLM),
        "",
        None,
        [],
        [],
        False,
        {},
        "fp32",
        "solder",
        0,
        "cpu",
        None,
    )
    work = {
        "run": lambda: predictor.run({}),
        "optimize": lambda: solder._core.optimize(graph, *settings),
    }[call]
    gate, passed = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: passed.append(gate.acquire()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # So the other thread runs only if the lock is given up.
    try:
        gate.release()
        for _ in range(200):
            if not passed:
                work()
        assert passed
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("order", ["solder, onnx, onnxruntime", "onnxruntime, onnx, solder"])
def test_it_imports_in_any_order(order):
    script = f"""import {order}
fused = solder.optimize(onnx.load({str(MLM)!r}))
onnx.checker.check_model(fused, full_check=True)
onnxruntime.InferenceSession(fused.SerializeToString())"""
    subprocess.run([sys.executable, "-B", "-c", script], check=True)


def test_a_trainer_learns_resumes_and_exports():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[N,2] x) => (float[N,1] y) <float[2,1] w = {0, 0}> { y = MatMul(x, w) }""")
    x = np.random.default_rng(0).normal(size=(50, 2))
    np.save("x.npy", x)
    data = {"x": np.load("x.npy", mmap_mode="r"), "target": x @ [[2], [-3]]}
    settings = {"loss": "mse", "labels": "target", "lr": 0.1, "momentum": 0.5, "batch_size": 8}
    trainer = solder.Trainer(model, data, **settings)
    assert (trainer.parameters, trainer.steps_per_epoch) == (["w"], 7)
    first = (data["target"][trainer.next_rows()] ** 2).mean()
    assert trainer.step() == pytest.approx(first)
    trainer.save_checkpoint("c")
    losses = [trainer.step() for _ in range(40)]
    assert trainer.evaluate(data).loss < 1e-6
    weight = onnx.numpy_helper.to_array(trainer.export().graph.initializer[0])
    np.testing.assert_allclose(weight, [[2], [-3]], atol=1e-3)

    again = solder.Trainer(model, data, **settings)
    again.resume("c")
    assert [again.step() for _ in range(40)] == losses
    with pytest.raises(TypeError, match="batch_size"):
        solder.Trainer(model, data, **settings | {"batch_size": "8"})


def test_a_trainer_takes_a_class_axis_and_exports_for_evaluation():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[N,2,3] x) => (float[N,2,3] y)
        <float[3] w = {1, 1, 1}, float r = {0.5}, bool on = {1}> {
          a = Mul(x, w) y = Dropout(a, r, on) }""")
    data = {"x": np.ones((4, 2, 3), "f"), "labels": np.zeros((4, 3), int)}
    trainer = solder.Trainer(model, data, loss="cross-entropy", class_axis=1)
    assert trainer.evaluate(data).loss == pytest.approx(np.log(2))
    exported = solder.Predictor(trainer.export())
    assert (exported.run({"x": data["x"]})["y"] == 1).all()


def line_to_fit():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 20]>
        g (float[N,2] x) => (float[N,1] y) <float[2,1] w = {0, 0}> { y = MatMul(x, w) }""")
    x = np.random.default_rng(0).normal(size=(50, 2))
    return model, {"x": x, "labels": x @ [[2], [-3]]}


def test_a_trainer_has_a_keyword_for_each_flag():
    flags = set(re.findall(r"^ +(?:-o, *)?--([a-z0-9-]+)", command("train", "--help").stdout, re.M))
    names = {flag.removeprefix("no-").replace("-", "_") for flag in flags}
    of_the_command = {"data", "eval", "eval_mode", "help", "json", "plugin", "report"}
    assert len(names) > 40
    assert names - of_the_command <= set(inspect.signature(solder.Trainer).parameters)


def test_fit_evaluates_writes_and_resumes_with_its_settings():
    model, data = line_to_fit()
    settings = {"loss": "mse", "lr": 0.1, "batch_size": 8}
    whole = solder.Trainer(model, data, **settings, epochs=3).fit()
    first = solder.Trainer(model, data, **settings, epochs=1, checkpoint="c").fit()
    with pytest.raises(solder.Error, match="exists"):
        solder.Trainer(model, data, **settings, checkpoint="c")
    with pytest.raises(solder.Error, match="exists"):
        solder.Trainer(model, data, **settings).save_checkpoint("c")
    trainer = solder.Trainer(model, data, resume="c", epochs=3, output="t.onnx")
    assert first + trainer.fit(data) == whole
    assert list(trainer.evaluations) == [7, 21]
    error = solder.Predictor("t.onnx").run({"x": data["x"].astype("f")})["y"] - data["labels"]
    assert (error**2).mean() == pytest.approx(trainer.evaluations[21].loss, rel=1e-3)


def test_fit_saves_on_a_signal():
    model, data = line_to_fit()
    trainer = solder.Trainer(
        model, data, loss="mse", steps=10**9, checkpoint="c", checkpoint_every=9
    )

    def interrupt():
        while not Path("c").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt, match="resume='c'"):
        trainer.fit()
    assert np.load("c")["steps"] == trainer.steps_done


def test_python_refuses_what_the_command_refuses():
    case = ROOT / "tests/cases/training/padding-row-trained-torchscript"
    model, data = case / "model.onnx", dict(np.load(case / "data.npz"))
    with pytest.raises(solder.Error, match="--padding-row"):
        solder.grad(model, loss="mse")
    with pytest.raises(solder.Error, match="--padding-row"):
        solder.Trainer(model, data, loss="mse")
    rows = {"table.weight": 0}
    losses = solder.Trainer(model, data, loss="mse", lr=0.2, steps=10, padding_row=rows).fit()
    assert losses == pytest.approx(np.load(case / "expected.npz")["losses"], rel=1e-4)


def test_plan_says_what_the_command_does():
    plan = solder.plan(MLM, precision="bf16", inputs=DATA)
    flags = ["--precision", "bf16", "--inputs", MLM.parent / "test_data_set_0", "--json"]
    told = json.loads(command("plan", MLM, *flags).stdout)
    fields = [field.name for field in dataclasses.fields(solder.Launch)]
    assert plan.launches == [solder.Launch(*map(x.get, fields)) for x in told["launches"]]
    assert (plan.peak_bytes, plan.memory) == (told["peak_bytes"], told["memory"])
    assert plan.estimated_ms == pytest.approx(told["estimated_ms"])


def test_plan_takes_sizes_and_needs_no_gpu():
    model = model_of("(float[N] x) => (float[N] y)", "y = Add(x, x)")
    (launch,) = solder.plan(model, device="cuda", shapes={"x": [1000]}).launches
    assert (launch.op, launch.nodes, launch.bytes, launch.threads) == ("Add", ["y"], 8000, 256)


def test_batches_of_any_size_and_a_bad_one_loses_nothing():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 22]> g (int64[B,T] ids) => (float loss)
        <float[3] w = {1, 2, 4}> { y = Gather(w, ids) loss = ReduceSum<keepdims = 0>(y) }"""
    )
    trainer = solder.Trainer(model, {"ids": [[0], [1, 2]]}, lr=0.5, pad={"ids": 0})
    assert trainer.step() == 1 + 1 + 2 + 4
    assert trainer.step({"ids": np.array([[2, 2, 1]])}) == 3.5 + 3.5 + 1.5
    for bad in (np.array([[3]]), np.array([1])):
        with pytest.raises(solder.Error):
            trainer.step({"ids": bad})
    assert trainer.step({"ids": [[1], [1, 2]]}) == 1 + 0 + 1 + 2.5
    assert trainer.step() == -0.5 - 0.5 + 0 + 2
    assert trainer.steps_done == 4
