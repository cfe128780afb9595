// Each process gets only its part of each gradient. Whatever is done to that element by element is
// done to the part, and a sum over it adds up the processes' sums. Anything else gathers the parts.
#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/passes/training.h"
#include "training/data_parallel.h"
#include "training/state.h"

namespace solder {
namespace {

class Sharder {
 public:
  Sharder(Graph& graph, Rank rank) : graph_(graph), builder_(graph), rank_(rank) {}

  ShardedState run() && {
    const std::vector<Node*> nodes = graph_.nodes();
    if (std::ranges::none_of(nodes, [](const Node* node) { return passes::is_update(*node); }))
      fail("the graph has no optimizer to shard");
    for (const StateRow& row : state_rows(graph_)) {
      if (is_moment(row.role) && row.next && is_divisible(row.input->type())) shard(*row.input);
    }
    for (Node* node : nodes) visit(*node);
    give_outputs();
    remove_dead_code(graph_);
    graph_.verify();
    return std::move(sharded_);
  }

 private:
  struct Part {
    Expr flat;
    Ints whole;
  };

  static bool is_divisible(const Type& type) {
    return type.is_static() && element_count(type.sizes()) > 1;
  }
  bool is_in_parts(const Value* x) const { return parts_.contains(x); }

  void shard(Value& state) {
    const Ints whole = sharded_[state.name()] = state.type().sizes();
    const Tensor own = rank_.part_of(*state.stored());
    graph_.set_type(&state, Type::of(own));
    graph_.store(&state, own);
    graph_.set_carried(&state, {});
    parts_[&state] = {builder_(&state), whole};
  }

  void visit(Node& node) {
    if (node.is("AllReduce")) return scatter(node);
    if (node.is("Sum")) join_totals(node);
    const auto part = std::ranges::find_if(node.inputs(), [&](Value* x) { return is_in_parts(x); });
    if (part == node.inputs().end()) return;
    const Ints whole = parts_.at(*part).whole;
    if (goes_by_elements(node, whole)) return compute_in_parts(node, whole);
    if (node.is("ReduceSum") && provably_same(node.output()->type(), {DType::float32, Shape{}}))
      return add_up_parts(node);
    for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
      if (is_in_parts(node.input(slot))) point({&node, slot}, gathered({node.input(slot)})[0]);
    }
  }

  void scatter(const Node& node) {
    std::vector<std::pair<size_t, int64_t>> slots;
    for (const Value* y : node.outputs()) {
      if (y && !y->uses().empty() && is_divisible(y->type()))
        slots.emplace_back(y->slot(), element_count(y->type().sizes()));
    }
    if (slots.empty() || node.attributes().as<attr::AllReduce>().reduction == "max") return;
    const passes::FlatReduction flat(builder_, node, slots, rank_.of, true);
    for (size_t i = 0; i < slots.size(); ++i) {
      const Value* y = node.output(slots[i].first);
      parts_[y] = {flat.results[i], y->type().sizes()};
    }
  }

  bool goes_by_elements(const Node& node, const Ints& whole) const {
    const bool is_map = is_pure(node) && node.def()->kind == OpKind::map && !is_grad(node);
    return (is_map || passes::is_update(node)) && std::ranges::all_of(node.inputs(), [&](Value* x) {
             if (is_in_parts(x)) return parts_.at(x).whole == whole;
             return !x || (x->type().is_static() &&
                           (x->type().rank() == 0 || x->type().sizes() == whole));
           });
  }

  void compute_in_parts(const Node& node, const Ints& whole) {
    NodeSpec spec = node.spec();
    for (Value*& x : spec.inputs) {
      if (x && (is_in_parts(x) || x->type().rank() > 0)) x = own_part(x, whole).value();
    }
    const Exprs results = builder_.add(std::move(spec));
    for (const Value* y : node.outputs()) {
      if (y) parts_[y] = {results[y->slot()], whole};
    }
  }

  Expr own_part(Value* x, const Ints& whole) {
    if (is_in_parts(x)) return parts_.at(x).flat;
    const int64_t count = element_count(whole);
    const auto [first, last] = rank_.range_in(count);
    return passes::padded_to(slice(reshape(builder_(x), {count}), 0, first, last), last - first,
                             rank_.part_length(count));
  }

