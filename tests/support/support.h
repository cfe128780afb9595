#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "solder/passes/pass.h"
#include "solder/runtime/verify.h"

namespace solder::test {

/// A model in ONNX's text syntax, from its parts. Outputs need no types.
struct Text {
  std::string inputs;
  std::string nodes;
  std::string constants;
  std::string outputs = "y";
  int opset = 20;
};
Graph parse(const Text& text);

size_t heap_bytes_in_use();

/// A float32 vector.
Tensor floats(const std::vector<double>& values);

/// The lines of cases/ops.txt, with `type` for $.
std::vector<Text> op_cases(const std::string& type);

/// The op of each node, in order, with spaces between.
std::string ops(const Graph& graph);
int count(const Graph& graph, const std::string& op);
/// A text that is equal for graphs that differ only in names and in the order of a Sum's terms.
std::string structure(const Graph& graph);

/// Runs the named passes, and returns what they said when they declined.
std::string run_passes(Graph& graph, const std::vector<std::string>& names);
/// The same, and expects the results on the reference device not to change.
std::string run_checked(Graph& graph, const std::vector<std::string>& names);
/// Adds the output "loss", a randomly weighted sum of "y", and differentiates it by every
/// floating-point input. Returns false if there is nothing to differentiate.
bool add_weighted_loss(Graph& graph);

testing::AssertionResult agree(const Tensors& expected, const Tensors& actual,
                               const Tolerance& tolerance = {});
/// Whether `action` throws an `Error` whose message has `words` in it.
testing::AssertionResult fails_with(const std::string& words, const std::function<void()>& action);
testing::AssertionResult contains(const std::string& text, const std::string& words);

/// Sets an environment variable for as long as this lasts.
class ScopedVariable {
 public:
  ScopedVariable(std::string name, const std::string& value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  std::string name_;
  std::optional<std::string> before_;
};

/// Within the source tree, or within SOLDER_SOURCE_DIR if that is set.
std::filesystem::path source_path(const std::string& relative);

/// A folder that lasts as long as this does.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace solder::test
