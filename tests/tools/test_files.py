"""Files as people have them, and as nobody should."""

import os
import pickle
import shutil
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from conftest import ROOT, run_onnxruntime, solder, solder_json

HEAD = '<ir_version: 10, opset_import: ["" : 20, "local" : 1]>\n'
TEXT = (
    HEAD
    + """# Café
g (float[2,3] x) => (float[2,3] y) <float k = {1.5}> {
  s = Mul(x, k)
  y = Neg(s)
}
#! node "y" doc_string: "the end"
"""
)
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def usual_files(in_scratch_folder):
    Path("m.onnxtxt").write_text(TEXT)
    np.savez("x.npz", x=X)


def result(model="m.onnxtxt", inputs="x.npz"):
    solder("run", model, "--inputs", inputs, "-o", "Y.NPZ")
    return np.load("Y.NPZ")["y"].tolist()


def refusal(*args):
    return solder(*args, status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(encoding, newline):
    def encoded(text):
        return ("\ufeff" + text.replace("\n", newline)).encode(encoding)

    Path("saved.onnxtxt").write_bytes(encoded(TEXT))
    assert result("saved.onnxtxt") == (-1.5 * X).tolist()
    Path("r.rules").write_bytes(
        encoded("a (x) => (y) { y = Neg(x) }\nb (x) => (y) { y = Abs(x) }\n")
    )
    solder("optimize", "saved.onnxtxt", "-o", "o.onnx", "--rules", "r.rules", "--no-verify")
    assert "Neg" not in solder("show", "o.onnx", "--text").stdout


@pytest.mark.parametrize("name", ["M.ONNX", "model", "M.ONNXTXT", "modèle à moi/mon modèle.txt"])
def test_any_name_will_do(name):
    Path(name).parent.mkdir(exist_ok=True)
    for content in (TEXT.encode(), onnx.parser.parse_model(TEXT).SerializeToString()):
        Path(name).write_bytes(content)
        assert result(name) == (-1.5 * X).tolist()


def test_a_decimal_comma_locale(tmp_path):
    if not shutil.which("localedef"):
        pytest.skip("there is no localedef to make one with")
    numeric = 'LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n'
    subprocess.run(
        ["localedef", "-c", "--quiet", tmp_path / "comma"], input=numeric, text=True, check=False
    )
    Path("f.onnxtxt").write_text(TEXT.replace("Neg", "HardSwish"))
    script = """if True:
        import locale, numpy, solder
        locale.setlocale(locale.LC_NUMERIC, "comma")
        assert locale.localeconv()["decimal_point"] == ","
        solder.optimize("f.onnxtxt", "o.onnxtxt")
        print(solder.Predictor("o.onnxtxt").run({"x": numpy.ones((2, 3), "f")})["y"][0, 0])"""
    env = {**os.environ, "LOCPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env)
    assert float(printed) == pytest.approx(1.5 * (1.5 / 6 + 0.5))


def test_an_old_model_that_lists_its_weights_as_inputs():
    Path("old.onnxtxt").write_text("""<ir_version: 4, opset_import: ["" : 9]>
        g (float[2,3] x, float[2,3] w = {1, 2, 3, 4, 5, 6}) => (float[2,3] y)
        { n = Neg(w) y = Add(x, n) }""")
    assert "--freeze-weights" in solder("optimize", "old.onnxtxt", "-o", "o.onnx").stderr
    assert list(solder_json("show", "o.onnx")["inputs"]) == ["x", "w"]
    assert solder("optimize", "old.onnxtxt", "-o", "o.onnx", "--freeze-weights").stderr == ""
    assert solder_json("show", "o.onnx")["ops"] == {"Add": 1}
    assert (run_onnxruntime("o.onnx", {"x": X})["y"] == -1).all()


def test_unsorted_nodes_and_a_cycle():
    graph = HEAD + "g (float[2,3] x) => (float[2,3] y) <bool yes = {1}> { %s }"
    branch = "b () => (float[2,3] z) { z = Neg(i) i = Add(s, x) }"
    Path("u.onnxtxt").write_text(
        graph % f"y = If<then_branch = {branch}, else_branch = {branch}>(yes) s = Abs(x)"
    )
    assert result("u.onnxtxt") == (-2 * X).tolist()
    Path("u.onnxtxt").write_text(graph % "y = Neg(s) s = Abs(y)")
    assert "cycle" in refusal("show", "u.onnxtxt")


def with_external_data(folder):
    folder.mkdir(parents=True)
    model = onnx.parser.parse_model(TEXT)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(1.5), "k"))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
    return folder / "m.onnx", folder / "w"


