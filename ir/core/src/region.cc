#include "solder/ir/region.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

namespace solder {
namespace {

class Extractor {
 public:
  Extractor(const Graph& graph, std::span<Node* const> nodes)
      : part_(graph.registry()), pending_(nodes.begin(), nodes.end()) {
    part_.header().opset = graph.header().opset;
    if (!std::ranges::all_of(nodes, &Node::def)) part_.header().carried = graph.header().carried;
  }

  Graph run(std::span<Node* const> nodes, const Values& inputs, const Values& outputs,
            const Values& namesakes) && {
    for (const Value* input : inputs) {
      Value* copy = copies_[input] = part_.add_input(unique_name(*input, "x"), input->type());
      if (input->stored()) part_.store(copy, *input->stored());
    }
    for (const Node* node : nodes) add(node);
    for (size_t i = 0; i < outputs.size(); ++i)
      part_.add_output(unique_name(*namesakes[i], "y"), copy_of(outputs[i]));
    return std::move(part_);
  }

 private:
  std::string unique_name(const Value& value, const char* stem) {
    const std::string usual = value.name().empty() ? stem : value.name();
    std::string name = usual;
    for (int count = 2; !names_.insert(name).second; ++count) name = str("{}_{}", usual, count);
    return name;
  }

  Value* copy_of(const Value* value) {
    if (const auto found = copies_.find(value); found != copies_.end()) return found->second;
    if (value->producer()) {
      add(value->producer());
      return copies_.at(value);
    }
    Value* copy = value->origin() == Origin::literal
                      ? part_.add_literal(*value->constant())
                      : part_.add_initializer("", *value->constant());
    part_.rename(copy, value->name());
    return copies_[value] = copy;
  }

  void add(const Node* node) {
    if (pending_.erase(node) == 0) return;
    NodeSpec spec = node->spec();
    for (Value*& input : spec.inputs) input = copy_of(input);
    const Node* copy = node->def() ? part_.add_node(std::move(spec))
                                   : part_.add_foreign_node(std::move(spec), node->foreign());
    for (const Value* output : node->outputs()) {
      if (!output) continue;
      Value* result = copies_[output] = copy->output(output->slot());
      part_.rename(result, output->name());
      part_.set_type(result, output->type());
    }
  }

  Graph part_;
  std::unordered_set<const Node*> pending_;
  std::unordered_map<const Value*, Value*> copies_{{nullptr, nullptr}};
  std::set<std::string> names_;
};

}  // namespace

Values inputs_of(std::span<Node* const> nodes, const Values& outputs) {
  const std::unordered_set<const Node*> inside(nodes.begin(), nodes.end());
  std::unordered_set<const Value*> seen;
  Values inputs;
  const auto note = [&](Value* value) {
    if (value && !value->constant() && !inside.contains(value->producer()) &&
        seen.insert(value).second)
      inputs.push_back(value);
  };
  for (const Node* node : nodes) std::ranges::for_each(node->inputs(), note);
  std::ranges::for_each(outputs, note);
  return inputs;
}

Graph extract(const Graph& graph, std::span<Node* const> nodes, const Values& inputs,
              const Values& outputs, const Values& namesakes) {
  return Extractor(graph, nodes).run(nodes, inputs, outputs, namesakes);
}

Region Region::of(const Graph& watched, const Change& change) {
  const Graph& graph = change.body ? *change.body : watched;
  Values olds;
  Values news;
  for (const auto& [old, value] : change.replaced) {
    olds.push_back(old);
    news.push_back(value);
  }
  Values inputs = inputs_of(change.removed);
  for (Value* input : inputs_of(change.added, news)) {
    if (std::ranges::count(inputs, input) == 0) inputs.push_back(input);
  }
  return {extract(graph, change.removed, inputs, olds, olds),
          extract(graph, change.added, inputs, news, olds)};
}

}  // namespace solder
