// Attention(q, Concat(past, new), …, bias) -> Attention(q, Scatter(store, new), …, padded bias)
// The padding is -∞, so the store's room gets no weight, even in a row that hides every key.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_set>

#include "solder/ir/builder.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/op.h"
#include "solder/ir/op_attributes.h"
#include "solder/passes/pass.h"
#include "solder/passes/serving.h"

namespace solder {
namespace {

constexpr int64_t kAxis = GrowingCache::kAxis;

struct Append {
  CarriedPair names;
  Value* past;
  Value* present;
};

bool reads_sizes(const Use& use) { return use.node && use.node->is("Shape"); }

bool is_append(const Append& cache, const Dim& length) {
  const Node* concat = cache.present->producer();
  const Type& type = cache.past->type();
  if (!concat || !concat->is("Concat") || concat->inputs().size() != 2 ||
      concat->input(0) != cache.past || concat->input(1) == cache.past || type.rank() != 4 ||
      wrap_axis(concat->attributes().as<attr::Axis>().axis, 4) != kAxis)
    return false;
  const auto is_harmless = [&](const Use& use) { return use.node == concat || reads_sizes(use); };
  return type.dim(kAxis) == length && to_ints({type.dim(0), type.dim(1), type.dim(3)}) &&
         std::ranges::all_of(cache.past->uses(), is_harmless);
}

/// Keys and values grow together, or not at all.
std::vector<Append> find_appends(const Graph& graph, const std::vector<CarriedPair>& carried,
                                 const Dim& length) {
  std::vector<Append> caches;
  std::unordered_set<const Value*> presents;
  for (const CarriedPair& pair : carried) {
    const Append cache{pair, graph.find_source(pair.input),
                       graph.outputs()[*graph.output_index(pair.output)].value};
    if (is_append(cache, length) && presents.insert(cache.present).second) caches.push_back(cache);
  }
  const auto attends = [&](const Node& node, size_t slot) {
    return node.is("FusedAttention") && (slot == Attention::k || slot == Attention::v) &&
           node.outputs().size() == 1 && is_pure(node) &&
           presents.contains(node.input(Attention::k)) &&
           presents.contains(node.input(Attention::v));
  };
  const auto is_ruled_out = [&](const Append& cache) {
    const auto is_harmless = [&](const Use& use) {
      if (!use.node) return graph.outputs()[use.index].name == cache.names.output;
      return reads_sizes(use) || attends(*use.node, use.index);
    };
    return !std::ranges::all_of(cache.present->uses(), is_harmless) &&
           presents.erase(cache.present) > 0;
  };
  while (std::erase_if(caches, is_ruled_out) > 0) {
  }
  return caches;
}

class Grower {
 public:
  Grower(Graph& graph, int64_t growth) : graph_(graph), builder_(graph), growth_(growth) {}

  GrowingCache grow(const Append& cache) {
    const Expr past = builder_(cache.past);
    Type type = past.type();
    type.shape->at(kAxis) = Dim::named("room for a cache");
    const Expr store = builder_(graph_.add_input(unused_name(cache.names.input + ".store"), type));
    if (!length_) measure(past, store);

    // If the model appends another number of rows after all, planning fails.
    type.shape->at(kAxis) = growth_;
    const Expr rows = reshape(builder_(cache.present->producer()->input(1)), type.sizes());
    const Expr places = emit("Expand", {places_, past.ints(type.sizes())});
    const Expr next = emit("ScatterElements", {store, places, rows}, {{"axis", kAxis}});
    graph_.remove_output(cache.names.output);
    graph_.add_output({.name = store->name() + ".next", .value = next.value(), .listed = false});

    std::vector<Node*> readers;
    for (const Use& use : cache.present->uses()) readers.push_back(use.node);
    for (Node* reader : readers) {
      if (reader->is("Shape")) {
        const Expr whole =
            concat({sizes_of(past, 0, kAxis), length_, sizes_of(past, kAxis + 1, 4)});
        const Expr model = emit("Expand", {past.scalar(0), whole});
        graph_.replace_all_uses(reader->output(),
                                emit("Shape", {model}, reader->attributes()).value());
      } else if (std::ranges::count(attentions_, reader) == 0) {
        attentions_.push_back(reader);
      }
    }
    stores_[cache.present] = next.value();
    return {cache.names.input, store->name()};
  }