def test_the_links_of_a_hub_cache():
    model, data = with_external_data(Path("snapshots/main"))
    Path("blobs").mkdir()
    for file, blob in [(model, "blobs/1a"), (data, "blobs/2b")]:
        file.rename(blob)
        file.symlink_to(f"../../{blob}")
    assert result(model) == (-1.5 * X).tolist()
    Path("alone.onnx").symlink_to(with_external_data(Path("elsewhere"))[0])
    assert result("alone.onnx") == (-1.5 * X).tolist()


def test_external_data_that_is_missing_short_or_outside():
    model, data = with_external_data(Path("model"))
    data.rename("outside")
    assert "w: No such file or directory; it belongs beside the model" in refusal("show", model)
    data.symlink_to("../outside")
    assert "outside the model's folder" in refusal("show", model)
    data.unlink()
    data.write_bytes(b"\1")
    assert "too short: it has 1 bytes" in refusal("show", model)

    data.write_text("version https://git-lfs.github.com/spec/v1\n")
    proto = onnx.load(model, load_external_data=False)
    for fields, words in [
        ({"location": "w", "length": "4000"}, "Git LFS pointer"),
        ({"location": "w", "length": "4"}, "Git LFS pointer"),
        ({"location": "../outside"}, "not inside the model's folder"),
        ({"location": str(Path("outside").resolve())}, "not inside the model's folder"),
        ({"location": "m.onnx", "offset": str(2**64 - 2), "length": "4"}, "too short"),
        ({"location": "."}, "directory"),
    ]:
        tensor = proto.graph.initializer[0]
        del tensor.external_data[:]
        for key, value in fields.items():
            tensor.external_data.add(key=key, value=value)
        model.write_bytes(proto.SerializeToString())
        assert words in refusal("show", model)


def test_arrays_in_every_layout():
    right = (-1.5 * X).tolist()
    np.savez_compressed("compressed.npz", x=X)
    np.savez("fortran.npz", x=np.asfortranarray(X))
    np.savez("big.npz", x=np.asfortranarray(X.astype(">f4")))
    np.save("x.npy", X)
    with (
        zipfile.ZipFile("zip64", "w") as archive,
        archive.open("x.npy", "w", force_zip64=True) as f,
    ):
        np.save(f, X)
    Path("folder").mkdir()
    shutil.copy("x.npy", "folder/x.NPY")
    for name in ("compressed.npz", "fortran.npz", "big.npz", "x.npy", "zip64", "folder"):
        assert result(inputs=name) == right, name


def test_wider_and_narrower_numbers_are_converted_with_a_note():
    Path("m.onnxtxt").write_text(HEAD + "g (float[N] x, int64[1] i) => (y) { y = Gather(x, i) }")
    run = ["run", "m.onnxtxt", "--inputs", "x.npz", "-o", "y.npz"]
    np.savez("x.npz", x=[0.5, 2.5], i=np.int32([-1]))
    notes = solder(*run).stderr
    assert "'x' from double to float" in notes
    assert "'i' from int32 to int64" in notes
    assert np.load("y.npz")["y"].tolist() == [2.5]
    for x, i, words in [
        ([1e300], [0], "cannot hold"),
        ([1.0], np.uint64([2**63]), "cannot hold"),
        ([1.0], [0.0], "was given double"),
    ]:
        np.savez("x.npz", x=x, i=i)
        assert words in refusal(*run)


def test_integers_for_a_float_input():
    run = ["run", "m.onnxtxt", "--inputs", "x.npz", "-o", "y.npz"]
    for dtype in ("uint8", "int16", "int64", "uint64"):
        np.savez("x.npz", x=X.astype(dtype))
        assert f"'x' from {dtype} to float" in solder(*run).stderr
        assert np.load("y.npz")["y"].tolist() == (-1.5 * X).tolist()
    for number in (np.int32(2**24 + 1), np.int64(2**53 + 1), np.uint64(2**64 - 1)):
        np.savez("x.npz", x=np.full((2, 3), number))
        assert f"cannot hold the integer {number} " in refusal(*run)


def test_an_array_with_no_name_is_the_only_input():
    np.savez("unnamed.npz", X)
    np.savez("with_labels.npz", X, labels=[1, 2])
    for file, name in [("named.pb", "x"), ("unnamed.pb", ""), ("input_0.pb", "")]:
        onnx.save_tensor(onnx.numpy_helper.from_array(X, name), file)
    for file in ("unnamed.npz", "with_labels.npz", "named.pb", "unnamed.pb", "input_0.pb"):
        assert result(inputs=file) == (-1.5 * X).tolist(), file
    np.savez("two.npz", X, X)
    assert "savez(file, x=" in refusal("run", "m.onnxtxt", "--inputs", "two.npz", "-o", "y.npz")
    Path("m.onnxtxt").write_text(HEAD + "g (float[2,3] a, float[2,3] b) => (y) { y = Sub(a, b) }")
    for file, words in [("unnamed.npz", "name each array"), ("unnamed.pb", "takes a, b")]:
        assert words in refusal("bench", "m.onnxtxt", "--inputs", file)


