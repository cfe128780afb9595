// How the loop in a recurrent op's gradient is written in a file.
#include <map>

#include "scans.h"

namespace solder::proto {

void spell_as_scan(const Node& loop, onnx::GraphProto body, onnx::NodeProto& scan) {
  const Attributes& settings = loop.attributes();
  const Graph& graph = *settings.get<std::shared_ptr<const Graph>>("body");
  const auto states = static_cast<int>(settings.integer("states"));
  const auto sequences = static_cast<int>(settings.integer("sequences"));
  const auto declare = [](onnx::ValueInfoProto& info, const std::string& name, const Value& value) {
    info.set_name(name);
    put_type({value.dtype()}, *info.mutable_type());
  };
  // The body reads what stays fixed from the graph around it.
  std::map<std::string, std::string> outer;
  for (int i = 0; i < scan.input_size(); ++i) {
    const Value& input = *graph.inputs()[i];
    if (i < states + sequences) declare(*body.add_input(), input.name(), input);
    if (i >= states + sequences) outer[input.name()] = scan.input(i);
  }
  scan.mutable_input()->DeleteSubrange(states + sequences, static_cast<int>(outer.size()));
  for (const Graph::Output& output : graph.outputs())
    declare(*body.add_output(), output.name, *output.value);
  body.set_name("trip");
  for_each_name(body, [&](std::string& name, bool) {
    if (!name.empty()) name = outer.contains(name) ? outer[name] : scan.output(0) + "/" + name;
  });

  scan.set_op_type("Scan");
  const int64_t direction = settings.integer("reverse");
  put_attribute("num_scan_inputs", sequences, scan);
  put_attribute("scan_input_directions", Ints(sequences, direction), scan);
  if (scan.output_size() > states)
    put_attribute("scan_output_directions", Ints(scan.output_size() - states, direction), scan);
  onnx::AttributeProto& attribute = *scan.add_attribute();
  attribute.set_name("body");
  attribute.set_type(onnx::AttributeProto::GRAPH);
  *attribute.mutable_g() = std::move(body);
}

}  // namespace solder::proto
