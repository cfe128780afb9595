// The file that is written is what is verified, and by ONNX Runtime wherever it can be.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>

#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/passes/precision.h"
#include "solder/passes/rule.h"
#include "solder/runtime/optimize.h"
#include "support/support.h"

namespace {

/// While one is planted, these bytes become those on their way from or to a file.
struct Fault {
  std::string right, wrong;

  void apply(char* bytes, size_t count) const {
    const size_t at = std::string_view(bytes, count).find(right);
    if (at != std::string_view::npos) std::ranges::copy(wrong, bytes + at);
  }
};
const Fault* in_reading = nullptr;
const Fault* in_writing = nullptr;

}  // namespace

// NOLINTBEGIN: libc's names.
extern "C" ssize_t read(int file, void* bytes, size_t count) {
  const ssize_t got =
      reinterpret_cast<decltype(&read)>(dlsym(RTLD_NEXT, "read"))(file, bytes, count);
  if (in_reading && got > 0) in_reading->apply(static_cast<char*>(bytes), got);
  return got;
}

extern "C" ssize_t write(int file, const void* bytes, size_t count) {
  const auto real = reinterpret_cast<decltype(&write)>(dlsym(RTLD_NEXT, "write"));
  if (!in_writing) return real(file, bytes, count);
  std::string copy(static_cast<const char*>(bytes), count);
  in_writing->apply(copy.data(), count);
  return real(file, copy.data(), count);
}
// NOLINTEND

namespace solder::test {
namespace {

class Judging : public testing::Test {
 protected:
  using Kind = Verdict::Kind;
  using Stage = Culprit::Stage;

  void TearDown() override { in_reading = in_writing = nullptr; }

  OptimizeReport optimize_file(const Graph& original, const Fault** where = nullptr,
                               const Fault& fault = {}) {
    save_model(original, folder / "in.onnx");
    if (where) *where = &fault;
    Graph graph = load_model(folder / "in.onnx");
    OptimizeReport report = optimize(graph, {.output = folder / "out.onnx"});
    TearDown();
    EXPECT_EQ(std::filesystem::remove(folder / "out.onnx"), !report.is_rejected);
    return report;
  }

  static Verdict on_files(const Text& a, const Text& b) {
    return verify(parse(a), parse(b), make_device("cpu"));
  }

