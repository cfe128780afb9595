#include "solder/ir/bodies.h"

#include <onnx/defs/schema.h>

#include <algorithm>

#include "body_copies.h"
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

using FunctionKey = std::tuple<std::string, std::string, std::string>;

FunctionKey key_of(const onnx::NodeProto& call) {
  return {call.domain(), call.op_type(), call.overload()};
}
FunctionKey key_of_function(const onnx::FunctionProto& function) {
  return {function.domain(), function.name(), function.overload()};
}

/// In the other domains, a function is only the fallback for an op that a runtime may have.
bool may_be_local(const std::string& domain) {
  return !domain.empty() && domain != kDomain && !domain.starts_with("ai.onnx") &&
         !domain.starts_with("com.microsoft");
}

std::vector<onnx::TypeProto> types_of_call(const Node& node, const std::vector<Type>& arguments) {
  std::vector<onnx::TypeProto> types(node.inputs().size());
  for (size_t i = 0, next = 0; i < types.size(); ++i) {
    if (node.input(i)) put_type(arguments.at(next++), types[i]);
  }
  return types;
}

/// It has the op's default attributes as its own.
std::optional<onnx::FunctionProto> standard_function(const onnx::NodeProto& call, int opset,
                                                     const std::vector<onnx::TypeProto>& types) {
  // These two gained their bodies, and nothing else that matters, in opset 16.
  if (call.op_type() == "LeakyRelu" || call.op_type() == "PRelu") opset = std::max(opset, 16);
  const onnx::OpSchema* schema = readable_schemas().GetSchema(call.op_type(), opset, call.domain());
  if (!schema || !call.domain().empty()) return std::nullopt;
  onnx::FunctionProto function;
  try {
    if (schema->HasFunction()) {
      // A body may be written in a later opset than the op is of.
      function = *schema->GetFunction(schema->function_opset_versions().back());
    } else if (!schema->HasContextDependentFunction() ||
               !schema->BuildContextDependentFunction(
                   onnx::FunctionBodyBuildContextImpl(call, types), function,
                   schema->context_dependent_function_opset_versions().back())) {
      return std::nullopt;
    }
  } catch (const std::exception& error) {
    fail("{}", one_line(error.what()));
  }
  for (const auto& [name, attribute] : schema->attributes()) {
    if (attribute.default_value.has_type())
      (*function.add_attribute_proto() = attribute.default_value).set_name(name);
  }
  return function;
}

/// `function` as `node` calls it, in the place of the graph of `model`.
Graph instantiate(onnx::ModelProto model, onnx::FunctionProto function, const Node& node,
                  const std::vector<Type>& arguments, const Registry& registry) {
  const onnx::NodeProto call = call_of(node);
  if (call.input_size() > function.input_size() || call.output_size() > function.output_size())
    fail("it has more operands than its function");
  AttributeMap attributes;
  for (const auto* given : {&call.attribute(), &function.attribute_proto()}) {
    for (const auto& attribute : *given) attributes.try_emplace(attribute.name(), attribute);
  }
  model.clear_training_info();
  model.clear_graph();
  onnx::GraphProto& graph = *model.mutable_graph();
  graph.set_name(node.op());
  Names absent;
  size_t next = 0;
  for (int i = 0; i < function.input_size(); ++i) {
    if (node.input(i)) {
      add_input(graph, function.input(i), arguments.at(next++));
    } else {
      absent.insert(function.input(i));
    }
  }
  for (int i = 0; i < function.output_size(); ++i) {
    if (node.output(i)) graph.add_output()->set_name(function.output(i));
  }
  graph.mutable_node()->Swap(function.mutable_node());
  bind_call(*graph.mutable_node(), attributes, absent);
  return import_model(std::move(model), registry);
}

/// With the inputs that `subgraph_of` promises.
Graph with_all_captures(const Graph& owner, const Node& node, const Body& body) {
  Graph graph(owner.registry());
  graph.header().opset = owner.header().opset;
  graph.header().carried = owner.header().carried;
  Copies copies = own_inputs_in(graph, body);
  std::map<std::string_view, Value*> captures;
  // A name that only a sibling subgraph captures may mean something else in this one.
  for (const std::string& name : node.foreign().captures) {
    captures[name] = graph.add_input(body.captures.contains(name) ? name : "unread " + name,
                                     node.captured(name)->type());
  }
  for (const Value* source : body.graph->sources()) {
    if (body.is_capture(*source)) copies[source] = captures.at(source->name());
  }
  copy_whole(*body.graph, graph, copies);
  return graph;
}

}  // namespace

Graph subgraph_of(const Graph& owner, const Node& node, std::string_view attribute,
                  const std::vector<Type>& arguments) {
  const std::vector<Body>& bodies = node.foreign().bodies;
  if (const auto body = std::ranges::find(bodies, attribute, &Body::attribute);
      body != bodies.end()) {
    const size_t count = body->own_inputs + node.foreign().captures.size();
    if (count != arguments.size())
      fail("its subgraph takes {} inputs, not {}", count, arguments.size());
    return with_all_captures(owner, node, *body);
  }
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
  const onnx::NodeProto call = call_of(node);
  const auto local = std::ranges::find(model.functions(), key_of(call), &key_of_function);
  if (local != model.functions().end()) {
    onnx::FunctionProto function = *local;
    return instantiate(std::move(model), std::move(function), node, arguments, owner.registry());
  }
  std::optional<onnx::FunctionProto> function =
      standard_function(call, standard_opset(model), types_of_call(node, arguments));
  if (!function) return std::nullopt;
  model.clear_functions();
  if (!function->opset_import().empty()) *model.mutable_opset_import() = function->opset_import();
  return instantiate(std::move(model), *std::move(function), node, arguments, owner.registry());
}

struct LocalFunctions::Table {
  const Registry* registry = nullptr;
  onnx::ModelProto opsets;
  std::map<FunctionKey, onnx::FunctionProto> functions;
};

LocalFunctions::LocalFunctions(const Graph& owner) {
  auto table = std::make_shared<Table>();
  const auto may_be_call = [](const Node* node) { return may_be_local(node->foreign().domain); };
  if (std::ranges::any_of(all_nodes(owner), may_be_call)) {
    auto model = parsed<onnx::ModelProto>(owner.header().carried);
    table->registry = &owner.registry();
    table->opsets.set_ir_version(model.ir_version());
    *table->opsets.mutable_opset_import() = model.opset_import();
    for (onnx::FunctionProto& function : *model.mutable_functions()) {
      const FunctionKey key = key_of_function(function);
      if (may_be_local(function.domain())) table->functions[key] = std::move(function);
    }
  }
  table_ = std::move(table);
}

bool LocalFunctions::has(const Node& node) const {
  return may_be_local(node.foreign().domain) && node.foreign().captures.empty() &&
         table_->functions.contains(key_of(call_of(node)));
}

Graph LocalFunctions::body_of(const Node& call) const {
  std::vector<Type> arguments;
  for (const Value* input : call.inputs()) {
    if (input) arguments.push_back(input->type());
  }
  return instantiate(table_->opsets, table_->functions.at(key_of(call_of(call))), call, arguments,
                     *table_->registry);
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