@pytest.mark.parametrize(
    "command",
    [
        ["run", "m.onnxtxt", "-o", "y.npz"],
        ["optimize", "m.onnxtxt", "-o", "o.onnx"],
        ["verify", "m.onnxtxt", "m.onnxtxt"],
        ["bench", "m.onnxtxt", "--repeat", 1],
    ],
    ids=lambda command: command[0],
)
def test_spare_arrays_are_ignored_but_a_wrong_name_is_not(command):
    spare = {"y": X, "classes": np.array(["cat", "dog"]), "notes": np.array({"a": 1})}
    np.savez("x.npz", x=X, **spare)
    Path("folder").mkdir()
    for name, array in {"x": X, **spare}.items():
        np.save(f"folder/{name}.npy", array)
    for data in ("x.npz", "folder"):
        notes = solder(*command, "--inputs", data).stderr
        assert all(f"ignored array '{name}'" in notes for name in spare)
    np.savez("x.npz", image=X)
    words = "input 'x' was not given, and the model has no input 'image'"
    assert words in refusal(*command, "--inputs", "x.npz")


@pytest.mark.parametrize("name", ["Scale", "scael", "scal", "scales"])
def test_a_misspelt_name_does_not_leave_a_default_in_place(name):
    Path("m.onnxtxt").write_text(
        HEAD + "g (float[2,3] x, float scale = {2}) => (y) { y = Mul(x, scale) }"
    )
    np.savez("x.npz", x=X, labels=X)
    assert result() == (2 * X).tolist()
    np.savez("x.npz", x=X, **{name: np.float32(3)})
    assert f"no input '{name}'" in refusal("run", "m.onnxtxt", "--inputs", "x.npz", "-o", "y.npz")


def test_training_takes_ordinary_data():
    Path("m.onnxtxt").write_text(
        HEAD + "g (float[N,3] x) => (float[N,2] y) <float[3,2] w = {1, 0, 0, 1, 0.5, 0}> "
        "{ y = MatMul(x, w) }"
    )
    train = ["train", "m.onnxtxt", "--loss", "cross-entropy", "--steps", 2, "--batch-size", 1]
    np.savez("x.npz", x=X, labels=[0, 1])
    np.savez("odd.npz", X.astype(int), labels=[0, 1], classes=["cat", "dog", "bird"])
    right = solder_json(*train, "--data", "x.npz", "--eval", "x.npz")
    assert solder_json(*train, "--data", "odd.npz", "--eval", "odd.npz") == right
    notes = solder(*train, "--data", "odd.npz", "--eval", "odd.npz").stderr
    assert notes.count("ignored array 'classes'") == 2
    for arrays, words in [
        ({"x": X, "y": [0, 1]}, "'labels' was not given, and the model has no input 'y'"),
        ({"x": X, "labels": ["cat", "dog"]}, "'labels' must hold plain numbers"),
        ({"x": [[0, 0, 0], [0, 0, 2**24 + 1]], "labels": [0, 1]}, "that it was given\n"),
    ]:
        np.savez("bad.npz", **arrays)
        assert words in refusal(*train, "--data", "bad.npz")


def test_a_folder_of_outputs_keeps_none_from_an_earlier_run():
    Path("three.onnxtxt").write_text(
        HEAD + "g (float[2,3] x) => (a, b, c) { a = Neg(x) b = Abs(x) c = Exp(x) }"
    )
    solder("run", "three.onnxtxt", "--inputs", "x.npz", "-o", "out.v2")
    others = ["input_1.pb", "output_01.pb", "output_1.pb.bak", "output_best.pb"]
    for name in others:
        shutil.copy("out.v2/output_1.pb", f"out.v2/{name}")
    Path("out.v2/output_7.pb").write_text("not a tensor")
    reading = ["run", "m.onnxtxt", "--inputs", "out.v2/output_2.pb", "-o", "out.v2"]
    assert "this command reads" in refusal(*reading)
    solder("run", "m.onnxtxt", "--inputs", "x.npz", "-o", "out.v2")
    left = {file.name for file in Path("out.v2").iterdir()}
    assert left == {"output_0.pb", "output_7.pb", *others}
    assert onnx.load_tensor("out.v2/output_0.pb").name == "y"


@pytest.mark.parametrize("name", ["y.safetensors", "y.npy", "y.PT", "y.json", "y.onnx", "y.pb"])
def test_an_output_named_like_another_format_is_refused_first(name):
    assert "an .npz file or a folder" in refusal("run", "absent", "--inputs", "x.npz", "-o", name)
    assert not Path(name).exists()


