// What a graph proves of its own sizes, by failing for any others.
#include "size_proofs.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "solder/ir/error.h"
#include "symbol.h"

namespace solder {
namespace {

using Symbol = Dim::Symbol;
using DimSet = std::unordered_set<Dim, Dim::Hash>;

/// Symbols, each with a size that it is known to equal.
class Substitution {
 public:
  bool empty() const { return sizes_.empty(); }

  void add(const Dim& symbol, const Dim& size) {
    for (auto& [other, known] : sizes_)
      known = Symbol::replaced(known, [&](const Dim& s) { return s == symbol ? size : s; });
    sizes_.emplace(symbol, size);
  }

  Dim operator()(const Dim& size) const {
    return Symbol::replaced(size, [&](const Dim& symbol) {
      const auto found = sizes_.find(symbol);
      return found == sizes_.end() ? symbol : found->second;
    });
  }

  /// Changes the types that no shape rule gives, and infers the rest from them. Returns whether
  /// there were any to change.
  bool apply(Graph& graph) const {
    Values given = graph.inputs();
    for (const Node* node : graph.nodes()) {
      if (!node->def())
        std::ranges::copy_if(node->outputs(), std::back_inserter(given), std::identity());
    }
    bool changed = false;
    for (Value* value : given) {
      Type type = value->type();
      if (!type.shape) continue;
      for (Dim& size : *type.shape) size = (*this)(size);
      changed = changed || type.shape != value->type().shape;
      graph.set_type(value, std::move(type));
    }
    if (changed) infer_types(graph);
    return changed;
  }

 private:
  std::unordered_map<Dim, Dim, Dim::Hash> sizes_;
};

struct Equation {
  Dim left, right;
};

/// The sizes that `node` needs to be equal.
std::vector<Equation> equations_of(const Node& node) {
  const auto has_shape = [](const Value* x) { return x && x->type().shape; };
  if (!has_shape(node.input(0)) || !has_shape(node.output())) return {};
  const Type& x = node.input(0)->type();
  const Type& y = node.output()->type();
  const Attributes& attributes = node.attributes();
  if (node.is("Reshape")) return {{product(x.dims()), product(y.dims())}};
  if (node.is("Concat") && std::ranges::all_of(node.inputs(), has_shape)) {
    std::vector<Equation> equations;
    for (const Value* part : node.inputs()) {
      for (int64_t axis = 0; axis < y.rank(); ++axis) {
        if (axis != wrap_axis(attributes.integer("axis"), y.rank()))
          equations.push_back({y.dim(axis), part->type().dim(axis)});
      }
    }
    return equations;
  }
  if (!has_shape(node.input(1))) return {};
  const Type& w = node.input(1)->type();
  if (node.is("MatMul")) return {{x.dim(-1), w.dim(w.rank() > 1 ? -2 : -1)}};
  if (node.is("Linear")) return {{x.dim(-1), w.dim(attributes.flag("transposed") ? 1 : 0)}};
  if (node.is("Gemm"))
    return {{x.dim(attributes.flag("transA") ? 0 : 1), w.dim(attributes.flag("transB") ? 1 : 0)}};
  return {};
}

/// Without the symbols that both sides have. It need not hold if one of those is 0.
Equation cancelled(Equation equation) {
  for (const Dim& symbol : Symbol::factors(equation.left)) {
    if (std::ranges::count(Symbol::factors(equation.right), symbol) > 0)
      equation = {equation.left / symbol, equation.right / symbol};
  }
  return equation;
}

/// Whether `narrow` is 1 or `wide`, since that is its broadcast with others.
bool broadcasts_to(const Dim& narrow, const Dim& wide) { return broadcast(narrow, wide) == wide; }

/// Finds the symbols that the equations of a graph decide.
class Solver {
 public:
  Solver(const Graph& graph, const DimSet& axes) : axes_(axes) {
    for (const Node* node : graph.nodes()) {
      for (const Equation& equation : equations_of(*node)) {
        if (equation.left != equation.right) equations_.push_back(equation);
      }
    }
  }

  Substitution run() && {
    // Numbers come first: a -1 in a Reshape's target hides what that Reshape proves.
    for (const auto solve : {&Solver::find_number, &Solver::match_names}) {
      for (const auto& [left, right] : equations_) {
        (this->*solve)({found_(left), found_(right)});
        (this->*solve)({found_(right), found_(left)});
      }
    }
    return std::move(found_);
  }

