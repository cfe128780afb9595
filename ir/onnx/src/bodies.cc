#include "solder/ir/bodies.h"

#include <onnx/defs/schema.h>

#include <algorithm>

#include "proto.h"
#include "solder/ir/io.h"
#include "solder/ir/text.h"

namespace solder {
namespace {

using namespace proto;
using AttributeMap = std::map<std::string, onnx::AttributeProto>;

void add_input(onnx::GraphProto& graph, const std::string& name, const Type& type) {
  onnx::ValueInfoProto& input = *graph.add_input();
  input.set_name(name);
  put_type({type.dtype}, *input.mutable_type());
}

/// Gives each reference its attribute, and takes out the inputs that the call does not pass.
void bind_call(NodeList& nodes, const AttributeMap& given, const Names& absent) {
  for (onnx::NodeProto& node : nodes) {
    for (std::string& name : *node.mutable_input()) {
      if (absent.contains(name)) name.clear();
    }
    for_each_subgraph(
        node, [&](onnx::GraphProto& graph) { bind_call(*graph.mutable_node(), given, absent); });
    google::protobuf::RepeatedPtrField<onnx::AttributeProto> bound;
    for (const auto& attribute : node.attribute()) {
      const auto found = given.find(attribute.ref_attr_name());
      if (attribute.ref_attr_name().empty()) *bound.Add() = attribute;
      if (found != given.end()) (*bound.Add() = found->second).set_name(attribute.name());
    }
    node.mutable_attribute()->Swap(&bound);
  }
}

/// Adds the op's default attributes to `attributes`.
std::optional<onnx::FunctionProto> standard_function(const onnx::NodeProto& call, int opset,
                                                     const std::vector<onnx::TypeProto>& types,
                                                     AttributeMap& attributes) {
  // These two gained their bodies, and nothing else that matters, in opset 16.
  if (call.op_type() == "LeakyRelu" || call.op_type() == "PRelu") opset = std::max(opset, 16);
  const onnx::OpSchema* schema = readable_schemas().GetSchema(call.op_type(), opset, call.domain());
  if (!schema || !call.domain().empty()) return std::nullopt;
  for (const auto& [name, attribute] : schema->attributes()) {
    if (attribute.default_value.has_type()) attributes.try_emplace(name, attribute.default_value);
  }
  // A body may be written in a later opset than the op is of.
  if (schema->HasFunction()) return *schema->GetFunction(schema->function_opset_versions().back());
  if (!schema->HasContextDependentFunction()) return std::nullopt;
  onnx::FunctionProto function;
  const int version = schema->context_dependent_function_opset_versions().back();
  try {
    if (schema->BuildContextDependentFunction(onnx::FunctionBodyBuildContextImpl(call, types),
                                              function, version))
      return function;
  } catch (const std::exception& error) {
    fail("{}", one_line(error.what()));
  }
  return std::nullopt;
}

}  // namespace

Graph subgraph_of(const Graph& owner, const Node& node, std::string_view attribute,
                  const std::vector<Type>& arguments) {
  const auto call = parsed<onnx::NodeProto>(node.spec().carried);
  const auto found = std::ranges::find(call.attribute(), attribute, &onnx::AttributeProto::name);
  if (found == call.attribute().end() || !found->has_g())
    fail("it has no subgraph '{}'", attribute);
  auto model = parsed<onnx::ModelProto>(owner.header().carried);
  model.clear_training_info();
  onnx::GraphProto& graph = *model.mutable_graph() = found->g();
  const Names read = free_names(graph);
  std::vector<std::string> names;
  for (const auto& input : graph.input()) names.push_back(input.name());
  // A name that only a sibling subgraph captures may mean something else in this one.
  for (const std::string& name : node.foreign().captures)
    names.push_back(read.contains(name) ? name : "unread " + name);
  if (names.size() != arguments.size())
    fail("its subgraph takes {} inputs, not {}", names.size(), arguments.size());
  graph.clear_input();
  for (size_t i = 0; i < names.size(); ++i) add_input(graph, names[i], arguments[i]);
  return import_model(std::move(model), owner.registry());
}

std::optional<Graph> function_body(const Graph& owner, const Node& node,
                                   const std::vector<Type>& arguments) {
  const PlainNumbers numbers;
  auto model = parsed<onnx::ModelProto>(owner.header().carried);
  auto call = parsed<onnx::NodeProto>(node.spec().carried);
  call.set_op_type(node.op());
  std::vector<onnx::TypeProto> types(node.inputs().size());
  for (size_t i = 0, next = 0; i < types.size(); ++i) {
    call.add_input(node.input(i) ? str("x{}", i) : "");
    if (node.input(i)) put_type(arguments.at(next++), types[i]);
  }
  for (const Value* output : node.outputs())
    call.add_output(output ? str("y{}", output->slot()) : "");

  AttributeMap attributes;
  for (const auto& attribute : call.attribute()) attributes[attribute.name()] = attribute;
  const auto local = std::ranges::find_if(model.functions(), [&](const auto& f) {
    return f.name() == call.op_type() && f.domain() == call.domain() &&
           f.overload() == call.overload();
  });
  const bool is_local = local != model.functions().end();
  std::optional<onnx::FunctionProto> function =
      is_local ? *local : standard_function(call, standard_opset(model), types, attributes);
  if (!function) return std::nullopt;
  if (call.input_size() > function->input_size() || call.output_size() > function->output_size())
    fail("it has more operands than its function");
  for (const auto& attribute : function->attribute_proto())
    attributes.try_emplace(attribute.name(), attribute);

  model.clear_training_info();
  model.clear_graph();
  if (!is_local) {
    model.clear_functions();
    if (!function->opset_import().empty()) *model.mutable_opset_import() = function->opset_import();
  }
  onnx::GraphProto& graph = *model.mutable_graph();
  graph.set_name(node.op());
  Names absent;
  for (int i = 0; i < function->input_size(); ++i) {
    if (node.input(i)) {
      add_input(graph, function->input(i), read_type(types[i]));
    } else {
      absent.insert(function->input(i));
    }
  }
  for (int i = 0; i < function->output_size(); ++i) {
    if (node.output(i)) graph.add_output()->set_name(function->output(i));
  }
  graph.mutable_node()->Swap(function->mutable_node());
  bind_call(*graph.mutable_node(), attributes, absent);
  return import_model(std::move(model), owner.registry());
}

std::vector<Graph> parse_functions(std::string_view text, const Registry& registry) {
  // On the same line, so that errors have the file's line numbers.
  onnx::ModelProto file =
      parse_text(str(R"(<ir_version: 10, opset_import: ["" : {}]> g () => () {{}} {})",
                     newest_opset(), decode_text(text)));
  std::vector<Graph> graphs;
  for (onnx::FunctionProto& function : *file.mutable_functions()) {
    onnx::ModelProto model;
    model.set_ir_version(file.ir_version());
    *model.mutable_opset_import() = function.opset_import();
    if (standard_opset(model) == 0) *model.add_opset_import() = file.opset_import(0);
    onnx::GraphProto& graph = *model.mutable_graph();
    graph.set_name(function.name());
    for (const std::string& name : function.input()) add_input(graph, name, {});
    for (const std::string& name : function.output()) graph.add_output()->set_name(name);
    graph.mutable_node()->Swap(function.mutable_node());
    for (const auto& node : graph.node()) {
      if (std::ranges::count(model.opset_import(), node.domain(),
                             &onnx::OperatorSetIdProto::domain) > 0)
        continue;
      auto& opset = *model.add_opset_import();
      opset.set_domain(node.domain());
      opset.set_version(1);
    }
    try {
      if (function.attribute_size() + function.attribute_proto_size() > 0)
        fail("it has attributes of its own, which is not supported");
      graphs.push_back(import_model(std::move(model), registry));
    } catch (const Error& error) {
      fail("function {}: {}", function.name(), error.what());
    }
  }
  return graphs;
}

bool is_same_op(const std::string& op, int opset, int other_opset) {
  const PlainNumbers numbers;
  const onnx::OpSchema* first = onnx::OpSchemaRegistry::Schema(op, opset, "");
  return first && first == onnx::OpSchemaRegistry::Schema(op, other_opset, "");
}

}  // namespace solder
