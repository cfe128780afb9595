"""The archive and the wheels, and the worked examples built against the first."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from conftest import BINARY, ROOT

EXAMPLES = ROOT / "docs/examples"
MODEL = EXAMPLES / "model.onnxtxt"
Y = [0.5, 1 / (1 + np.exp(-2.25))]  # For x = [0.5, 1].


def run(*command, status=0, env=None):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=env, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status == 2 else done.stdout


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-B", ROOT / "tools/package/release.py", BINARY.parents[1], folder)
    return folder


@pytest.fixture(scope="module")
def prefix(dist):
    run("tar", "-xf", *dist.glob("*.tar.gz"), "-C", dist)
    return next(dist.glob("*/bin")).parent


@pytest.fixture(scope="module")
def built(prefix):
    folder = prefix.with_name("examples")
    run("cmake", "-S", EXAMPLES, "-B", folder, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", folder, "-j", 2)
    return folder


@pytest.fixture
def solder(prefix):
    return functools.partial(run, prefix / "bin/solder", env={})


def ops_in(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def assert_stands_alone(folder):
    for binary in [*folder.glob("bin/*"), folder / "lib/solder-judge", *folder.glob("**/*.so")]:
        libraries = run("ldd", binary, env={"PATH": os.defpath})
        assert str(ROOT) not in libraries
        assert str(Path(sys.prefix)) not in libraries
        missing = [line for line in libraries.splitlines() if "not found" in line]
        assert all("cublas" in line or "libmpi" in line for line in missing)
    assert "onednn" in (folder / "licenses/README").read_text()


def test_the_archive_stands_alone(prefix):
    assert_stands_alone(prefix)


def test_each_installed_header_compiles(prefix):
    headers = [path.relative_to(prefix / "include") for path in prefix.glob("include/**/*.h")]
    Path("all.cc").write_text("".join(f'#include "{header}"\n' for header in headers))
    run(
        os.environ["CXX"],
        "-std=c++20",
        "-fsyntax-only",
        f"-I{prefix}/include",
        f"-I{sys.prefix}/include",
        "all.cc",
    )


def installed(dist, tag, python):
    """The environment in which that Python finds that wheel."""
    [wheel] = dist.glob(f"*-{tag}-manylinux_2_28_*.whl")
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", wheel)
    assert_stands_alone(Path("site/solder"))
    return {"PYTHONPATH": str(Path("site").resolve())}


def test_the_abi3_wheel_trains_pytorchs_modules(dist):
    python = os.environ.get("SOLDER_TORCH_PYTHON") or pytest.skip("no Python with PyTorch is named")
    env = installed(dist, "cp312-abi3", python) | {"OMP_WAIT_POLICY": "passive"}
    run(python, "-m", "pytest", "-q", ROOT / "tests/torch", env=env)


def test_the_wheel_stands_alone(dist):
    env = installed(dist, "cp311-cp311", sys.executable)
    assert "verified by ONNX Runtime" in run(
        "site/bin/solder", "optimize", MODEL, "-o", "out.onnx", env=env
    )
    script = (EXAMPLES / "predict.py").read_text()
    for imports in ("import solder, onnx, onnxruntime", "import onnxruntime, onnx, solder"):
        printed = run(sys.executable, "-c", f"{imports}\n{script}", MODEL, env=env)
        assert list(map(float, printed.split())) == pytest.approx(Y)


def test_the_predictor_example(built):
    assert list(map(float, run(built / "predict", MODEL).split())) == pytest.approx(Y)


@pytest.mark.parametrize("kind", ["plugin", "rules"])
def test_the_rule_examples(solder, built, kind):
    flags = [f"--{kind}", built / "librule.so" if kind == "plugin" else EXAMPLES / "sigmoid.rules"]
    assert "raise_sigmoid" in solder("passes", "--plugin", built / "librule.so")
    solder("grad", MODEL, "-o", "train.onnx")
    assert "verified by ONNX Runtime" in solder(
        "optimize", "train.onnx", "-o", "out.onnx", *flags, "--passes", "raise_sigmoid"
    )
    assert {"Sigmoid", "SigmoidGrad"} <= {op.split("_")[0] for op in ops_in("out.onnx")}
    for skip, rewrites in [([], [1]), (["--skip", "raise_sigmoid"], [])]:
        report = json.loads(solder("optimize", MODEL, "-o", "out.onnx", "--json", *flags, *skip))
        assert [p["rewrites"] for p in report["passes"] if p["name"] == "raise_sigmoid"] == rewrites


def test_the_pass_example(solder, built):
    command = [
        "optimize",
        MODEL,
        "-o",
        "out.onnx",
        "--plugin",
        built / "libpass.so",
        "--passes",
        "number_values",
    ]
    solder(*command, "--option", "number_values.prefix=t")
    assert [node.output[0] for node in onnx.load("out.onnx").graph.node][:2] == ["t0", "t1"]
    assert "it takes prefix" in solder(*command, "--option", "number_values.suffix=t", status=2)
    assert "PASS.NAME=VALUE" in solder(*command, "--option", "prefix", status=2)


def test_the_fused_op_example(solder, built):
    plugin = ["--plugin", built / "libfused_op.so"]
    solder("grad", MODEL, "-o", "train.onnx")
    assert "verified by ONNX Runtime" in solder("optimize", "train.onnx", "-o", "out.onnx", *plugin)
    assert {"SquaredRelu", "SquaredReluGrad"} <= {op.split("_")[0] for op in ops_in("out.onnx")}
    onnx.checker.check_model("out.onnx", full_check=True)
    solder("verify", "train.onnx", "out.onnx", *plugin)
    report = json.loads(solder("bench", MODEL, *plugin, "--profile", "--repeat", 1, "--json"))
    assert "SquaredRelu" in [row["op"] for row in report["profile"]]


def test_a_bad_plugin_or_rules_file_is_named(solder, prefix, built):
    command = ["optimize", MODEL, "-o", "out.onnx"]
    assert "none.so" in solder(*command, "--plugin", "none.so", status=2)
    assert "no function solder_register" in solder(
        *command, "--plugin", prefix / "lib/libsolder.so", status=2
    )
    assert "already is a registered" in solder(
        *command, *["--plugin", built / "librule.so"] * 2, status=2
    )
    assert "model.onnxtxt: " in solder(*command, "--rules", MODEL, status=2)
