// What the fuzzer feeds. Each may throw `Error`, and must do no other harm.
#pragma once

#include <map>
#include <string_view>

#include "numpy.h"
#include "solder/ir/io.h"
#include "solder/ir/text.h"
#include "solder/passes/rule.h"
#include "solder/runtime/optimize.h"

namespace solder::fuzz {

/// All that `solder optimize` does with a model, whose attributes have parsers of their own.
inline void use(Graph graph) {
  to_dot(graph);
  static const OptimizeOptions kOptions{.device = make_device("cpu", {.threads = 1})};
  near_misses(optimize(graph, kOptions).passes);
  deserialize_model(serialize_model(graph));
}

/// External data, if the model has any, is the input itself.
inline void model(std::string_view bytes) {
  const bool has_data = bytes.find("location") != std::string_view::npos;
  use(deserialize_model(bytes, has_data ? bytes : ""));
}

inline void text(std::string_view bytes) {
  printable(bytes);
  const Graph graph = parse_model(bytes);
  use(graph);
  print_model(graph);
}

inline void rules(std::string_view bytes) {
  Graph graph = parse_model(R"(<ir_version: 10, opset_import: ["" : 20]>
      g (float[N,3] x, float[3,3] w) => (y) <float one = {1}> {
        m = MatMul(x, w) n = Neg(m) e = Exp(n) a = Add(e, one) r = Reciprocal(a) y = Relu(r) })");
  PassManager(parse_rules(bytes)).apply(graph);
  serialize_model(graph);
}

inline void arrays(std::string_view bytes) {
  PendingFile file;
  write_npz(file, bytes.starts_with("PK") ? parse_npz(bytes) : Tensors{{"x", parse_npy(bytes)}});
}

using Target = void (*)(std::string_view);
inline Target target_named(const std::string& name) {
  return std::map<std::string, Target>{
      {"model", model}, {"text", text}, {"rules", rules}, {"arrays", arrays}}
      .at(name);
}

/// Returns whether the input was accepted.
inline bool feed(Target target, std::string_view bytes) {
  try {
    target(bytes);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace solder::fuzz