  Expr total_of(Expr term) const {
    return reshape(Exchange{Exchange::Kind::sum, rank_.of}.emit({term})[0], {});
  }

  void add_up_parts(const Node& sum) {
    const auto& [flat, whole] = parts_.at(sum.input(0));
    const auto [first, last] = rank_.range_in(element_count(whole));
    const Expr unpadded =
        last - first == flat.type().sizes()[0] ? flat : slice(flat, 0, 0, last - first);
    const Expr term = emit("ReduceSum", {unpadded}, {{"keepdims", 0}});
    const Expr total = total_of(term);
    terms_[total.value()] = term;
    graph_.replace_all_uses(sum.output(), total.value());
  }

  /// A sum of totals takes one exchange.
  void join_totals(const Node& sum) {
    Exprs terms, others;
    for (Value* x : sum.inputs())
      terms_.contains(x) ? terms.push_back(terms_.at(x)) : others.push_back(builder_(x));
    if (terms.size() < 2 ||
        std::ranges::any_of(sum.inputs(), [&](Value* x) { return is_in_parts(x); }))
      return;
    others.push_back(total_of(emit("Sum", terms)));
    graph_.replace_all_uses(sum.output(), emit("Sum", others).value());
  }

  Exprs gathered(const Values& values) {
    Exprs flats;
    for (const Value* x : values) flats.push_back(parts_.at(x).flat);
    Exprs wholes = Exchange{Exchange::Kind::gather, rank_.of}.emit(flats);
    for (size_t i = 0; i < values.size(); ++i) {
      const Ints& sizes = parts_.at(values[i]).whole;
      if (const int64_t count = element_count(sizes); count % rank_.of != 0)
        wholes[i] = slice(wholes[i], 0, 0, count);
      wholes[i] = reshape(wholes[i], sizes);
    }
    return wholes;
  }

  void give_outputs() {
    constexpr size_t kMostInOneCall = 256;
    Slots stays_apart(graph_.outputs().size());
    for (const StateRow& row : state_rows(graph_)) {
      if (!row.next || !sharded_.contains(row.input->name())) continue;
      stays_apart[*row.next] = true;
      const Expr next = own_part(graph_.outputs()[*row.next].value, parts_.at(row.input).whole);
      graph_.replace_output(*row.next, next.value());
    }
    std::vector<size_t> places;
    for (size_t i = 0; i < stays_apart.size(); ++i) {
      if (!stays_apart[i] && is_in_parts(graph_.outputs()[i].value)) places.push_back(i);
    }
    for (size_t first = 0; first < places.size(); first += kMostInOneCall) {
      Values values;
      for (size_t i = first; i < std::min(places.size(), first + kMostInOneCall); ++i)
        values.push_back(graph_.outputs()[places[i]].value);
      const Exprs wholes = gathered(values);
      for (size_t i = 0; i < wholes.size(); ++i)
        graph_.replace_output(places[first + i], wholes[i].value());
    }
  }

  void point(Use use, Expr value) {
    if (!graph_.redirect(use, value.value())) fail("a gradient depends on an optimizer's update");
  }

  Graph& graph_;
  Builder builder_;
  Rank rank_;
  ShardedState sharded_;
  std::unordered_map<const Value*, Part> parts_;  // What stands for each value that none has whole.
  std::unordered_map<const Value*, Expr> terms_;  // This process's, of each total.
};

}  // namespace

int64_t Rank::part_length(int64_t count) const { return passes::part_length(count, of); }

std::pair<int64_t, int64_t> Rank::range_in(int64_t count) const {
  const int64_t length = part_length(count);
  return {std::min(number * length, count), std::min((number + 1) * length, count)};
}

Tensor Rank::part_of(const Tensor& whole) const {
  const auto [first, last] = range_in(whole.size());
  const size_t width = byte_size(whole.dtype(), {});
  Tensor part(whole.dtype(), {part_length(whole.size())});
  const std::string_view bytes = whole.bytes().substr(first * width, (last - first) * width);
  // A fresh state is zeros, which take no memory until they are written.
  if (bytes.find_first_not_of('\0') != std::string_view::npos)
    bytes.copy(static_cast<char*>(part.mutable_data()), bytes.size());
  return part;
}

ShardedState shard_optimizer(Graph& graph, Rank rank) { return Sharder(graph, rank).run(); }

}  // namespace solder