  const Text block{"float[N,2] x", "i = Identity(x) m = MatMul(i, w) g = Gelu(m) y = Tanh(g)",
                   "float[2,2] w = {1, 2, -1, 0.5}"};
  Scratch folder;
};

TEST_F(Judging, ONNXRuntimeVerifiesTheSavedFile) {
  const Verdict verdict = optimize_file(parse(block)).verdict;
  EXPECT_EQ(verdict.kind, Kind::agree);
  EXPECT_EQ(verdict.judge, Judge::onnxruntime);
  EXPECT_TRUE(contains(to_string(verdict), "verified by ONNX Runtime 1."));
}

TEST_F(Judging, CatchesAFaultInTheLoader) {
  // It reads both graphs, so Solder alone sees no difference.
  const OptimizeReport report = optimize_file(parse(block), &in_reading, {"Tanh", "Sinh"});
  ASSERT_TRUE(report.culprit);
  EXPECT_EQ(report.verdict.judge, Judge::onnxruntime);
  EXPECT_EQ(to_string(*report.culprit), "the loader");
}

TEST_F(Judging, CatchesAFaultInTheWriter) {
  const OptimizeReport report = optimize_file(parse(block), &in_writing, {"Tanh", "Sinh"});
  ASSERT_TRUE(report.culprit);
  EXPECT_EQ(to_string(*report.culprit), "the writer");
}

TEST_F(Judging, CatchesAWrongFunctionBodyWhichSolderNeverReads) {
  const Text spelled{"float[N,2] x", "m = MatMul(x, w) s = Sigmoid(m) y = Mul(m, s)",
                     block.constants};
  const OptimizeReport report = optimize_file(parse(spelled), &in_writing,
                                              {"\x03Mul",
                                               "\x03"
                                               "Add"});
  ASSERT_TRUE(report.culprit);
  EXPECT_EQ(report.verdict.judge, Judge::onnxruntime);
  EXPECT_EQ(report.culprit->stage, Stage::writer);
}

TEST_F(Judging, CatchesAFileThatIsInvalid) {
  const OptimizeReport report = optimize_file(parse(block), &in_writing, {"MatMul", "MatMux"});
  ASSERT_TRUE(report.culprit);
  EXPECT_EQ(report.verdict.judge_name, "ONNX's checker");
  EXPECT_EQ(report.culprit->stage, Stage::writer);
}

TEST_F(Judging, CatchesAFaultInExternalData) {
  Graph graph = parse({"float[512] x", "y = Add(x, w)", "float w = {0}"});
  std::vector<double> numbers(512, 1);
  numbers[7] = 0.375;
  Value* weight = graph.add_initializer("big", Tensor::of(DType::float32, {512}, numbers));
  graph.replace_all_uses(graph.find("w"), weight);
  graph.header().external_data = true;
  EXPECT_EQ(optimize_file(graph).verdict.judge, Judge::onnxruntime);
  const auto bytes_of = [](double x) {
    return std::string(Tensor::scalar(DType::float32, x).bytes());
  };
  const OptimizeReport report = optimize_file(graph, &in_writing, {bytes_of(0.375), bytes_of(3)});
  ASSERT_TRUE(report.culprit);
  EXPECT_EQ(report.culprit->stage, Stage::writer);
}

TEST_F(Judging, AGraphThatWasEditedIsNotHeldToItsFile) {
  save_model(parse(block), folder / "in.onnx");
  Graph graph = load_model(folder / "in.onnx");
  graph.store(graph.find("w"), Tensor::of(DType::float32, {2, 2}, {3, 1, 4, 1}));
  EXPECT_EQ(optimize(graph).verdict.kind, Kind::agree);
}

TEST_F(Judging, VerifiesWhatSolderCannotRun) {
  const auto with = [](const char* last) {
    return Text{"float[N,2,4,4] x, float[1,5] r",
                str("k = Mul(r, zero) h = MaxRoiPool<pooled_shape = [2, 2]>(x, k) y = {}(h)", last),
                "float zero = {0}"};
  };
  const Verdict verdict = on_files(with("Neg"), with("Neg"));
  EXPECT_EQ(verdict.kind, Kind::agree);
  EXPECT_EQ(verdict.judge, Judge::onnxruntime);
  EXPECT_EQ(on_files(with("Neg"), with("Abs")).kind, Kind::differ);
}

TEST_F(Judging, ComparesSequencesAndStrings) {
  for (const char* last : {"SequenceConstruct(t, x)", "Cast<to = 8>(t)"}) {
    const auto with = [&](const char* op) {
      return Text{"float[5] x", str("t = {}(x) y = {}", op, last)};
    };
    EXPECT_EQ(on_files(with("Neg"), with("Neg")).kind, Kind::agree) << last;
    EXPECT_EQ(on_files(with("Neg"), with("Abs")).kind, Kind::differ) << last;
  }
}

TEST_F(Judging, RandomOpsDrawTheSameNumbersInBothFiles) {
  const Text twice{"float[N,3] x",
                   "i = Identity(x) a = RandomNormalLike(i) b = RandomNormalLike(x) y = Add(a, b)"};
  const Verdict verdict = optimize_file(parse(twice)).verdict;
  EXPECT_EQ(verdict.kind, Kind::agree);
  EXPECT_GT(verdict.trials, 1);
  EXPECT_EQ(on_files(twice, {twice.inputs, "a = RandomNormalLike(x) y = Add(a, a)"}).kind,
            Kind::differ);
}

TEST_F(Judging, SolderJudgesWhatONNXRuntimeCannot) {
  const Text dropping{"float[N,9] x", "i = Identity(x) y = Dropout(i, half, on)",
                      "float half = {0.5}, bool on = {1}"};
  const Text lacking{"double[N,9] x", "i = Identity(x) y = Sinh(i)"};
  for (const auto& [text, why] : {std::pair(dropping, "dropout"), {lacking, "Sinh"}}) {
    const Verdict verdict = optimize_file(parse(text)).verdict;
    EXPECT_EQ(verdict.kind, Kind::agree);
    EXPECT_EQ(verdict.judge, Judge::solder);
    EXPECT_TRUE(contains(verdict.reason, why));
  }
  const OptimizeReport report = optimize_file(parse(lacking), &in_writing, {"Sinh", "Tanh"});
  EXPECT_EQ(report.verdict.kind, Kind::differ);
}

TEST_F(Judging, TheReferenceDeviceDecidesWhatMayBeRounding) {
  const Verdict verdict =
      on_files({"float[64] x", "far = Add(x, k) y = Sub(far, k)", "float k = {20000}"},
               {"float[64] x", "y = Identity(x)"});
  EXPECT_EQ(verdict.kind, Kind::agree);
  EXPECT_EQ(verdict.judge, Judge::reference);
}

TEST_F(Judging, AllowsAQuantizersStepAndNoMore) {
  const auto scaled_by = [](const char* factor) {
    return Text{
        "float[100000] x",
        "s = Mul(x, k) q = QuantizeLinear(s, step, zero) y = DequantizeLinear(q, step, zero)",
        str("float k = {{{}}}, float step = {{0.01}}, uint8 zero = {{128}}", factor)};
  };
  const Verdict verdict = on_files(scaled_by("1"), scaled_by("1.000002"));
  EXPECT_NE(verdict.kind, Kind::differ);
  EXPECT_EQ(on_files(scaled_by("1"), scaled_by("1.2")).kind, Kind::differ);
}

TEST_F(Judging, RefusesToGoOnWithoutONNXRuntime) {
  const ScopedVariable library("SOLDER_ONNXRUNTIME", folder / "none.so");
  EXPECT_TRUE(fails_with("cannot load ONNX Runtime", [&] { optimize_file(parse(block)); }));
  EXPECT_FALSE(std::filesystem::exists(folder / "out.onnx"));
}

TEST_F(Judging, AChangeOfPrecisionThatCannotBeVerifiedIsNotWritten) {
  const Graph original =
      parse({"float[2,2] x", "m = MatMul(x, w) text = Cast<to = 8>(m) y = Cast<to = 1>(text)",
             block.constants});
  OptimizeOptions options{.conversions = precision_passes("fp16"), .output = folder / "out.onnx"};
  Graph graph = original;
  EXPECT_TRUE(optimize(graph, options).is_rejected);
  EXPECT_FALSE(std::filesystem::exists(options.output));
  EXPECT_TRUE(are_saved_alike(graph, original));
  options.device = nullptr;
  EXPECT_FALSE(optimize(graph, options).is_rejected);
  EXPECT_GT(count(load_model(options.output), "Cast"), 0);
}

TEST_F(Judging, FindsSizesThatOnnxRuntimeTakes) {
  Graph graph = parse_model(R"(<ir_version: 8, opset_import: ["" : 17]>
      g (float[N,C] x) => (float[?,?] y, float[?,?] z) { y, z = Split<axis = 1>(x) })");
  const Verdict verdict = optimize(graph).verdict;
  EXPECT_EQ(verdict.kind, Verdict::Kind::agree);
  EXPECT_EQ(verdict.judge, Judge::onnxruntime);
}

TEST_F(Judging, AChoiceMayFlipOnANearTieInAnotherPrecision) {
  const auto choosing = [](const char* choice, const char* first) {
    return Text{"float[20000,4] x", str("{} {} y = Gather(table, c)", first, choice),
                "float[4] table = {1, 20, 300, 4000}, float[4] tilt = {0, 0.2, 0, 0}, "
                "int64[1] one = {1}, float zero = {0.5}",
                "y, c"};
  };
  for (const char* choice : {"c = ArgMax<axis = 1, keepdims = 0>(s)", "v, c = TopK(s, one)",
                             "g = Greater(s, zero) c = Cast<to = 7>(g)"}) {
    const Text exact = choosing(choice, "s = Identity(x)");
    const Text half = choosing(choice, "h = Cast<to = 10>(x) s = Cast<to = 1>(h)");
    const Text tilted =
        choosing(choice, "h = Cast<to = 10>(x) f = Cast<to = 1>(h) s = Add(f, tilt)");
    const Tensors inputs = generate_inputs(parse(exact));
    EXPECT_FALSE(agree(Executor(parse(exact), make_device("cpu")).run(inputs),
                       Executor(parse(half), make_device("cpu")).run(inputs)));
    EXPECT_EQ(on_files(exact, half).kind, Kind::agree) << choice;
    EXPECT_EQ(on_files(exact, tilted).kind, Kind::differ) << choice;
  }
}

TEST_F(Judging, ANameLoosensNothing) {
  for (const char* name : {"y.grad", "y.next", "y.fp8.input", "loss_scale.y"}) {
    const auto giving = [&](const char* nodes) {
      Graph graph = parse({"float[9] x", nodes, "float k = {1.1}, float tiny = {1e-8}"});
      graph.rename(graph.find("t"), name);
      graph.add_output(name, graph.find("y"));
      graph.remove_output("y");
      return graph;
    };
    const auto kind = [&](const char* a, const char* b) {
      return verify(giving(a), giving(b), make_device("cpu")).kind;
    };
    EXPECT_EQ(kind("t = Neg(x) y = Neg(t)", "t = Neg(x) u = Neg(t) y = Mul(u, k)"), Kind::differ);
    EXPECT_EQ(kind("t = Neg(x) y = Sqrt(t)", "t = Neg(x) r = Relu(t) y = Sqrt(r)"), Kind::differ);
    EXPECT_EQ(kind("t = Neg(x) y = Mul(t, tiny)", "t = Abs(x) y = Mul(t, tiny)"), Kind::unverified);
  }
}

TEST_F(Judging, TriesARowThatTheMaskHidesEntirely) {
  const char* constants = "float low = {-inf}, float zero = {0}";
  const char* guard = "n = IsNaN(p) y = Where(n, zero, p)";
  for (const auto& [mask, apply] :
       {std::pair("bool[N,5] m", "s = Where(m, x, low)"),
        {"bool[N,5] m", "s = Where(m, low, x)"},
        {"float[N,5] m", "s = Add(x, m)"},
        {"int64[N,5] m", "k = Constant<value_int = 7>() e = Equal(m, k) s = Where(e, low, x)"}}) {
    const std::string inputs = str("float[N,5] x, {}", mask);
    EXPECT_EQ(on_files({inputs, str("{} p = Softmax(s) {}", apply, guard), constants},
                       {inputs, str("{} y = Softmax(s)", apply), constants})
                  .kind,
              Kind::differ)
        << apply;
  }
}

TEST_F(Judging, TriesUnequalSizesUnderOneName) {
  const auto length_of = [](const char* input) {
    return Text{"float[N] a, float[N] b", str("y = Shape({})", input)};
  };
  EXPECT_EQ(on_files(length_of("a"), length_of("b")).kind, Kind::differ);
  const Text joined{"float[N] a, float[N] b", "y = Add(a, b)"};
  EXPECT_EQ(on_files(joined, joined).kind, Kind::agree);
}

TEST_F(Judging, TriesBothSidesOfABranch) {
  for (const char* condition :
       {"s = ReduceSum<keepdims = 0>(x) c = Greater(s, far)", "c = Equal(rate, known)",
        "n = Size(x) c = Greater(n, many)", "o = Not(q) c = And(p, o)"}) {
    const auto taking = [&](const char* op) {
      return Text{"float[N] x, int64 rate, bool p, bool q",
                  str("{} y = If(c) <then_branch = t () => (float[N] a) {{ a = {}(x) }}, "
                      "else_branch = e () => (float[N] b) {{ b = Neg(x) }}>",
                      condition, op),
                  "float far = {50}, int64 known = {16000}, int64 many = {100}"};
    };
    EXPECT_EQ(on_files(taking("Sin"), taking("Sin")).kind, Kind::agree) << condition;
    EXPECT_EQ(on_files(taking("Sin"), taking("Cos")).kind, Kind::differ) << condition;
  }
}

}  // namespace
}  // namespace solder::test