  /// Once all caches have grown.
  void attend_to_stores() {
    for (Node* attention : attentions_) {
      NodeSpec spec = attention->spec();
      Values& x = spec.inputs;
      x.resize(Attention::keep + 1);
      for (const size_t slot : {Attention::k, Attention::v}) x[slot] = stores_.at(x[slot]);
      if (!x[Attention::bias]) x[Attention::bias] = builder_(x[Attention::q]).scalar(0).value();
      x[Attention::bias] = padded(x[Attention::bias], -HUGE_VAL);
      x[Attention::second_bias] = padded(x[Attention::second_bias], 0);
      x[Attention::keep] = padded(x[Attention::keep], 1);
      graph_.replace_all_uses(attention->output(), builder_.add(std::move(spec))[0].value());
    }
  }

 private:
  void measure(Expr past, Expr store) {
    const Expr before = sizes_of(past, kAxis, kAxis + 1);
    length_ = before + past.ints({growth_});
    room_ = sizes_of(store, kAxis, kAxis + 1) - length_;
    Ints steps(growth_);
    std::iota(steps.begin(), steps.end(), 0);
    places_ = reshape(before + past.ints(steps), {growth_, 1});
  }

  std::string unused_name(std::string name) const {
    while (graph_.find(name) || graph_.find(name + ".next")) name += '_';
    return name;
  }

  Value* padded(Value* mask, double filler) {
    if (!mask) return nullptr;
    const Expr given = builder_(mask);
    const Expr keys = given.rank() > 0 && given.type().dim(-1) == length_.type().contents->at(0)
                          ? given
                          : emit("Expand", {given, length_});
    const Expr sizes = concat({sizes_of(keys, 0, keys.rank() - 1), room_});
    return concat({keys, emit("Expand", {keys.scalar(filler), sizes})}, -1).value();
  }

  Graph& graph_;
  Builder builder_;
  int64_t growth_;
  Expr length_, room_, places_;  // After this run; what is then left; and where its rows go.
  std::vector<Node*> attentions_;
  std::map<const Value*, Value*> stores_;
};

/// A cache that `--precision` leaves in float32 would be rounded anew, all of it, on each run.
void attend_in_float32(Graph& graph) {
  const auto before_rounding = [](const Value* x) {
    const Node* cast = x ? x->producer() : nullptr;
    const bool rounds = cast && cast->is("Cast") && cast->input(0)->dtype() == DType::float32;
    return rounds ? cast->input(0) : nullptr;
  };
  Builder builder(graph);
  for (const Node* node : graph.nodes()) {
    if (!node->is("FusedAttention") || node->outputs().size() != 1 ||
        !before_rounding(node->input(Attention::k)) || !before_rounding(node->input(Attention::v)))
      continue;
    NodeSpec spec = node->spec();
    for (Value*& x : spec.inputs) {
      if (x && is_half(x->dtype()))
        x = before_rounding(x) ? before_rounding(x) : cast(builder(x), DType::float32).value();
    }
    graph.replace_all_uses(node->output(),
                           cast(builder.add(std::move(spec))[0], node->output()->dtype()).value());
  }
  remove_dead_code(graph);
}

}  // namespace

std::vector<GrowingCache> grow_in_place(Graph& graph, const std::vector<CarriedPair>& carried,
                                        const Dim& length, int64_t growth,
                                        const std::vector<std::string>& skipped_passes) {
  const auto apply = [&](const std::vector<std::string>& names) {
    PassManager manager(choose_passes(names, {}));
    for (const std::string& name : skipped_passes) manager.skip(name);
    manager.apply(graph);
  };
  attend_in_float32(graph);
  // More is known of the sizes now, so an attention may take in its repeated heads.
  apply({"fused_attention"});
  std::vector<GrowingCache> caches;
  Grower grower(graph, growth);
  for (const Append& cache : find_appends(graph, carried, length))
    caches.push_back(grower.grow(cache));
  grower.attend_to_stores();
  apply({"dead_code", "resolve_shapes", "fold_constants", "identities", "common_subexpressions"});
  return caches;
}

}  // namespace solder
