"""A model of an old opset keeps the meaning that ONNX Runtime gives it."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from conftest import CASES, assert_close, run_onnxruntime, run_solder, solder, solder_json
from onnx import helper, numpy_helper

OLD = range(7, 13)
NEWEST = 21  # In which ONNX Runtime has a kernel for each case.
# Solder carries these, but does not run them.
CARRIED = {"LpPool"}

random = np.random.default_rng(0)
DATA = {
    "x": random.normal(size=(2, 3, 4, 6)).astype("f"),
    "positive": random.uniform(0.5, 1, (2, 3, 4, 6)).astype("f"),
    "kernel": random.normal(size=(3, 3, 3, 3)).astype("f"),
    "matrix": random.normal(size=(3, 4)).astype("f"),
    "row": random.normal(size=6).astype("f"),
    "half": random.normal(size=5).astype("e"),
    "channels": np.float32([0.5, 1, 2]),
    "scales": np.float32([1, 1, 0.75, 1.5]),
    "empty": np.zeros((2, 3, 0), "f"),
    "picks": np.int64([[0, 2], [1, 1]]),
    "flags": np.array([True, False, True]),
    "yes": np.array(True),
}


def declared(name, array):
    sizes = [f"{name}{axis}" for axis in range(array.ndim)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), sizes)


def untyped(names):
    return [onnx.ValueInfoProto(name=name) for name in names]


def all_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def cases_of(opset):
    """The text of each case's nodes, by its line."""
    for number, line in enumerate((CASES / "old_opsets.txt").read_text().splitlines(), 1):
        if (case := re.match(r"(\d+)-(\d+) \| (.*)", line)) and int(case[1]) <= opset <= int(
            case[2]
        ):
            yield number, case[3]


def parsed(text, opset, prefix):
    constants = []

    def named(literal):
        name, value = f"k{len(constants)}", literal[0].replace("[]", "")
        if opset < 9 and value.startswith("int64"):  # Constants were floats.
            real = f"{name}f = Constant<value = {value.replace('int64', 'float')}>()"
            constants.append(f"{real} {name} = Cast<to = 7>({name}f)")
        else:
            constants.append(f"{name} = Constant<value = {value}>()")
        return name

    text = re.sub(r"\w+\[[\d,]*\] \{[^}]*\}", named, text)
    graph = onnx.parser.parse_graph(f"g () => () {{ {' '.join(constants)} {text} }}")
    for node in all_nodes(graph.node):
        for names in (node.input, node.output):
            names[:] = [name if name in {"", *DATA} else prefix + name for name in names]
        for attribute in node.attribute:
            for value in (*attribute.g.input, *attribute.g.output):
                value.name = prefix + value.name
    return graph.node


def packed(opset, place, without):
    """The nodes of all cases, and the names of their results."""
    cases = [parsed(text, opset, f"{place}.line{number}.") for number, text in cases_of(opset)]
    nodes = [node for case in cases if not without & {n.op_type for n in case} for node in case]
    return nodes, [name for node in nodes for name in node.output if ".y" in name]


def model_of(opset, without=frozenset()):
    """Has every case in its main graph, in a branch and in a function."""
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    nodes, results = packed(opset, "main", without)
    branches = {}
    for side in ("then_branch", "else_branch"):
        inner, names = packed(opset, side, without)
        branches[side] = helper.make_graph(inner, side, [], untyped(names))
    of_branch = [f"branch.{name}" for name in results]
    of_call = [f"call.{name}" for name in results]
    nodes.append(helper.make_node("If", ["yes"], of_branch, **branches))
    nodes.append(helper.make_node("Cases", DATA, of_call, domain="local"))
    body, names = packed(opset, "function", without)
    function = helper.make_function("local", "Cases", DATA, names, body, imports[:1])
    inputs = [declared(name, array) for name, array in DATA.items()]
    graph = helper.make_graph(nodes, "g", inputs, untyped(results + of_branch + of_call))
    return helper.make_model(graph, opset_imports=imports, functions=[function], ir_version=8)


def unchecked_results(model, data):
    """For what ONNX Runtime runs, though ONNX's checker may refuse it."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, data), strict=True))


def save_with_results(model, data):
    """Writes in.onnx, and returns what ONNX Runtime makes of it."""
    expected = unchecked_results(model, data)
    for output in model.graph.output:
        output.CopyFrom(declared(output.name, expected[output.name]))
    onnx.save(model, "in.onnx")
    return expected


def assert_same(actual, expected):
    assert_close(actual, expected)
    assert {k: v.dtype for k, v in actual.items()} == {k: v.dtype for k, v in expected.items()}


def optimized(*flags):
    """ONNX Runtime is the judge here, so Solder's own verdict is not asked for."""
    solder("optimize", "in.onnx", "-o", "out.onnx", "--no-verify", *flags)
    return onnx.load("out.onnx")


def small_model(opset, nodes, functions="", imports=""):
    header = f'<ir_version: 8, opset_import: ["" : {opset}, "local" : 1 {imports}]>'
    inputs = "float[2,3,4,6] x, float[6] row, bool yes"
    return onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {nodes} }} {functions}")


