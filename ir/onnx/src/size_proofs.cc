// What a graph proves of its own sizes, by failing for any others.
#include "size_proofs.h"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "solder/ir/gradient.h"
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

bool has_shape(const Value* x) { return x && x->type().shape; }

/// The sizes that `node` needs to be equal.
std::vector<Equation> equations_of(const Node& node) {
  if (!has_shape(node.input(0)) || !has_shape(node.output())) return {};
  const Type& x = node.input(0)->type();
  const Type& y = node.output()->type();
  if (node.is("Reshape")) return {{product(x.dims()), product(y.dims())}};
  if (node.is("Concat") && std::ranges::all_of(node.inputs(), has_shape)) {
    std::vector<Equation> equations;
    for (const Value* part : node.inputs()) {
      for (int64_t axis = 0; axis < y.rank(); ++axis) {
        if (axis != wrap_axis(node.attributes().integer("axis"), y.rank()))
          equations.push_back({y.dim(axis), part->type().dim(axis)});
      }
    }
    return equations;
  }
  if (!node.is("MatMul") || !has_shape(node.input(1))) return {};
  const Type& w = node.input(1)->type();
  return {{x.dim(-1), w.dim(w.rank() > 1 ? -2 : -1)}};
}

/// Visits the nodes of `graph`, and the steps of its fused ops and Gemms. Those of other composite
/// ops may ask more of the sizes than another runtime does.
void for_each_step(const Graph& graph, const std::function<void(const Node&)>& visit) {
  const auto is_dynamic = [](const Value* x) { return has_shape(x) && !x->type().is_static(); };
  for (const Node* node : graph.nodes()) {
    visit(*node);
    const bool is_own = node->def() && node->def()->since == OpDef::kNotStandard;
    if (!(is_own || node->is("Gemm")) || !node->def()->decompose || is_grad(*node) ||
        std::ranges::none_of(node->inputs(), is_dynamic))
      continue;
    try {
      for_each_step(decomposition(*node, graph.registry()), visit);
    } catch (const Error&) {
      continue;  // Too little is known of its inputs.
    }
  }
}

/// Without the symbols that both sides have. It need not hold if one of those is 0.
Equation cancelled(Equation equation) {
  for (const Dim& symbol : Symbol::factors(equation.left)) {
    if (std::ranges::count(Symbol::factors(equation.right), symbol) > 0)
      equation = {equation.left / symbol, equation.right / symbol};
  }
  return equation;
}

/// The operands of `size`, if it is a quotient.
std::optional<Equation> as_quotient(const Dim& size) {
  const std::span<const Dim> operands = Symbol::operands_of(Symbol::kQuotient, size);
  if (operands.empty()) return std::nullopt;
  return Equation{operands[0], operands[1]};
}

Dim number_in(const Dim& size) { return size / product(Symbol::factors(size)); }

/// For each of `narrow`, one of `wide` that `fits` it. Empty if there are not enough.
std::optional<Shape> partners(const Shape& narrow, Shape wide,
                              bool (*fits)(const Dim& narrow, const Dim& wide)) {
  Shape found;
  for (const Dim& size : narrow) {
    const auto match = std::ranges::find_if(wide, [&](const Dim& x) { return fits(size, x); });
    if (match == wide.end()) return std::nullopt;
    found.push_back(*match);
    wide.erase(match);
  }
  return found;
}

/// Whether `narrow` is 1 or `wide`, since that is its broadcast with others.
bool broadcasts_to(const Dim& narrow, const Dim& wide) { return broadcast(narrow, wide) == wide; }

/// The sizes that a -1 in a Reshape's target stands for, such as a number of heads, where that is a
/// quotient of symbols.
class FreeSizes {
 public:
  void note(const Node& node) {
    if (!has_shape(node.input(0)) || !has_shape(node.output())) return;
    if (node.is("Reshape")) note_target(node);
    if (node.is("Attention")) note_shared_heads(node);
    for (const char* op : {"Add", "Sub", "Mul", "Div", "Where", "Expand", "MatMul"}) {
      if (node.is(op)) note_broadcasts(node);
    }
  }

