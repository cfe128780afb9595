#include "solder/ir/examination.h"

#include <onnx/checker.h>

#include <algorithm>

#include "files.h"
#include "random_streams.h"
#include "solder/ir/text.h"

namespace solder::proto {
namespace {

bool is_random(const onnx::NodeProto& node) {
  return is_standard_domain(node.domain()) && !node.output().empty() &&
         is_random_op(node.op_type());
}

bool needs_seed(const onnx::NodeProto& node) {
  return is_random(node) &&
         std::ranges::count(node.attribute(), "seed", &onnx::AttributeProto::name) == 0;
}

/// A runtime seeds a node by its place in the graph, which optimizing changes. Here it goes by its
/// name, and one that has lost that takes the first seed left over. Those in functions all get 0,
/// which they keep when inlined. Returns the names.
std::vector<std::string> seed_random_nodes(onnx::ModelProto& model, const Examination* original) {
  std::vector<onnx::NodeProto*> nodes;
  std::vector<std::string> names;
  for_each_node_in(*model.mutable_graph()->mutable_node(), [&](onnx::NodeProto& node) {
    if (!needs_seed(node)) return;
    nodes.push_back(&node);
    names.push_back(node.name().empty() ? node.output(0) : node.name());
  });
  std::vector<std::optional<std::string>> free;
  for (const std::string& name : original ? original->random_nodes : names) free.emplace_back(name);
  for (const bool by_name : {true, false}) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      const auto seed = std::ranges::find_if(
          free, [&](const auto& name) { return name && (!by_name || name == names[i]); });
      if (seed == free.end() || !needs_seed(*nodes[i])) continue;
      put_attribute("seed", static_cast<float>(1 + (seed - free.begin())), *nodes[i]);
      seed->reset();
    }
  }
  for_each_node(model, [](onnx::NodeProto& node) {
    if (needs_seed(node)) put_attribute("seed", 0.0F, node);
  });
  return names;
}

/// Returns whether there were any. A runtime takes data from memory only for the main graph.
bool embed_inner_data(onnx::ModelProto& model, const ModelFile& file) {
  google::protobuf::RepeatedPtrField<onnx::TensorProto> outer;
  outer.Swap(model.mutable_graph()->mutable_initializer());
  const ExternalData inner = open_external_data(
      model, [&](const auto& location) { return MappedFile::open(file.data_path(location)); });
  outer.Swap(model.mutable_graph()->mutable_initializer());
  return inner.is_used;
}

bool has_inner_dropout(onnx::ModelProto& model) {
  bool found = false;
  const auto look = [&](onnx::NodeProto& node) {
    found |= node.op_type() == "Dropout" && node.input_size() > 2 && !node.input(2).empty();
  };
  for (onnx::NodeProto& node : *model.mutable_graph()->mutable_node())
    for_each_subgraph(node, [&](auto& graph) { for_each_node_in(*graph.mutable_node(), look); });
  for (onnx::FunctionProto& function : *model.mutable_functions()) {
    if (function.domain() != kDomain) for_each_node_in(*function.mutable_node(), look);
  }
  return found;
}

/// The checker looks for a data file by its name, unless that starts with '#'.
std::string complaint_about(onnx::ModelProto& model,
                            const std::map<int, std::string_view>& skimmed) {
  for (int index = 0; index < model.graph().initializer_size(); ++index) {
    onnx::TensorProto& tensor = *model.mutable_graph()->mutable_initializer(index);
    if (!skimmed.contains(index) && tensor.data_location() != onnx::TensorProto::EXTERNAL) continue;
    tensor.clear_raw_data();
    tensor.clear_external_data();
    tensor.set_data_location(onnx::TensorProto::EXTERNAL);
    tensor.add_external_data()->set_key("location");
    tensor.mutable_external_data(0)->set_value("#");
  }
  try {
    const PlainNumbers numbers;
    onnx::checker::check_model(model, true);
    return "";
  } catch (const std::exception& error) {
    return one_line(error.what());
  }
}

}  // namespace
}  // namespace solder::proto

solder::Examination solder::examine(const ModelFile& file, const Examination* original) {
  using namespace proto;
  const MappedFile bytes = MappedFile::open(file.path());
  const std::string_view view(bytes.bytes.get(), bytes.size);
  bool is_changed = is_text(view.substr(0, kHeadBytes));
  auto [model, weights] = skim(view);

  Examination found{file};
  for_each_node(model, [&](onnx::NodeProto& node) {
    ++found.node_count;
    found.has_loop |= node.op_type() == "Loop";
    found.draws_numbers |= is_random(node);
  });
  found.has_inner_dropout = has_inner_dropout(model);
  found.random_nodes = seed_random_nodes(model, original);
  is_changed |= embed_inner_data(model, file);
  for (const std::string* location : data_locations(model))
    found.data[*location] = file.data_path(std::filesystem::path(*location).lexically_normal());
  if (is_changed || found.draws_numbers) {
    onnx::ModelProto whole = model;
    for (const auto& [index, elements] : weights)
      whole.mutable_graph()->mutable_initializer(index)->set_raw_data(elements);
    found.runnable = ModelFile::from_bytes(whole.SerializeAsString());
  }
  found.complaint = complaint_about(model, weights);
  return found;
}
