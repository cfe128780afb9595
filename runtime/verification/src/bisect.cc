#include <algorithm>
#include <unordered_map>

#include "blame.h"
#include "made_up.h"
#include "solder/ir/io.h"

namespace solder {
namespace {

/// The graph after some steps of the pipeline. If the last was a rewrite, its old nodes are still
/// there, with no readers.
struct Snapshot {
  Graph graph;
  Culprit step;
  std::vector<Node*> removed;
  Values replaced;
  std::optional<Region> inner_region;  ///< In place of those, if the rewrite was in a body.

  Snapshot(const Graph& original, const OptimizeOptions& options, size_t steps) : graph(original) {
    struct Arrived {};
    try {
      if (steps == 0) return;
      Pipeline(graph, options, [&](const Pipeline::Step& now) {
        if (--steps > 0) return;
        step = culprit_at(now);
        if (now.change && now.change->body) inner_region = Region::of(graph, *now.change);
        if (!now.change || inner_region) throw Arrived();
        removed.assign(now.change->removed.begin(), now.change->removed.end());
        for (const auto& [old, value] : now.change->replaced) replaced.push_back(old);
        throw Arrived();
      }).run();
    } catch (const Arrived&) {
      return;
    }
  }
};

/// What `values` come to on `inputs`, in order.
std::vector<Tensor> values_in(Graph& graph, const Values& values, const Tensors& inputs,
                              const OptimizeOptions& options) {
  const auto probe = [](size_t i) { return str("solder probe {}", i); };
  for (size_t i = 0; i < values.size(); ++i) graph.add_output(probe(i), values[i]);
  Executor executor(graph, options.device, {options.seed});
  graph.keep_first_outputs(graph.outputs().size() - values.size());
  executor.set_inputs(inputs);
  executor.step();
  std::vector<Tensor> tensors;
  for (size_t i = 0; i < values.size(); ++i) tensors.push_back(executor.output(probe(i)));
  return tensors;
}

/// For a pass that did not say what it changed: the first value that it gave other numbers.
Value* first_changed(Graph& before, Graph& after, const Tensors& inputs,
                     const OptimizeOptions& options) {
  std::unordered_map<std::string, Value*> namesakes;
  for (const Node* node : after.nodes()) {
    for (Value* output : node->outputs()) {
      if (output && !output->name().empty()) namesakes[output->name()] = output;
    }
  }
  for (const Graph::Output& output : after.outputs()) namesakes[output.name] = output.value;
  Values olds;
  Values news;
  for (const Node* node : before.nodes()) {
    for (Value* output : node->outputs()) {
      if (!output || !is_numeric(output->dtype()) || !namesakes.contains(output->name())) continue;
      if (namesakes[output->name()]->dtype() != output->dtype()) continue;
      olds.push_back(output);
      news.push_back(namesakes[output->name()]);
    }
  }
  const std::vector<Tensor> right = values_in(before, olds, inputs, options);
  const std::vector<Tensor> got = values_in(after, news, inputs, options);
  const Tolerance tolerance = Tolerance::of(before, after);
  for (size_t i = 0; i < olds.size(); ++i) {
    if (!compare({{"", right[i]}}, {{"", got[i]}}, tolerance).agrees()) return olds[i];
  }
  return nullptr;
}

/// Of the same sizes, and otherwise made up.
Tensors stand_ins_for(const Graph& part, const Tensors& values, uint64_t seed) {
  InputSizes sizes;
  for (const auto& [name, tensor] : values) sizes[name] = tensor.sizes();
  return make_up_inputs(part, sizes, seed, {});
}

/// Takes in more and more of what leads up to `nodes`, until the fault shows.
std::optional<Graph> smallest_reproducer(Graph& graph, std::vector<Node*> nodes,
                                         const Values& outputs, const Tensors& inputs,
                                         const OptimizeOptions& options) {
  const bool is_private = !options.inputs.empty() && !options.reproducer_holds_inputs;
  constexpr size_t kMostNodes = 200;
  for (int reach = 1; nodes.size() <= kMostNodes; reach *= 2) {
    const Values reads = inputs_of(nodes);
    const Graph part = extract(graph, nodes, reads, outputs, outputs);
    const std::vector<Tensor> tensors = values_in(graph, reads, inputs, options);
    Tensors values;
    for (size_t i = 0; i < reads.size(); ++i) values[part.inputs()[i]->name()] = tensors[i];
    if (is_private) values = stand_ins_for(part, values, options.seed);
    if (std::optional<Graph> found = as_reproducer(part, values, options)) return found;

    const size_t before = nodes.size();
    for (int level = 0; level < reach; ++level) {
      for (const Value* read : inputs_of(nodes)) {
        if (read->producer() && std::ranges::count(nodes, read->producer()) == 0)
          nodes.push_back(read->producer());
      }
    }
    if (nodes.size() == before) break;
  }
  return std::nullopt;
}

}  // namespace

Culprit culprit_at(const Pipeline::Step& step) {
  Culprit culprit{step.pass};
  if (!step.change) return culprit;
  culprit.rule = step.change->rule.empty() ? step.pass : step.change->rule;
  for (const Node* node : step.change->removed) culprit.nodes.push_back(to_string(*node));
  return culprit;
}

std::optional<Graph> as_reproducer(const Graph& part, const Tensors& values,
                                   const OptimizeOptions& options) {
  // A file cannot say that two unnamed sizes are equal, and a rule may need a size to be dynamic.
  for (const bool pins_sizes : {true, false}) {
    try {
      Graph candidate = part;
      for (Value* input : candidate.inputs()) {
        if (!values.contains(input->name())) continue;
        const Tensor& tensor = values.at(input->name());
        if (pins_sizes) candidate.set_type(input, Type::of(tensor).without_contents());
        candidate.store(input, tensor);
      }
      infer_types(candidate);
      candidate = deserialize_model(serialize_model(candidate), {}, part.registry());
      Graph changed = candidate;
      Pipeline(changed, options, {}).run();
      if (Appraisal(candidate, options).in_memory(changed, {}).kind == Verdict::Kind::differ)
        return candidate;
    } catch (const Error&) {
      continue;
    }
  }
  return std::nullopt;
}

std::string to_string(const Culprit& culprit) {
  if (culprit.stage == Culprit::Stage::loader) return "the loader";
  std::string step = str("pass '{}'", culprit.pass);
  if (!culprit.rule.empty()) step = str("rule '{}' of {}", culprit.rule, step);
  if (culprit.stage == Culprit::Stage::rewrite) return step;
  return culprit.pass.empty() ? "the writer" : "the writer, on the result of " + step;
}

// Before the first step is the original's file, and after the last the file that was to be written.
Culprit bisect(const Appraisal& appraisal, const Verdict& verdict, size_t steps) {
  const Graph& original = appraisal.original();
  const OptimizeOptions& options = appraisal.options();
  const VerifyOptions how{verdict.inputs.empty() ? options.inputs : verdict.inputs};
  Difference difference = verdict.difference;
  size_t bad = steps + 1;
  for (size_t unknown = 0; unknown < bad;) {
    const size_t middle = unknown + (bad - unknown) / 2;
    const Verdict there = appraisal.as_saved(Snapshot(original, options, middle).graph, how);
    if (there.kind == Verdict::Kind::differ) {
      bad = middle;
      difference = there.difference;
    } else {
      unknown = middle + 1;
    }
  }
  if (bad == 0 || bad > steps) {
    const bool is_misread = bad == 0 && appraisal.is_misread(how);
    return {.difference = difference,
            .stage = is_misread ? Culprit::Stage::loader : Culprit::Stage::writer};
  }

  Snapshot after(original, options, bad);
  Culprit culprit = after.step;
  culprit.difference = difference;
  if (appraisal.in_memory(after.graph, how).kind == Verdict::Kind::agree) {
    culprit.stage = Culprit::Stage::writer;
    return culprit;
  }
  // A conversion is meant to change the results, everywhere.
  if (std::ranges::count(options.conversions, culprit.pass, &Pass::name) > 0) return culprit;
  try {
    if (after.inner_region) {
      // No run of the model gives out the values within a body, so these are made up.
      const Verdict alone = verify_region(*after.inner_region, options);
      if (alone.kind == Verdict::Kind::differ)
        culprit.reproducer = as_reproducer(after.inner_region->before, alone.inputs, options);
    } else if (!after.removed.empty()) {
      // Readers that the wrong value would make fail have no part in it.
      after.graph.keep_first_outputs(0);
      culprit.reproducer =
          smallest_reproducer(after.graph, after.removed, after.replaced, verdict.inputs, options);
    } else if (Snapshot before(original, options, bad - 1);
               Value* first = first_changed(before.graph, after.graph, verdict.inputs, options)) {
      culprit.nodes = {to_string(*first->producer())};
      culprit.reproducer =
          smallest_reproducer(before.graph, {first->producer()}, {first}, verdict.inputs, options);
    }
    if (culprit.reproducer) culprit.reproducer->header().files = original.header().files;
  } catch (const Error&) {
    return culprit;  // It is named, and that matters most.
  }
  return culprit;
}

}  // namespace solder