def test_common_mistakes_are_named():
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({}))
    header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    for content, words in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html><title>404</title>", "web page"),
        (Path("model.pt").read_bytes(), "PyTorch checkpoint"),
        (struct.pack("<Q", len(header)) + header + bytes(4), "safetensors"),
        (pickle.dumps(X), "pickle"),
        (b"", "empty"),
    ]:
        Path("file.onnx").write_bytes(content)
        assert words in refusal("show", "file.onnx")
        assert words in refusal("run", "m.onnxtxt", "--inputs", "file.onnx", "-o", "y.npz")
    Path("empty").mkdir()
    assert "holds no array" in refusal("optimize", "m.onnxtxt", "-o", "o.onnx", "--inputs", "empty")
    assert "not a model" in refusal("show", "x.npz")
    np.savez("x.npz", x=np.array([[1], [1, 2]], dtype=object))
    assert "pickled" in refusal("run", "m.onnxtxt", "--inputs", "x.npz", "-o", "y.npz")
    Path("m.onnxtxt").write_text(TEXT.replace(": 20", ": 99"))
    assert "opset 99 is newer" in refusal("show", "m.onnxtxt")


def test_an_archive_that_unpacks_beyond_the_memory(monkeypatch):
    np.savez_compressed("x.npz", x=np.zeros(1 << 20))
    monkeypatch.setenv("SOLDER_MEMORY_LIMIT", str(1 << 20))
    assert "half of the memory" in refusal("run", "m.onnxtxt", "--inputs", "x.npz", "-o", "y.npz")


def nested_branches(depth):
    node = "y0 = Neg(x)"
    for i in range(depth):
        other = f"e () => (float z{i}) {{ z{i} = Abs(x) }}"
        inner = f"t () => (float y{i}) {{ {node} }}"
        node = f"y{i + 1} = If<then_branch = {inner}, else_branch = {other}>(c)"
    return f"{HEAD}g (float x, bool c) => (float y{depth}) {{ {node} }}"


def calling(depth, times):
    functions = '<domain: "local", opset_import: ["" : 20]> f0 (x) => (y) { y = Neg(x) }'
    for i in range(depth):
        body = f"y = local.f{i}(x)" if times == 1 else f"a = local.f{i}(x) y = local.f{i}(a)"
        functions += (
            f'<domain: "local", opset_import: ["local" : 1]> f{i + 1} (x) => (y) {{ {body} }}'
        )
    return f"{HEAD}g (float x) => (float y) {{ y = local.f{depth}(x) }} {functions}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (nested_branches(30), None),
        (nested_branches(31), "nest more than 30 deep"),
        (nested_branches(3000), "nest more than 30 deep"),
        (calling(63, 1), None),
        (calling(5000, 1), "nest more than 64 deep"),
        (calling(40, 2), "more than 2000100 nodes"),
        (calling(1, 1).replace("local.f0(x)", "local.f1(x)"), "calls itself"),
    ],
    ids=lambda text: str(text)[-20:],
)
def test_limits_on_nesting(text, words):
    Path("m.onnxtxt").write_text(text)
    if words:
        assert words in refusal("optimize", "m.onnxtxt", "-o", "o.onnx")
    else:
        assert (
            solder_json("optimize", "m.onnxtxt", "-o", "o.onnx")["verification"]["status"]
            == "agree"
        )
        solder("show", "o.onnx")


def test_an_endless_loop_is_unverified():
    body = "b (int64 i, bool c, float a) => (bool d, float n) { d = Identity(c) n = Neg(a) }"
    Path("m.onnxtxt").write_text(
        f'{HEAD}g (float x) => (float y) {{ y = Loop<body = {body}>("", "", x) }}'
    )
    verdict = solder_json("optimize", "m.onnxtxt", "-o", "o.onnx")["verification"]
    assert "more than 10000 trips" in verdict["reason"]


def test_no_command_writes_over_what_it_reads():
    model, data = with_external_data(Path("model"))
    np.save("x.npy", X)
    before = [Path(file).read_bytes() for file in (model, data, "x.npz")]
    for command in (
        ["run", model, "--inputs", "x.npz", "-o", "./x.npz"],
        ["optimize", model, "--inputs", "x.npz", "-o", "x.npz"],
        ["optimize", model, "-o", data],
        ["optimize", model, "-o", "o.onnx", "--inputs", ".", "--report", "x.npy"],
        ["optimize", model, "-o", "o.onnx", "--report", model],
        ["optimize", model, "-o", "o.onnx", "--report", data],
        ["bench", model, "--trace", model],
    ):
        assert "cannot write" in refusal(*command)
    assert [Path(file).read_bytes() for file in (model, data, "x.npz")] == before
    assert "No space left" in refusal("optimize", ROOT / "models/bert-tiny.onnx", "-o", "/dev/full")
    solder("optimize", model, "-o", model)
    assert result(model) == (-1.5 * X).tolist()
