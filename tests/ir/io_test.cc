#include "solder/ir/io.h"

#include <cmath>

#include "solder/ir/file.h"
#include "solder/passes/training.h"
#include "solder/runtime/data.h"
#include "support/support.h"

namespace solder::test {
namespace {

std::string bytes_of(const Graph& graph) {
  const Scratch scratch;
  save_model(graph, scratch / "model.onnx");
  return read_file(scratch / "model.onnx");
}

TEST(Files, TextAndBinaryBothKeepATrainingGraphExactly) {
  Graph graph = load_model(source_path("models/bert-tiny-mlm/model.onnx"));
  differentiate(graph);
  run_passes(graph, {});
  const Scratch scratch;
  for (const char* name : {"model.onnx", "model.onnxtxt"}) {
    save_model(graph, scratch / name);
    const Graph loaded = load_model(scratch / name);
    EXPECT_EQ(structure(loaded), structure(graph));
    EXPECT_TRUE(print_model(loaded) == print_model(graph));
  }
}

TEST(Files, TextKeepsEveryDigitAndEveryName) {
  Graph graph =
      parse({R"(float["a b",?] "x/\"1\"")",
             R"(["node 1"] y = com.example.Op<f = 0.1, g = -inf, s = "#">("x/\"1\"", "", w, h, d))",
             "float[4] w = {0.333333343, -0.0, inf, 3.4028235e38}, float16[1] h = {15361}, double "
             "d = {0.1234567890123456789}"});
  EXPECT_EQ(bytes_of(parse_model(print_model(graph))), bytes_of(graph));
  EXPECT_TRUE(contains(print_model(graph), "{0.33333334, -0.0, inf, 3.4028235e+38}"));

  graph.store(graph.find("w"), Tensor::of(DType::float32, {4}, {1e-40, 0, 0, 0}));
  EXPECT_TRUE(fails_with("subnormal", [&] { print_model(graph); }));
}

TEST(Files, ExternalDataStaysExternal) {
  const Scratch scratch;
  Graph graph = load_model(source_path("models/bert-tiny.onnx"));
  graph.header().external_data = true;
  save_model(graph, scratch / "a.onnx");
  const Graph loaded = load_model(scratch / "a.onnx");
  EXPECT_EQ(structure(loaded), structure(graph));
  save_model(loaded, scratch / "b.onnx");
  EXPECT_EQ(read_file(scratch / "b.onnx.data"), read_file(scratch / "a.onnx.data"));

  std::filesystem::resize_file(scratch / "a.onnx.data", 2000);
  EXPECT_TRUE(fails_with("is too short", [&] { load_model(scratch / "a.onnx"); }));
  std::filesystem::remove(scratch / "a.onnx.data");
  EXPECT_TRUE(fails_with("cannot read its data file", [&] { load_model(scratch / "a.onnx"); }));
}

TEST(Files, ExternalDataMustBeInTheModelsFolder) {
  const Scratch scratch;
  write_file(scratch / "m.onnxtxt", R"(<ir_version: 8, opset_import: ["" : 17]>
      g () => (float[1] w) <float[1] w = ["location": "a/../../w.bin"]> {})");
  EXPECT_TRUE(
      fails_with("not inside the model's folder", [&] { load_model(scratch / "m.onnxtxt"); }));
}

TEST(Files, OpsetDifferencesEndAtImport) {
  const Graph old =
      parse({.inputs = "float[2,3] x", .nodes = "y = ReduceMean<axes = [1]>(x)", .opset = 13});
  EXPECT_EQ(structure(old),
            structure(parse({"float[2,3] x", "y = ReduceMean(x, a)", "int64[1] a = {1}"})));
  EXPECT_TRUE(contains(print_model(old), "ReduceMean <axes: ints = [1]> (x)"));

  const Graph older = parse_model(R"(<ir_version: 6, opset_import: ["" : 11]>
      g (float[3] x) => (float[1,3] y) { y = Unsqueeze<axes = [0]>(x) })");
  EXPECT_EQ(older.header().opset, 13);
  EXPECT_EQ(to_string(older.find("y")->type()), "float[1,3]");
  EXPECT_TRUE(fails_with("opset 99 is newer", [] {
    parse({.inputs = "float x", .nodes = "y = Relu(x)", .opset = 99});
  }));
}

TEST(Files, ASubgraphFollowsTheValuesThatItCaptures) {
  Graph graph = parse({"float[2] x, bool c", R"(copy = Identity(x)
      y = If(c) <then_branch = a () => (float[2] t) { t = Neg(copy) }, else_branch = b () => (float[2] e) { e = Abs(copy) }>)"});
  run_passes(graph, {});
  EXPECT_EQ(ops(graph), "If");
  EXPECT_TRUE(contains(print_model(graph), "t = Neg (x)"));
}

TEST(Files, InvalidGraphsAreRefused) {
  EXPECT_TRUE(
      fails_with("its input 'z' is not defined", [] { parse({"float x", "y = Relu(z)"}); }));
  EXPECT_TRUE(
      fails_with("'y' is defined twice", [] { parse({"float x", "y = Relu(x) y = Neg(x)"}); }));
  EXPECT_TRUE(fails_with("output 'y' is not defined", [] { parse({"float x", "z = Relu(x)"}); }));
  EXPECT_TRUE(fails_with("needs 12 bytes, but has 8",
                         [] { parse({"", "y = Relu(w)", "float[3] w = {1, 2}"}); }));
  EXPECT_TRUE(fails_with("no operand 'gate'", [] {
    parse({"float[2,2] x", R"(y = solder.Linear<inputs = "x,gate">(x, x))"});
  }));
  EXPECT_TRUE(fails_with("but the forward op gives", [] {
    parse({"float[2] x, float[3] dy", R"(y = solder.ReluGrad<inputs = "dy,x">(dy, x))"});
  }));
}

}  // namespace
}  // namespace solder::test
