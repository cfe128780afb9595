// Types from libonnx, one node at a time, so that Solder's own symbols pass through that node.
#include <onnx/shape_inference/implementation.h>

#include <algorithm>

#include "proto.h"

namespace solder::proto {
namespace {

/// Given one number to split by, ONNX Runtime obeys `keepdims`, and the specification ignores it.
bool has_disputed_rank(const onnx::NodeProto& node) {
  const auto drops_axis = [](const auto& x) { return x.name() == "keepdims" && x.i() == 0; };
  return node.op_type() == "SplitToSequence" && node.input_size() > 1 &&
         std::ranges::any_of(node.attribute(), drops_axis);
}

}  // namespace

ForeignTypes::ForeignTypes(const onnx::ModelProto& model) {
  scratch_.set_ir_version(onnx::IR_VERSION);
  *scratch_.mutable_opset_import() = model.opset_import();
  *scratch_.mutable_functions() = model.functions();
  for (const auto& input : model.graph().input()) {
    if (!input.type().has_tensor_type()) containers_[input.name()] = input.type();
  }
}

std::vector<Type> ForeignTypes::infer(const onnx::NodeProto& node, const Values& inputs) {
  onnx::GraphProto& graph = *scratch_.mutable_graph();
  graph.Clear();
  *graph.add_node() = node;
  std::map<std::string, Dim> symbols;
  const auto name_of = [&](const Dim& dim) {
    const auto known =
        std::ranges::find(symbols, dim, [](const auto& entry) { return entry.second; });
    return known != symbols.end()
               ? known->first
               : symbols.emplace(str("solder {}", symbols.size()), dim).first->first;
  };
  Names declared;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    const Value* input = inputs[i];
    if (!input) continue;
    const std::string& name = i < node.input_size() ? node.input(i) : input->name();
    if (!declared.insert(name).second) continue;
    if (const Tensor* tensor = input->constant(); tensor && tensor->byte_size() <= 1024) {
      onnx::TensorProto& constant = *graph.add_initializer();
      constant.set_name(name);
      put_tensor(*tensor, constant);
      continue;
    }
    onnx::ValueInfoProto& info = *graph.add_input();
    info.set_name(name);
    Type type = input->type();
    for (size_t axis = 0; type.shape && axis < type.shape->size(); ++axis) {
      if (Dim& dim = (*type.shape)[axis]; !dim.is_static()) dim = Dim::named(name_of(dim));
    }
    if (containers_.contains(name)) *info.mutable_type() = containers_[name];
    if (type.dtype != DType::undefined) put_type(type, *info.mutable_type());
  }

  std::vector<Type> types(node.output_size());
  try {
    onnx::shape_inference::InferShapes(scratch_, &readable_schemas());
  } catch (const std::exception&) {
    return types;  // Unknown types cost fusions, not correctness.
  }
  for (const auto& info : graph.value_info()) {
    const auto slot = std::ranges::find(node.output(), info.name()) - node.output().begin();
    if (slot == node.output_size()) continue;
    if (!info.type().has_tensor_type()) containers_[info.name()] = info.type();
    if (has_disputed_rank(node))
      containers_[info.name()]
          .mutable_sequence_type()
          ->mutable_elem_type()
          ->mutable_tensor_type()
          ->clear_shape();
    Type& type = types[slot] = read_type(info.type());
    for (size_t axis = 0; type.shape && axis < type.shape->size(); ++axis) {
      Dim& dim = (*type.shape)[axis];
      if (!dim.is_static())
        dim = symbols.contains(dim.name()) ? symbols[dim.name()] : Dim::unknown();
    }
  }
  return types;
}

}  // namespace solder::proto