  /// A size that broadcasts to 4 is 4, if it cannot be 1.
  std::vector<Equation> equations() const {
    std::vector<Equation> found;
    for (const auto& [size, number] : broadcast_to_) {
      if (!may_be_one(*as_quotient(size))) found.push_back({size, number});
    }
    return found;
  }

 private:
  void note_target(const Node& node) {
    const Shape target = node.input(1)->type().contents.value_or(Shape());
    const int64_t axis = std::ranges::find(target, -1) - target.begin();
    if (axis == std::ssize(target)) return;
    const Dim& size = node.output()->type().dim(axis);
    const std::optional<Equation> quotient = as_quotient(size);
    if (!quotient || quotient->left != product(node.input(0)->type().dims())) return;
    if (sizes_.insert(size).second) multiples_.push_back(*quotient);
  }

  void note_shared_heads(const Node& node) {
    const Type& q = node.input(0)->type();
    const Type& k = node.input(1)->type();
    if (q.rank() != 4 || !k.shape || k.rank() != 4 || !sizes_.contains(q.dim(1))) return;
    const auto [count, divisor] = *as_quotient(q.dim(1));
    multiples_.push_back({count, divisor * k.dim(1)});
  }

  void note_broadcasts(const Node& node) {
    if (!std::ranges::all_of(node.inputs(), has_shape)) return;
    const bool is_product = node.is("MatMul");
    const auto is_vector = [](const Value* x) { return x->type().rank() == 1; };
    if (is_product && std::ranges::any_of(node.inputs(), is_vector)) return;
    for (const Value* x : std::span(node.inputs()).first(node.is("Expand") ? 1 : 2)) {
      for (int64_t axis = -x->type().rank(); axis < (is_product ? -2 : 0); ++axis) {
        const Dim& size = x->type().dim(axis);
        const Dim& result = node.output()->type().dim(axis);
        if (sizes_.contains(size) && result.is_static()) broadcast_to_.push_back({size, result});
      }
    }
  }

  bool may_be_one(const Equation& quotient) const {
    const auto [count, divisor] = cancelled(quotient);
    if (number_in(count).value() > number_in(divisor).value() &&
        partners(Symbol::factors(divisor), Symbol::factors(count), broadcasts_to))
      return false;
    return std::ranges::all_of(multiples_, [&](const Equation& other) {
      const auto [whole, part] = cancelled({other.left * divisor, other.right * count});
      return !whole.is_static() || !part.is_static() || whole / part * part == whole;
    });
  }

  DimSet sizes_;
  std::vector<Equation> multiples_;  // Each left is a multiple of its right.
  std::vector<Equation> broadcast_to_;
};

/// Finds the symbols that the equations of a graph decide.
class Solver {
 public:
  Solver(const Graph& graph, const DimSet& axes) : axes_(axes) {
    FreeSizes free;
    for_each_step(graph, [&](const Node& node) {
      free.note(node);
      for (const Equation& equation : equations_of(node)) {
        if (equation.left != equation.right) equations_.push_back(equation);
      }
    });
    std::ranges::move(free.equations(), std::back_inserter(equations_));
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
    if (left != equation.left && !as_quotient(symbol)) return;
    const Dim number = right / number_in(left);
    if (number * number_in(left) == right && number.is_size()) found_.add(symbol, number);
  }

  /// B₁·S = B₂·S gives B₁ = B₂. With several such pairs, each on the right must broadcast to its
  /// namesake on the left: none can then be larger, so none is smaller.
  void match_names(const Equation& equation) {
    const auto [left, right] = cancelled(equation);
    const Shape wide = Symbol::factors(left);
    const Shape narrow = Symbol::factors(right);
    if (wide.size() != narrow.size() || number_in(left) != number_in(right)) return;
    const auto is_no_wider = [](const Dim& a, const Dim& b) {
      return Symbol::members(a).size() <= Symbol::members(b).size();
    };
    const std::optional<Shape> equals =
        partners(narrow, wide, wide.size() == 1 ? +is_no_wider : broadcasts_to);
    const auto are_namesakes = [](const Dim& a, const Dim& b) {
      return !a.name().empty() && a.name() == b.name();
    };
    if (!equals || !std::ranges::equal(narrow, *equals, are_namesakes)) return;
    for (size_t i = 0; i < narrow.size(); ++i) found_.add(narrow[i], (*equals)[i]);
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
