// solder show, solder example, solder passes, solder ops.
#include <algorithm>
#include <ranges>

#include "common.h"
#include "solder/ir/io.h"
#include "solder/ir/op.h"
#include "solder/models/feed_forward.h"
#include "solder/passes/lowering.h"

namespace solder::cli {

Exit show_command(const Arguments& arguments) {
  Console console(arguments);
  const Graph graph = load_model(arguments.model);
  if (arguments.text || arguments.dot) {
    std::string text = arguments.dot ? to_dot(graph) : to_string(graph);
    console[arguments.dot ? "dot" : "text"] = text;
    text.pop_back();
    for (const auto line : std::views::split(text, '\n'))
      console.say("{}", std::string_view(line.begin(), line.end()));
    return console.finish();
  }
  size_t bytes = 0;
  for (const Value* value : graph.sources())
    bytes += value->stored() ? value->stored()->byte_size() : 0;
  const std::vector<const Node*> nodes = all_nodes(graph);
  for (const Node* node : nodes) {
    for (const Body& body : node->foreign().bodies) {
      for (const Value* value : body.graph->sources())
        bytes += value->stored() && !body.is_capture(*value) ? value->stored()->byte_size() : 0;
    }
  }
  console["opset"] = graph.header().opset;
  console["nodes"] = nodes.size();
  console["stored_bytes"] = bytes;
  console.say("opset {}, {}, {} of stored tensors", graph.header().opset,
              counted(nodes.size(), "node"), counted(bytes, "byte"));
  console["inputs"] = Json::object();
  for (const Value* input : graph.inputs()) {
    console["inputs"][input->name()] = to_string(input->type());
    console.say("input  {}: {}{}", input->name(), input->type(),
                input->stored() ? " (has a default)" : "");
  }
  for (const auto& output : graph.outputs()) {
    if (!output.listed) continue;
    console["outputs"][output.name] = to_string(output.value->type());
    console.say("output {}: {}", output.name, output.value->type());
  }
  console["ops"] = op_counts(graph);
  for (const auto& [op, count] : op_counts(graph)) console.say("{:>6} {}", count, op);
  return console.finish();
}

Exit example_command(const Arguments& arguments) {
  Console console(arguments);
  const std::vector<models::FeedForward> variants = models::FeedForward::variants();
  const auto found = std::ranges::find(variants, arguments.model, &models::FeedForward::name);
  if (found == variants.end() && arguments.model != "feedforward") {
    fail(
        "unknown example '{}'; choose feedforward, or "
        "feedforward-{{pre,post,none}}-res{{0,1}}-drop{{0,1}}{{0,1}}",
        arguments.model);
  }
  if (!(arguments.dropout >= 0 && arguments.dropout < 1))
    fail("--dropout must be in [0, 1), not {}", arguments.dropout);
  models::FeedForward model = found == variants.end() ? models::FeedForward() : *found;
  model.ratio = arguments.dropout;
  model.seed = arguments.random_seed();
  for (const auto& [name, sizes] : sizes_of(arguments)) {
    if (name != "x" || sizes.empty()) fail("the example has one input, so --shape takes x=SIZES");
    model.input = sizes;
    model.hidden = element_count(Ints{4, sizes.back()});
  }
  save_model(model.build(), arguments.output);
  console["name"] = model.name();
  console.say("wrote {} ({})", arguments.output, model.name());
  return console.finish();
}

Exit passes_command(const Arguments& arguments) {
  Console console(arguments);
  std::vector<std::string> listed;
  std::vector<Pass> passes = options_of(arguments).passes;
  for (const std::string& name : pass_names()) passes.push_back(new_pass(name));
  for (const Pass& pass : passes) {
    if (std::ranges::count(listed, pass.name) > 0) continue;
    listed.push_back(pass.name);
    console.say("{:<28}{}", pass.name, pass.summary);
    Json options = Json::object();
    for (const auto& [name, value] : pass.options) {
      options[name] = to_string(value);
      console.say("{:<30}{} = {}", "", name, value);
    }
    console["passes"].push_back({{"name", pass.name},
                                 {"summary", pass.summary},
                                 {"needs", pass.needs},
                                 {"options", options}});
  }
  console.say("");
  console.say("The devices' passes, which run as a step is planned:");
  for (const Pass& pass : all_lowering_passes()) {
    console.say("{:<28}{}", pass.name, pass.summary);
    console["device_passes"].push_back({{"name", pass.name}, {"summary", pass.summary}});
  }
  return console.finish();
}

Exit ops_command(const Arguments& arguments) {
  Console console(arguments);
  const Registry& registry = default_registry();
  console.say("| Op | From | Gradient | Decomposition |");
  console.say("|---|---|---|---|");
  for (const std::string& name : registry.names(OpDef::kKind)) {
    const auto& def = registry.at<OpDef>(name);
    if (def.forward || def.is_for_plans) continue;
    const std::string domain = def.since == OpDef::kNotStandard ? "solder" : def.domain;
    const bool has_gradient = registry.find<OpDef>(name + "Grad") != nullptr;
    console["ops"].push_back({{"name", name},
                              {"domain", domain},
                              {"gradient", has_gradient},
                              {"decomposition", def.decompose != nullptr}});
    console.say("| {} | {} | {} | {} |", name,
                domain.empty() ? str("opset {}", std::max(def.since, 13)) : domain,
                has_gradient ? "yes" : "", def.decompose ? "yes" : "");
  }
  return console.finish();
}

}  // namespace solder::cli