 private:
  /// 8·n = 32 gives n = 4. An input's axis stays as dynamic as it is declared.
  void find_number(const Equation& equation) {
    const auto [left, right] = cancelled(equation);
    const Shape symbols = Symbol::factors(left);
    if (symbols.size() != 1 || !right.is_static()) return;
    const Dim& symbol = symbols[0];
    const auto is_axis = [&](const Dim& member) { return axes_.contains(member); };
    if (std::ranges::any_of(Symbol::members(symbol), is_axis)) return;
    // The sizes beside a -1 are not 0, so they do cancel.
    if (left != equation.left && Symbol::operands_of(Symbol::kQuotient, symbol).empty()) return;
    const Dim number = right / (left / symbol);
    if (number * (left / symbol) == right && number.is_size()) found_.add(symbol, number);
  }

  /// B₁·S = B₂·S gives B₁ = B₂. With several such pairs, each on the right must broadcast to its
  /// namesake on the left: none can then be larger, so none is smaller.
  void match_names(const Equation& equation) {
    const auto [left, right] = cancelled(equation);
    const Shape wide = Symbol::factors(left);
    Shape narrow = Symbol::factors(right);
    if (wide.size() != narrow.size() || left / product(wide) != right / product(narrow)) return;
    const auto is_namesake = [&](const Dim& a, const Dim& b) {
      if (a.name().empty() || a.name() != b.name()) return false;
      return wide.size() == 1 ? Symbol::members(a).size() >= Symbol::members(b).size()
                              : broadcasts_to(b, a);
    };
    for (size_t i = 0; i < wide.size(); ++i) {
      const auto rest = std::span(narrow).subspan(i);
      const auto match =
          std::ranges::find_if(rest, [&](const Dim& size) { return is_namesake(wide[i], size); });
      if (match == rest.end()) return;
      std::swap(narrow[i], *match);
    }
    for (size_t i = 0; i < wide.size(); ++i) found_.add(narrow[i], wide[i]);
  }

  const DimSet& axes_;
  std::vector<Equation> equations_;
  Substitution found_;
};

/// The symbols that the inputs' sizes are made of.
DimSet axes_of(const Graph& graph) {
  DimSet axes;
  for (const Value* input : graph.inputs()) {
    for (const Dim& size : input->type().shape.value_or(Shape()))
      Symbol::for_each_leaf(size, [&](const Dim& leaf) { axes.insert(leaf); });
  }
  return axes;
}

/// The inputs' axes that would make a Reshape copy a size, were they 0.
Shape axes_in_targets(const Graph& graph, const DimSet& axes) {
  Shape found;
  const auto note = [&](const Dim& leaf) {
    if (axes.contains(leaf) && !Symbol::is_never_zero(leaf) && std::ranges::count(found, leaf) == 0)
      found.push_back(leaf);
  };
  for (const Node* node : graph.nodes()) {
    if (!node->is("Reshape") || !node->output()) continue;
    for (const Dim& size : node->output()->type().shape.value_or(Shape())) {
      const auto operands = Symbol::operands_of(Symbol::kUnlessZero, size);
      if (!operands.empty()) Symbol::for_each_leaf(operands[0], note);
    }
  }
  return found;
}

bool fails_if_empty(Graph graph, const Dim& axis) {
  Substitution zero;
  zero.add(axis, 0);
  try {
    zero.apply(graph);
    return false;
  } catch (const Error&) {
    return true;
  }
}

/// One more axis that cannot be 0, if there is one. Each is tried once.
Substitution find_filled_axis(const Graph& graph, const DimSet& axes, DimSet& tried) {
  constexpr size_t kMostTrials = 64;  // Each infers the whole graph.
  Substitution found;
  for (const Dim& axis : axes_in_targets(graph, axes)) {
    if (tried.size() == kMostTrials) break;
    if (!tried.insert(axis).second || !fails_if_empty(graph, axis)) continue;
    found.add(axis, Symbol::declared(axis.name(), true));
    break;
  }
  return found;
}

}  // namespace

void prove_sizes(Graph& graph) {
  constexpr int kMostRounds = 64;
  Graph live = graph;  // A node that no output needs proves nothing, since it need not run.
  remove_dead_code(live);
  DimSet tried;
  for (int round = 0; round < kMostRounds; ++round) {
    Substitution found;
    try {
      const DimSet axes = axes_of(live);
      found = Solver(live, axes).run();
      if (!found.apply(live)) {
        found = find_filled_axis(live, axes, tried);
        if (!found.apply(live)) return;
      }
      Graph trial = graph;
      found.apply(trial);
      graph = std::move(trial);
    } catch (const Error&) {
      return;  // No sizes fit. Running the model will say where.
    }
  }
}

}  // namespace solder
