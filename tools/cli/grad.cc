// solder grad.
#include "common.h"
#include "solder/ir/io.h"

namespace solder::cli {

Exit grad_command(const Arguments& arguments) {
  Console console(arguments);
  Graph graph = load_model(arguments.model);
  const int opset = graph.header().opset;
  const auto [loss, names, notes] = make_training_graph(graph, arguments);
  console["parameters"] = names;
  console.say("{}: {}", counted(names.size(), "parameter"), join(names));
  for (const std::string& text : notes) note(text);
  console["loss"] = loss;
  console["opset"] = graph.header().opset;
  console["nodes"] = graph.node_count();
  console.say("loss: {}", loss);
  if (graph.header().opset != opset)
    console.say("raised the opset from {} to {}", opset, graph.header().opset);
  save_model(graph, arguments.output);
  console.say("wrote {} ({})", arguments.output, counted(graph.node_count(), "node"));
  return console.finish();
}

}  // namespace solder::cli
