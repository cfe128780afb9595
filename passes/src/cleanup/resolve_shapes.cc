// Shape arithmetic whose result is known in terms of symbols -> those sizes, each read from the
// earliest value that has it.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "builtin.h"
#include "solder/ir/gradient.h"

namespace solder::passes {
namespace {

class Resolver {
 public:
  explicit Resolver(Graph& graph) : graph_(graph), builder_(graph) {}

  size_t run() {
    for (Value* input : graph_.inputs()) offer(input);
    std::vector<Node*> resolved;
    for (Node* node : graph_.nodes()) {
      if (is_resolved(*node)) {
        (is_direct(*node) ? direct_ : indirect_).insert(node);
        resolved.push_back(node);
        const Shape& sizes = *node->output()->type().contents;
        read_.insert(sizes.begin(), sizes.end());
      }
      for (Value* output : node->outputs()) offer(output);
    }
    size_t rewrites = 0;
    for (Node* node : resolved) {
      Value* old = node->output();
      const auto stays = [&](const Use& use) { return !indirect_.contains(use.node); };
      if (direct_.contains(node) || std::ranges::none_of(old->uses(), stays)) continue;
      const size_t first = builder_.added().size();
      graph_.replace_all_uses(old, rebuilt(old->type()).value());
      for (Node* added : std::span(builder_.added()).subspan(first)) graph_.place_at(added, *node);
      ++rewrites;
    }
    return rewrites;
  }

 private:
  struct Source {
    Value* value;
    int64_t axis;
  };

  void offer(Value* value) {
    for (int64_t axis = 0; value && value->type().shape && axis < value->type().rank(); ++axis) {
      const Dim& size = value->type().dim(axis);
      if (size.is_static()) continue;
      Source& source = sources_.try_emplace(size, value, axis).first->second;
      if (passes_on(size, *source.value, *value)) source = {value, axis};
    }
  }

  /// The broadcast of two inputs' axes first appears inside a block, whose fusion a Shape node
  /// would prevent. So it is read at the end of that chain of nodes.
  bool passes_on(const Dim& size, const Value& from, const Value& to) const {
    const auto leads_on = [&](const Use& use) {
      return use.node && (use.node == to.producer() || is_grad(*use.node));
    };
    return from.producer() && !size.name().empty() && !read_.contains(size) &&
           !is_grad(*to.producer()) && !from.uses().empty() &&
           std::ranges::all_of(from.uses(), leads_on);
  }

  bool is_resolved(const Node& node) const {
    const Value* y = node.outputs().size() == 1 ? node.output() : nullptr;
    return node.def() && !node.is_kept() && y && y->dtype() == DType::int64 && y->type().contents &&
           !y->type().ints() && std::ranges::all_of(*y->type().contents, [&](const Dim& dim) {
             return dim.is_static() || sources_.contains(dim);
           });
  }

  /// Whether it has the form that `rebuilt` gives.
  bool is_direct(const Node& node) const {
    const Shape& sizes = *node.output()->type().contents;
    const auto comes_from = [this](const Value* x) {
      return [this, x](const Dim& dim) { return !dim.is_static() && sources_.at(dim).value == x; };
    };
    const auto is_ready = [&](const Value* x) {
      return !x || x->constant() || direct_.contains(x->producer());
    };
    if (node.is("Shape")) return std::ranges::any_of(sizes, comes_from(node.input(0)));
    if (!std::ranges::all_of(node.inputs(), is_ready)) return false;
    const Node* shape = node.input(0)->producer();
    return node.is("Concat") ||
           ((node.is("Gather") || node.is("Slice")) && shape && shape->is("Shape") &&
            std::ranges::all_of(sizes, comes_from(shape->input(0))));
  }

  Expr rebuilt(const Type& type) {
    const Shape& sizes = *type.contents;
    const auto shape_for = [&](const Dim& dim) {
      return shape_of(builder_(sources_.at(dim).value));
    };
    if (type.rank() == 0) {
      const Expr shape = shape_for(sizes[0]);
      return emit("Gather", {shape, shape.scalar(static_cast<double>(sources_.at(sizes[0]).axis))});
    }
    Exprs parts;
    for (size_t i = 0; i < sizes.size();) {
      Ints numbers;
      while (i < sizes.size() && sizes[i].is_static()) numbers.push_back(sizes[i++].value());
      if (!numbers.empty()) parts.push_back(builder_(graph_.add_literal(Tensor::ints(numbers))));
      if (i == sizes.size()) break;
      const Source first = sources_.at(sizes[i]);
      const Expr shape = shape_for(sizes[i]);
      int64_t end = first.axis;
      const auto continues = [&](const Dim& dim) {
        return !dim.is_static() && sources_.at(dim).value == first.value &&
               sources_.at(dim).axis == end;
      };
      for (; i < sizes.size() && continues(sizes[i]); ++i) ++end;
      parts.push_back(end - first.axis == first.value->type().rank()
                          ? shape
                          : slice(shape, 0, first.axis, end));
    }
    return concat(parts);
  }

  Graph& graph_;
  Builder builder_;
  std::unordered_map<Dim, Source, Dim::Hash> sources_;
  std::unordered_set<Dim, Dim::Hash> read_;
  std::unordered_set<const Node*> direct_, indirect_;
};

}  // namespace

Pass resolve_shapes() {
  return {"resolve_shapes",
          "Replace shape arithmetic by the sizes that it comes to",
          {"fold_constants"},
          [](Graph& graph, PassReport& report) {
            report.rewrites = Resolver(graph).run();
            if (report.rewrites > 0) remove_dead_code(graph);
          }};
}

}  // namespace solder::passes
