// Visits the parts of a model, subgraphs included.
#include "proto.h"

namespace solder::proto {
namespace {

void walk(NodeList& nodes, const std::function<void(NodeList&)>& visit) {
  visit(nodes);
  for (onnx::NodeProto& node : nodes)
    for_each_subgraph(node, [&](onnx::GraphProto& graph) { walk(*graph.mutable_node(), visit); });
}

void for_each_root_graph(onnx::ModelProto& model,
                         const std::function<void(onnx::GraphProto&)>& visit) {
  visit(*model.mutable_graph());
  for (auto& training : *model.mutable_training_info()) {
    if (training.has_initialization()) visit(*training.mutable_initialization());
    if (training.has_algorithm()) visit(*training.mutable_algorithm());
  }
}

}  // namespace

void for_each_subgraph(onnx::NodeProto& node, const std::function<void(onnx::GraphProto&)>& visit) {
  for (auto& attribute : *node.mutable_attribute()) {
    if (attribute.has_g()) visit(*attribute.mutable_g());
    for (auto& graph : *attribute.mutable_graphs()) visit(graph);
  }
}

void for_each_graph(onnx::ModelProto& model, const std::function<void(onnx::GraphProto&)>& visit) {
  for_each_root_graph(model, visit);
  for_each_node(model, [&](onnx::NodeProto& node) { for_each_subgraph(node, visit); });
}

void for_each_node_list(onnx::ModelProto& model, const std::function<void(NodeList&)>& visit) {
  for_each_root_graph(model, [&](onnx::GraphProto& graph) { walk(*graph.mutable_node(), visit); });
  for (auto& function : *model.mutable_functions()) walk(*function.mutable_node(), visit);
}

void for_each_node(onnx::ModelProto& model, const std::function<void(onnx::NodeProto&)>& visit) {
  for_each_node_list(model, [&](NodeList& nodes) {
    for (onnx::NodeProto& node : nodes) visit(node);
  });
}

void for_each_node_in(NodeList& nodes, const std::function<void(onnx::NodeProto&)>& visit) {
  for (onnx::NodeProto& node : nodes) {
    visit(node);
    for_each_subgraph(node, [&](auto& graph) { for_each_node_in(*graph.mutable_node(), visit); });
  }
}

void for_each_tensor(onnx::ModelProto& model,
                     const std::function<void(onnx::TensorProto&)>& visit) {
  const auto visit_sparse = [&](onnx::SparseTensorProto& sparse) {
    if (sparse.has_values()) visit(*sparse.mutable_values());
    if (sparse.has_indices()) visit(*sparse.mutable_indices());
  };
  const auto visit_initializers = [&](onnx::GraphProto& graph) {
    for (auto& tensor : *graph.mutable_initializer()) visit(tensor);
    for (auto& sparse : *graph.mutable_sparse_initializer()) visit_sparse(sparse);
  };
  for_each_root_graph(model, visit_initializers);
  for_each_node(model, [&](onnx::NodeProto& node) {
    for_each_subgraph(node, visit_initializers);
    for (auto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) visit(*attribute.mutable_t());
      if (attribute.has_sparse_tensor()) visit_sparse(*attribute.mutable_sparse_tensor());
      for (auto& tensor : *attribute.mutable_tensors()) visit(tensor);
    }
  });
}

void for_each_name(onnx::GraphProto& graph, const std::function<void(std::string&, bool)>& visit) {
  for (auto& input : *graph.mutable_input()) visit(*input.mutable_name(), true);
  for (auto& tensor : *graph.mutable_initializer()) visit(*tensor.mutable_name(), true);
  for (auto& sparse : *graph.mutable_sparse_initializer()) {
    visit(*sparse.mutable_values()->mutable_name(), true);
  }
  for (auto& node : *graph.mutable_node()) {
    for (std::string& name : *node.mutable_input()) visit(name, false);
    for_each_subgraph(node, [&](onnx::GraphProto& inner) { for_each_name(inner, visit); });
    for (std::string& name : *node.mutable_output()) visit(name, true);
  }
  for (auto& output : *graph.mutable_output()) visit(*output.mutable_name(), false);
  for (auto& info : *graph.mutable_value_info()) visit(*info.mutable_name(), false);
}

Names free_names(onnx::GraphProto& graph) {
  Names defined{""};
  Names free;
  const auto read = [&](const std::string& name) {
    if (!defined.contains(name)) free.insert(name);
  };
  for (const auto& input : graph.input()) defined.insert(input.name());
  for (const auto& tensor : graph.initializer()) defined.insert(tensor.name());
  for (const auto& sparse : graph.sparse_initializer()) defined.insert(sparse.values().name());
  for (auto& node : *graph.mutable_node()) {
    for (const std::string& name : node.input()) read(name);
    for_each_subgraph(node, [&](onnx::GraphProto& inner) {
      for (const std::string& name : free_names(inner)) read(name);
    });
    defined.insert(node.output().begin(), node.output().end());
  }
  for (const auto& output : graph.output()) read(output.name());
  return free;
}

}  // namespace solder::proto