SMALL_DATA = {name: DATA[name] for name in ("x", "row", "yes")}


def test_each_version_of_an_op_that_changed_has_a_case():
    def version(op, opset):
        return op, onnx.defs.get_schema(op, opset).since_version

    ops = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    changed, covered = set(), set()
    for opset in OLD:
        known = {op for op in ops if onnx.defs.has(op, opset)}
        changed |= {version(op, opset) for op in known if version(op, opset) != version(op, 13)}
        used = {node.op_type for node in packed(opset, "main", set())[0]}
        covered |= {version(op, opset) for op in used & known}
    assert len(changed) > 100
    assert changed <= covered


@pytest.mark.parametrize("opset", [*OLD, 13, 17, 18])
def test_the_saved_model_gives_the_same_results(opset):
    expected = save_with_results(model_of(opset), DATA)
    for flags, written in (([], max(opset, 13)), (["--opset", NEWEST], NEWEST)):
        assert optimized(*flags).opset_import[0].version == written
        assert_same(run_onnxruntime("out.onnx", DATA), expected)


@pytest.mark.parametrize("opset", [8, 9, 10, 12, 18])
def test_solder_computes_the_same_results(opset):
    expected = save_with_results(model_of(opset, without=CARRIED), DATA)
    assert_same(run_solder("in.onnx", DATA), expected)


def test_pytorchs_exports_of_opset_6():
    """ONNX Runtime has no kernels for these, but onnx ships them with their results."""
    graph, data, expected = onnx.GraphProto(name="g"), {}, {}
    for path in sorted(Path(onnx.__file__).parent.glob("backend/test/data/pytorch-*/*/model.onnx")):
        model = onnx.load(path)
        if model.opset_import[0].version != 6:
            continue
        part = onnx.compose.add_prefix_graph(model.graph, f"{path.parent.name}.")
        graph.MergeFrom(part)
        for kind, values, arrays in (
            ("input", part.input, data),
            ("output", part.output, expected),
        ):
            for file in path.parent.glob(f"test_data_set_0/{kind}_*.pb"):
                name = values[int(file.stem.split("_")[1])].name
                arrays[name] = numpy_helper.to_array(onnx.load_tensor(file))
    imports = [helper.make_opsetid("", 6)]
    onnx.save(helper.make_model(graph, opset_imports=imports, ir_version=3), "in.onnx")
    assert {value.name for value in optimized().graph.input} == set(data)
    actual = run_onnxruntime("out.onnx", data)
    assert len(expected) > 100
    for name, right in expected.items():
        np.testing.assert_allclose(actual[name], right, rtol=1e-3, atol=1e-6, err_msg=name)


def test_a_softmax_over_the_last_axis_is_left_as_one_node():
    graph = onnx.parser.parse_graph("g (float[B,H,S,S] x) => (y) { y = Softmax<axis = 3>(x) }")
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)]), "in.onnx")
    assert [node.op_type for node in optimized().graph.node] == ["Softmax"]


def test_names_doc_strings_and_metadata_stay():
    model = small_model(9, "c = Clip<min = 0.0>(x) y = Hardmax(c)")
    parts = [model, model.graph, *model.graph.node, model.graph.input[0]]
    for number, part in enumerate(parts):
        part.doc_string = f"doc {number}"
        helper.set_metadata_props(part, {"number": str(number)})
    model.graph.node[0].name, model.graph.node[1].name = "first", "second"
    save_with_results(model, SMALL_DATA)
    after = optimized()
    nodes = {node.name: node for node in after.graph.node}
    kept = [after, after.graph, nodes["first"], nodes["second"], after.graph.input[0]]
    for old, new in zip(parts, kept, strict=True):
        assert (old.doc_string, old.metadata_props) == (new.doc_string, new.metadata_props)


@pytest.mark.parametrize("flags", [[], ["--opset", 18], ["--target", "ort"]])
def test_onnx_runtimes_norms_in_an_old_opset(flags):
    norms = "n{0} = LayerNormalization(x, row, row) r{0} = SimplifiedLayerNormalization(n{0}, row)"
    branch = "b () => (r{0}) {{ " + norms + " }}"
    nodes = f"""{norms.format(0)} c = Clip<max = 0.5>(r0)
        i = If(yes) <then_branch = {branch.format(1)}, else_branch = {branch.format(2)}>
        y = Add(c, i)"""
    expected = save_with_results(small_model(10, nodes), SMALL_DATA)
    assert_same(unchecked_results(optimized(*flags), SMALL_DATA), expected)


def test_solder_runs_a_layer_norm_of_an_old_opset():
    expected = save_with_results(small_model(12, "y = LayerNormalization(x, row)"), SMALL_DATA)
    assert_same(run_solder("in.onnx", SMALL_DATA), expected)


def test_a_bound_whose_type_nothing_tells():
    nodes = "h = Cast<to = 10>(x) g = com.microsoft.Gelu(h) c = Clip<max = 0.5>(g) y = Neg(c)"
    expected = save_with_results(small_model(9, nodes, imports=', "com.microsoft" : 1'), SMALL_DATA)
    assert optimized().opset_import[0].version == 15
    assert_same(run_onnxruntime("out.onnx", SMALL_DATA), expected)


