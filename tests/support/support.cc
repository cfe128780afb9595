#include "support/support.h"

#include <malloc.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <unordered_map>

#include "solder/ir/builder.h"
#include "solder/ir/io.h"

#include "solder/passes/training.h"

namespace solder::test {

Graph parse(const Text& text) {
  return parse_model(str(
      R"(<ir_version: 10, opset_import: ["" : {}, "solder" : 1, "com.example" : 1]> g ({}) => ({}) <{}> {{ {} }})",
      text.opset, text.inputs, text.outputs, text.constants, text.nodes));
}

size_t heap_bytes_in_use() {
#if __GLIBC_PREREQ(2, 33)
  const auto heap = mallinfo2();
#else
  const auto heap = mallinfo();
#endif
  return static_cast<size_t>(heap.uordblks) + heap.hblkhd;
}

Tensor floats(const std::vector<double>& values) {
  return Tensor::of(DType::float32, {std::ssize(values)}, values);
}

std::vector<Text> op_cases(const std::string& type) {
  std::ifstream file(source_path("tests/cases/ops.txt"));
  std::vector<Text> cases;
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line[0] == '#') continue;
    for (size_t at = line.find('$'); at != std::string::npos; at = line.find('$'))
      line.replace(at, 1, type);
    std::istringstream fields(line);
    Text& text = cases.emplace_back();
    for (std::string* field : {&text.inputs, &text.nodes, &text.constants})
      std::getline(fields, *field, '|');
  }
  if (cases.empty()) fail("cases/ops.txt is missing");
  return cases;
}

std::string ops(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node* node : graph.nodes()) names.push_back(node->op());
  return join(names, " ");
}

int count(const Graph& graph, const std::string& op) {
  return static_cast<int>(std::ranges::count(graph.nodes(), op, &Node::op));
}

std::string structure(const Graph& graph) {
  std::unordered_map<const Value*, std::string> keys{{nullptr, "_"}};
  for (const Value* source : graph.sources()) {
    keys[source] = source->constant() ? str("{}{}", source->type(), source->constant()->bytes())
                                      : source->name();
  }
  std::vector<std::string> lines;
  for (const Node* node : graph.nodes()) {
    std::vector<std::string> parts;
    for (const Value* input : node->inputs()) parts.push_back(keys.at(input));
    if (node->is("Sum")) std::ranges::sort(parts);
    for (const auto& [name, value] : node->attributes()) parts.push_back(str("{}={}", name, value));
    const std::string key = str("{} {:x}", node->op(), std::hash<std::string>()(join(parts)));
    for (const Value* output : node->outputs()) {
      if (output) lines.push_back(keys[output] = str("{}.{}", key, output->slot()));
    }
  }
  for (const auto& output : graph.outputs())
    lines.push_back(output.name + " = " + keys.at(output.value));
  std::ranges::sort(lines);
  return join(lines, "\n");
}

std::string run_passes(Graph& graph, const std::vector<std::string>& names) {
  std::vector<Pass> passes;
  for (const std::string& name : names) passes.push_back(new_pass(name));
  std::vector<std::string> reasons;
  for (const PassReport& report :
       PassManager(names.empty() ? default_passes() : passes).apply(graph)) {
    for (const Declined& declined : report.declined) reasons.push_back(declined.reason);
  }
  return join(reasons, "; ");
}

std::string run_checked(Graph& graph, const std::vector<std::string>& names) {
  const Graph original = graph;
  std::string reasons = run_passes(graph, names);
  const Verdict verdict = verify(original, graph, make_device("reference"));
  EXPECT_TRUE(verdict.kind == Verdict::Kind::agree)
      << verdict.reason << to_string(verdict.difference) << '\n'
      << to_string(graph);
  return reasons;
}

bool add_weighted_loss(Graph& graph) {
  GradOptions options;
  for (const Value* input : graph.inputs()) {
    if (is_float(input->dtype())) options.parameters.push_back(input->name());
  }
  Builder builder(graph);
  const Expr y = builder(graph.find("y"));
  if (options.parameters.empty() || !is_float(y->dtype())) return false;
  Tensor weights = Executor(graph, make_device("cpu")).run(generate_inputs(graph)).at("y");
  for (int64_t i = 0, size = weights.size(); i < size; ++i)
    weights.set(i, std::sin(1 + 3 * static_cast<double>(i)));
  graph.add_output("loss", emit("ReduceSum", {y * y.literal(weights)}, {{"keepdims", 0}}).value());
  differentiate(graph, options);
  return true;
}

testing::AssertionResult agree(const Tensors& expected, const Tensors& actual,
                               const Tolerance& tolerance) {
  const Difference difference = compare(expected, actual, tolerance);
  return testing::AssertionResult(!expected.empty() && difference.agrees())
         << to_string(difference);
}

testing::AssertionResult contains(const std::string& text, const std::string& words) {
  return testing::AssertionResult(text.find(words) != std::string::npos) << "the text is: " << text;
}

testing::AssertionResult fails_with(const std::string& words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return contains(error.what(), words);
  }
  return testing::AssertionFailure() << "it did not throw";
}

ScopedVariable::ScopedVariable(std::string name, const std::string& value)
    : name_(std::move(name)) {
  if (const char* before = std::getenv(name_.c_str())) before_ = before;
  setenv(name_.c_str(), value.c_str(), 1);
}

ScopedVariable::~ScopedVariable() {
  before_ ? setenv(name_.c_str(), before_->c_str(), 1) : unsetenv(name_.c_str());
}

std::filesystem::path source_path(const std::string& relative) {
  const char* moved = std::getenv("SOLDER_SOURCE_DIR");
  return std::filesystem::path(moved ? moved : SOLDER_SOURCE_DIR) / relative;
}

Scratch::Scratch() {
  std::string pattern = std::filesystem::temp_directory_path() / "solder-test-XXXXXX";
  if (!mkdtemp(pattern.data())) fail("cannot create {}", pattern);
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace solder::test
