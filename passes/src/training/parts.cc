// Taking a batch in parts: which inputs are cut, and how the parts' losses make the whole's.
#include <algorithm>

#include "solder/ir/op.h"
#include "solder/ir/state.h"
#include "solder/passes/training.h"
#include "training/loss.h"
#include "training/rows.h"

namespace solder {
namespace {

using passes::RowAnalysis;
using passes::Trait;

/// What a mean over the rows divides by.
Expr number_behind(Builder& builder, const Node& mean) {
  if (!mean.is("ReduceMean")) return passes::weight_of_labels(builder, mean);
  const Expr elements = emit("Size", {builder(mean.input(0))});
  const Type& result = mean.output()->type();
  const Expr results = result.is_static()
                           ? elements.scalar(static_cast<double>(element_count(result.sizes())))
                           : emit("Size", {builder(mean.output())});
  return cast(elements / results, DType::float32);
}

/// The mean's sum, in at least float32.
Expr sum_behind(Builder& builder, const Node& mean) {
  Exprs inputs = builder(mean.inputs());
  Attributes attributes = mean.attributes();
  for (Expr& x : inputs) x = x && is_half(x->dtype()) ? cast(x, DType::float32) : x;
  if (mean.is("ReduceMean")) return emit("ReduceSum", inputs, attributes);
  attributes.set("reduction", "sum");
  return emit(mean.op(), inputs, attributes);
}

void point_readers(Graph& graph, const std::vector<Use>& readers, Expr value) {
  for (const Use& use : readers) {
    if (!graph.redirect(use, value.value())) fail("a count over the batch depends on itself");
  }
}

std::vector<Use> readers_of(const Value& value) {
  return {value.uses().begin(), value.uses().end()};
}

/// Spells out each count that a part needs of the whole batch. Returns the values that are those.
Values spell_out_counts(Graph& graph, const RowAnalysis& found, const std::string& loss,
                        Value* batched) {
  Builder builder(graph);
  Values counts = found.counts;
  std::vector<Use> shared_terms = found.shared_terms;
  if (found.loss.kind == Trait::Kind::shared)
    shared_terms.push_back({nullptr, graph.output_index(loss).value_or(0)});
  for (const auto& [mean, is_of_data] : found.means) {
    const std::vector<Use> readers = readers_of(*mean->output());
    const Expr sum = sum_behind(builder, *mean);
    const Expr number = number_behind(builder, *mean);
    counts.push_back(number.value());
    if (is_of_data) counts.push_back(sum.value());
    point_readers(graph, readers, cast(sum / cast(number, sum->dtype()), mean->output()->dtype()));
  }
  if (shared_terms.empty()) return counts;
  // Each part takes as much of such a term as it has of the rows.
  const Expr rows = passes::float_total(sizes_of(builder(batched), 0, 1));
  counts.push_back(emit("Identity", {rows}).value());
  const Expr portion = rows / builder(counts.back());
  for (const Use& use : shared_terms) {
    const Expr term = builder(use.node ? use.node->input(use.index) : graph.find(loss));
    point_readers(graph, {use}, term * cast(portion, term->dtype()));
  }
  return counts;
}

/// A fused chain may add up sums, or scale them. The old nodes stay, unread.
void spell_out_chains(Graph& graph) {
  Builder builder(graph);
  for (Node* node : graph.nodes()) {
    if (node->is("FusedElementwise"))
      graph.replace_all_uses(node->output(), decompose(builder, *node)[0].value());
  }
}

/// The node that the loss is divided by: a count, or a mean itself. Null for a sum.
struct Divisor {
  const Node* node = nullptr;
  bool is_mean = false;
};

Divisor divisor_of(const Graph& graph, const std::string& loss) {
  Graph plain = graph;
  const std::vector<Node*> copies = plain.nodes();
  spell_out_chains(plain);
  const Values batched = batched_inputs(plain, loss);
  if (batched.empty()) fail("the model has no input with rows");
  const RowAnalysis found(plain, *plain.find(loss), batched);
  found.require_joinable(loss);

  std::vector<const Value*> divisors = found.loss.divisors;
  const auto is_over_rows = [](const Value* x) {
    return x && x->producer() && x->producer()->is("ReduceMean");
  };
  if (!divisors.empty() && std::ranges::all_of(divisors, is_over_rows)) divisors.resize(1);
  if (divisors.size() != 1 || found.loss.is_irregular ||
      (!divisors[0] && found.loss.has_shared_term))
    fail(
        "the loss '{}' is neither one sum nor one mean over a batch, so its parts cannot be joined "
        "one by one; train the model itself on data with a batch size, or take each batch whole",
        loss);
  if (!divisors[0]) return {};
  Node* source = divisors[0]->producer();
  return {graph.nodes().at(std::ranges::find(copies, source) - copies.begin()),
          std::ranges::count(found.means, std::pair(source, false)) > 0};
}

bool may_have_rows(const Value* input) {
  return !input->stored() && input->type().shape && input->type().rank() > 0;
}

/// Whether its first axis has the name of some input's later one, as a mask over positions has.
bool starts_with_an_inner_axis(const Value& input, const Values& all) {
  const std::string name = input.type().dim(0).name();
  return !name.empty() && std::ranges::any_of(all, [&](const Value* other) {
    return std::ranges::count(std::span(other->type().dims()).subspan(1), name, &Dim::name) > 0;
  });
}

}  // namespace

Values batched_inputs(const Graph& graph, const std::string& loss) {
  Values all = graph.inputs();
  std::erase_if(all, [&](const Value* input) {
    return !may_have_rows(input) || graph.header().state.contains(input->name());
  });
  if (all.empty()) return {};
  const auto first = [](const Value* input) { return input->type().dim(0); };
  const auto are_alike = [&](const Value* a, const Value* b) {
    return first(a) == first(b) || (!first(a).name().empty() && first(a).name() == first(b).name());
  };
  // The likeliest to have rows has a dynamic first axis, which is that of most inputs.
  Value* anchor = *std::ranges::max_element(all, {}, [&](const Value* x) {
    return std::tuple(!starts_with_an_inner_axis(*x, all), !first(x).is_static(),
                      std::ranges::count_if(all, [&](const Value* y) { return are_alike(x, y); }),
                      x->type().rank());
  });
  Values likely = {anchor};
  Values doubtful;
  for (Value* input : all) {
    if (input == anchor) continue;
    if (are_alike(input, anchor) ||
        (!first(input).is_static() && !starts_with_an_inner_axis(*input, all)))
      likely.push_back(input);
    if (!are_alike(input, anchor) || first(anchor).is_static()) doubtful.push_back(input);
  }
  if (doubtful.empty()) return likely;

  // The others are taken as the graph reads them: one change at a time, while the rows get further.
  const Value& end = *graph.find(loss);
  Values best = likely;
  RowAnalysis found(graph, end, best);
  for (size_t i = 0, idle = 0; found.mixing && idle < doubtful.size(); ++i, ++idle) {
    Value* input = doubtful[i % doubtful.size()];
    Values changed = best;
    if (std::erase(changed, input) == 0) {
      if (first(input).is_static() && contradict(first(input), first(anchor))) continue;
      changed.push_back(input);
    }
    if (RowAnalysis tried(graph, end, changed); tried.reach > found.reach) {
      found = std::move(tried);
      best = changed;
      idle = 0;
    }
  }
  return found.mixing ? likely : best;
}

const Node* find_built_in_divisor(const Graph& graph, const std::string& loss,
                                  const Values& batched) {
  return RowAnalysis(graph, *graph.find(loss), batched).loss.scaled_by;
}

Graph make_loss_additive(Graph& graph, const std::string& loss, const Values& batched) {
  spell_out_chains(graph);
  const RowAnalysis found(graph, *graph.find(loss), batched);
  found.require_joinable(loss);
  const Values counts = spell_out_counts(graph, found, loss, batched.at(0));
  std::vector<std::vector<Use>> readers;
  for (const Value* count : counts) readers.push_back(readers_of(*count));

  // Each total's input here has the name of its part's output there.
  const std::vector<Graph::Output> outputs = graph.outputs();
  std::vector<std::string> names;
  for (Value* count : counts) {
    std::string name = str("{}.total.{}", loss, names.size());
    while (graph.find(name)) name += '_';
    graph.add_output(names.emplace_back(name), count);
  }
  Graph counting = graph;
  counting.remove_outputs(
      [&](const Graph::Output& x) { return std::ranges::count(names, x.name) == 0; });
  Builder builder(graph);
  for (size_t i = 0; i < counts.size(); ++i) {
    graph.remove_output(names[i]);
    Value* total = graph.add_input(names[i], counts[i]->type().without_contents());
    declare_state(graph, total, StateRole::total, loss);
    point_readers(graph, readers[i], builder(total));
  }
  remove_dead_code(graph);
  infer_types(graph);

  counting.header().state.clear();
  PassManager({new_pass("resolve_shapes"), new_pass("dead_code")}).apply(counting);
  for (Value* input : Values(counting.inputs())) {
    if (input->stored() && graph.header().state.contains(input->name()))
      counting.make_constant(input);
  }
  counting.release_unused();
  return counting;
}

Value* add_loss_divisor(Graph& graph, const std::string& loss) {
  const std::string name = loss + ".divisor";
  if (find_state(graph, StateRole::total, loss)) return nullptr;
  if (find_state(graph, StateRole::share))
    return graph.has_output(name) ? graph.find(name) : nullptr;
  const auto [source, is_mean] = divisor_of(graph, loss);
  if (!source) return nullptr;
  if (graph.has_output(name)) return graph.find(name);
  Builder builder(graph);
  const Expr weight =
      is_mean ? number_behind(builder, *source) : passes::float_total(builder(source->output()));
  graph.add_output(name, weight.value());
  return weight.value();
}

}  // namespace solder
