#include "old_node.h"

#include <onnx/defs/schema.h>

#include <algorithm>

namespace solder::proto {
namespace {

constexpr int kCastLikeOpset = 15;

auto attribute_named(auto& attributes, std::string_view name) {
  return std::ranges::find(attributes, name, &onnx::AttributeProto::name);
}

const onnx::OpSchema::FormalParameter* formal_at(
    const std::vector<onnx::OpSchema::FormalParameter>& formals, int slot) {
  if (formals.empty()) return nullptr;
  const auto& formal = formals[std::min<size_t>(slot, formals.size() - 1)];
  return formal.GetIsHomogeneous() ? &formal : nullptr;
}

}  // namespace

ValueNames::ValueNames(onnx::ModelProto& model) {
  for_each_graph(model, [&](const onnx::GraphProto& graph) {
    for (const auto& input : graph.input()) taken_.insert(input.name());
    for (const auto& tensor : graph.initializer()) taken_.insert(tensor.name());
    for (const auto& sparse : graph.sparse_initializer()) taken_.insert(sparse.values().name());
    for (const auto& info : graph.value_info()) taken_.insert(info.name());
    for (const auto& output : graph.output()) read_.insert(output.name());
  });
  for (const auto& function : model.functions()) {
    taken_.insert(function.input().begin(), function.input().end());
    read_.insert(function.output().begin(), function.output().end());
  }
  for_each_node(model, [&](onnx::NodeProto& node) {
    taken_.insert(node.output().begin(), node.output().end());
    read_.insert(node.input().begin(), node.input().end());
  });
}

std::string ValueNames::fresh(const std::string& stem) {
  std::string name = stem;
  for (int count = 2; read_.contains(name) || !taken_.insert(name).second; ++count)
    name = str("{}_{}", stem, count);
  return name;
}

ValueScope::ValueScope(const onnx::GraphProto& graph, const ValueScope* outer) : outer_(outer) {
  for (const auto* infos : {&graph.value_info(), &graph.output()}) {
    for (const auto& info : *infos) facts_[info.name()] = {read_type(info.type()).dtype};
  }
  for (const auto& tensor : graph.initializer())
    facts_[tensor.name()] = {to_dtype(tensor.data_type()), &tensor};
  for (const auto& input : graph.input()) facts_[input.name()] = {read_type(input.type()).dtype};
}

void ValueScope::add(const onnx::NodeProto& node) {
  for (int slot = 0; slot < node.output_size(); ++slot) {
    if (node.output(slot).empty()) continue;
    Facts& facts = facts_[node.output(slot)];
    if (!is_standard_domain(node.domain())) continue;
    if (const DType dtype = output_type(node, slot); dtype != DType::undefined) facts.dtype = dtype;
    if (node.op_type() == "Constant" && node.attribute_size() == 1 && node.attribute(0).has_t())
      facts.constant = &node.attribute(0).t();
  }
}

ValueScope::Facts ValueScope::operator[](const std::string& name) const {
  if (const auto found = facts_.find(name); found != facts_.end()) return found->second;
  return outer_ ? (*outer_)[name] : Facts();
}

DType ValueScope::output_type(const onnx::NodeProto& node, int slot) const {
  for (const auto& attribute : node.attribute()) {
    if (attribute.name() == "to" || attribute.name() == "dtype") return to_dtype(attribute.i());
    if (attribute.has_t()) return to_dtype(attribute.t().data_type());
    // The outputs of If, Loop and Scan are the last ones of a subgraph.
    if (const int first = attribute.g().output_size() - node.output_size(); first >= 0)
      return read_type(attribute.g().output(first + slot).type()).dtype;
  }
  const onnx::OpSchema* schema = readable_schemas().GetSchema(node.op_type(), kOldestOpset);
  const auto* output = schema ? formal_at(schema->outputs(), slot) : nullptr;
  if (!output) return DType::undefined;
  if (output->GetTypeStr() == "tensor(float)") return DType::float32;
  for (int i = 0; i < node.input_size(); ++i) {
    const auto* input = formal_at(schema->inputs(), i);
    const DType dtype = (*this)[node.input(i)].dtype;
    if (input && input->GetTypeStr() == output->GetTypeStr() && dtype != DType::undefined)
      return dtype;
  }
  return DType::undefined;
}

OldNode::OldNode(onnx::NodeProto node, int opset, NodeList& nodes, ValueScope& scope,
                 ValueNames& names)
    : node_(std::move(node)),
      opset_(opset),
      stem_(node_.output().empty() ? node_.op_type() : node_.output(0)),
      nodes_(nodes),
      scope_(scope),
      names_(names) {}

void OldNode::finish() && {
  scope_.add(*nodes_.Add() = std::move(node_));
  for (onnx::NodeProto& node : after_) scope_.add(*nodes_.Add() = std::move(node));
}

std::string OldNode::input(int slot) const {
  if (!has_input(slot)) fail("it lacks input {}", slot);
  return node_.input(slot);
}

void OldNode::set_input(int slot, const std::string& name) {
  while (node_.input_size() <= slot) node_.add_input("");
  node_.set_input(slot, name);
}

const onnx::TensorProto* OldNode::constant_input(int slot) const {
  return has_input(slot) ? scope_[node_.input(slot)].constant : nullptr;
}

bool OldNode::is_read(int output) const {
  return output < node_.output_size() && names_.is_read(node_.output(output));
}

void OldNode::keep_outputs(int count) {
  while (node_.output_size() > count) node_.mutable_output()->RemoveLast();
}

bool OldNode::has(std::string_view attribute) const {
  return attribute_named(node_.attribute(), attribute) != node_.attribute().end();
}

bool OldNode::holds(std::string_view attribute, std::string_view text) const {
  return has(attribute) && attribute_named(node_.attribute(), attribute)->s() == text;
}

std::optional<Attribute> OldNode::take(std::string_view attribute) {
  auto& attributes = *node_.mutable_attribute();
  const auto found = attribute_named(attributes, attribute);
  if (found == attributes.end()) return std::nullopt;
  if (!found->ref_attr_name().empty())
    fail("its '{}' comes from the caller; choose a target that inlines the function", attribute);
  std::optional<Attribute> value = read_attribute(*found);
  if (!value) fail("attribute '{}' has the wrong type", attribute);
  attributes.erase(found);
  return value;
}

std::string OldNode::take_as_constant(std::string_view attribute) {
  auto& attributes = *node_.mutable_attribute();
  const auto found = attribute_named(attributes, attribute);
  if (found == attributes.end()) fail("attribute '{}' is missing", attribute);
  std::string name = add("Constant", {});
  (*nodes_.rbegin()->add_attribute() = *found).set_name("value_int");
  attributes.erase(found);
  return name;
}

void OldNode::supply(const std::string& attribute, const Attribute& value) {
  if (!has(attribute)) put_attribute(attribute, value, node_);
}

std::string OldNode::add(const std::string& op, const Inputs& inputs,
                         const Attributes& attributes) {
  onnx::NodeProto& node = *nodes_.Add();
  node.set_op_type(op);
  node.mutable_input()->Assign(inputs.begin(), inputs.end());
  node.add_output(fresh_name(op));
  for (const auto& [name, value] : attributes) put_attribute(name, value, node);
  scope_.add(node);
  return node.output(0);
}

std::string OldNode::constant(const Tensor& tensor) {
  return add("Constant", {}, {{"value", tensor}});
}

std::string OldNode::like_input(const std::vector<double>& values, const Ints& sizes) {
  if (const DType dtype = scope_[input(0)].dtype; is_float(dtype))
    return constant(Tensor::of(dtype, sizes, values));
  needed_opset_ = kCastLikeOpset;
  return add("CastLike", {constant(Tensor::of(DType::float32, sizes, values)), input(0)});
}

void OldNode::become(const std::string& op, const Inputs& inputs) {
  node_.set_op_type(op);
  node_.mutable_input()->Assign(inputs.begin(), inputs.end());
}

void OldNode::reshape_output(const std::string& shape) {
  if (node_.output().empty()) fail("it has no output");
  onnx::NodeProto& reshape = *after_.Add();
  reshape.set_op_type("Reshape");
  reshape.add_output(node_.output(0));
  node_.set_output(0, fresh_name("flat"));
  reshape.add_input(node_.output(0));
  reshape.add_input(shape);
}

void OldNode::hand_over_last_output(const std::string& value) {
  onnx::NodeProto& copy = *after_.Add();
  copy.set_op_type("Identity");
  copy.add_input(value);
  copy.add_output(*node_.output().rbegin());
  node_.mutable_output()->RemoveLast();
}

}  // namespace solder::proto