def test_a_function_whose_caller_gives_an_attribute():
    function = """<domain: "local", opset_import: ["" : {}]>
        F <axes> (a) => (b) {{ b = ReduceMean<axes: ints = @axes>(a) }}"""
    call = "y = local.F<axes = [1]>(x)"
    for opset, flags in ((11, []), (13, ["--target", "onnx"])):
        expected = save_with_results(small_model(opset, call, function.format(opset)), SMALL_DATA)
        optimized("--opset", 18, *flags)
        assert_same(run_onnxruntime("out.onnx", SMALL_DATA), expected)
    optimized("--opset", 18)
    assert_same(run_onnxruntime("out.onnx", SMALL_DATA), expected)
    kept = "--opset", 18, "--skip", "inline_functions"
    refusal = solder("optimize", "in.onnx", "-o", "out.onnx", *kept, status=2).stderr
    assert "function F" in refusal and "inlines" in refusal


@pytest.mark.parametrize(("outer", "inner"), [(13, 11), (11, 13), (18, 12)])
def test_a_function_means_what_its_own_opset_says(outer, inner):
    def softmax(opset, x):
        return unchecked_results(small_model(opset, "y = Softmax(x)"), SMALL_DATA | {"x": x})["y"]

    function = f'<domain: "local", opset_import: ["" : {inner}]> F (a) => (b) {{ b = Softmax(a) }}'
    model = small_model(outer, "s = Softmax(x) y = local.F(s)", function)
    model.graph.output[0].CopyFrom(declared("y", DATA["x"]))
    onnx.save(model, "in.onnx")
    optimized()
    expected = {"y": softmax(inner, softmax(outer, DATA["x"]))}
    assert_same(run_onnxruntime("out.onnx", SMALL_DATA), expected)


def test_a_domain_that_only_a_function_imports():
    function = """<domain: "local", opset_import: ["" : 11, "ai.onnx.ml" : 1]>
        F (a) => (b) { b = ai.onnx.ml.Binarizer(a) }"""
    onnx.save(small_model(11, "y = local.F(x)", function), "in.onnx")
    assert_same(unchecked_results(optimized(), SMALL_DATA), {"y": (DATA["x"] > 0).astype("f")})


@pytest.mark.parametrize("opset", [12, 13])
def test_a_batch_norm_with_further_outputs_trains(opset):
    nodes = """w = Constant<value = float[1,3,1,1] {1, 2, 3}>() c = Conv(x, w)
        k = Constant<value = float[1] {2}>() m = Neg(k) v = Exp(k)
        y, mean, variance, saved_mean, saved_variance = BatchNormalization(c, k, k, m, v)"""
    expected = save_with_results(small_model(opset, nodes), SMALL_DATA)
    assert_same(run_solder("in.onnx", SMALL_DATA), expected)
    assert optimized().opset_import[0].version == 14
    assert_same(run_onnxruntime("out.onnx", SMALL_DATA), expected)


def test_the_weights_of_ir_version_3_are_constants():
    Path("in.onnx").write_text("""<ir_version: 3, opset_import: ["" : 9]>
        g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { n = Neg(w) y = Add(x, n) }""")
    assert [node.op_type for node in optimized().graph.node] == ["Add"]
    assert list(solder_json("show", "out.onnx")["inputs"]) == ["x"]


@pytest.mark.parametrize(
    ("opset", "nodes", "words"),
    [
        (6, "y = Dropout<is_test = 0>(x)", "is_test = 0"),
        (5, 'y = Cast<to = "FLOAT">(x)', "Cast node 'y'"),
        (5, "y = Tile(x, row, row)", "Tile node 'y'"),
        (9, "y = Resize(x, row)", "Resize node 'y': its opset has no such op"),
        (9, "y = Slice(x)", "Required attribute"),
        (11, "y = local.F(x, x)", "cannot inline its functions"),
    ],
)
def test_a_refusal_is_one_plain_line(opset, nodes, words):
    function = f'<domain: "local", opset_import: ["" : {opset}]> F (a) => (b) {{ b = Neg(a) }}'
    onnx.save(small_model(opset, nodes, function), "in.onnx")
    (line,) = solder("show", "in.onnx", status=2).stderr.splitlines()
    assert words in line
    assert not re.search(r"Assertion|\.(cc|h):", line)


@pytest.mark.parametrize("seed", range(4))
def test_a_formula_that_cancels_in_onnxruntime_is_no_fault_of_the_loader(seed):
    Path("m.onnxtxt").write_text("""<ir_version: 8, opset_import: ["" : 18]>
        g (float[N,4,H] x) => (float[N,4,H] y) <float[2] s = {1.5, -2}, float[2] b = {0.1, 0}> {
          y = GroupNormalization<num_groups = 2>(x, s, b) }""")
    told = solder_json("optimize", "m.onnxtxt", "-o", "o.onnx", "--seed", seed)
    assert told["verification"]["status"] == "agree"
