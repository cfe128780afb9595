// SequenceAt(SplitToSequence(x), 1) -> the second result of Split(x), and so for each tensor that
// is read from a sequence whose elements are known.
#include <algorithm>
#include <array>
#include <unordered_map>

#include "builtin.h"
#include "solder/passes/sequences.h"

namespace solder::passes {
namespace {

bool may_work_on_sequences(const Node& node) {
  return !node.def() && node.foreign().domain.empty() && node.foreign().captures.empty() &&
         node.op().find("Sequence") != std::string::npos && node.output() && !node.is_kept();
}

class Unpacker {
 public:
  explicit Unpacker(Graph& graph) : graph_(graph), builder_(graph) {}

  void run(PassReport& report) {
    for (Node* node : graph_.nodes()) {
      if (!may_work_on_sequences(*node)) continue;
      try {
        report.rewrites += unpack(*node);
      } catch (const Error& error) {
        report.declined.push_back({"unpack_sequences", to_string(*node), error.what()});
      } catch (const ValueNeeded& needed) {
        report.declined.push_back(
            {"unpack_sequences", to_string(*node), str("{} is no constant", *needed.value)});
      }
    }
    if (builder_.added().empty()) return;
    remove_dead_code(graph_);
    infer_types(graph_);
  }

 private:
  /// Returns whether a tensor has lost its sequence.
  bool unpack(Node& node) {
    Items operands;
    for (Value* input : node.inputs()) {
      const auto known = sequences_.find(input);
      operands.push_back(known == sequences_.end() ? Item{builder_(input)} : known->second);
    }
    const size_t first = builder_.added().size();
    const std::optional<Items> results = run_sequence_op(builder_, node, operands);
    if (!results) return false;
    const Item& result = results->front();
    // The copy takes the name, which an input or an output cannot.
    const Expr tensor = result.sequence ? Expr() : emit("Identity", {result.tensor});
    for (Node* added : std::span(builder_.added()).subspan(first)) graph_.place_at(added, node);
    if (!tensor) {
      sequences_[node.output()] = result;
      return false;
    }
    graph_.rename(tensor.value(), std::string(node.output()->name()));
    graph_.replace_all_uses(node.output(), tensor.value());
    graph_.announce({.removed = std::array{&node},
                     .added = std::span(builder_.added()).subspan(first),
                     .replaced = std::array{std::pair(node.output(), tensor.value())}});
    graph_.erase(&node);
    return true;
  }

  Graph& graph_;
  Builder builder_;
  std::unordered_map<const Value*, Item> sequences_;
};

}  // namespace

Pass unpack_sequences() {
  return {"unpack_sequences",
          "Read the tensors of a sequence from where they were made",
          {},
          [](Graph& graph, PassReport& report) { Unpacker(graph).run(report); }};
}

}  // namespace solder::passes
