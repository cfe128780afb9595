// From a ModelProto to a Graph.
#include <absl/container/flat_hash_map.h>
#include <onnx/checker.h>

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "body_types.h"
#include "grad_op.h"
#include "proto.h"
#include "random_streams.h"
#include "size_proofs.h"
#include "state_file.h"
#include "symbol.h"

namespace solder::proto {
namespace {

/// The slot of each operand that a call passes, from the attribute that names them.
std::vector<size_t> take_slots(Attributes& attributes, const char* list,
                               const std::vector<std::string>& declared, size_t passed) {
  std::vector<size_t> slots;
  if (!attributes.has(list)) {
    for (size_t slot = 0; slot < passed; ++slot) slots.push_back(slot);
    return slots;
  }
  constexpr size_t kMostVariadic = 1 << 16;
  const size_t limit = declared.back().ends_with("...") ? kMostVariadic : declared.size();
  size_t slot = 0;
  for (const auto word : std::views::split(attributes.text(list), ',')) {
    const std::string_view name(word.begin(), word.end());
    while (slot < limit && operand_name(declared, slot) != name) ++slot;
    if (slot == limit) fail("it has no operand '{}'; was it written by a newer Solder?", name);
    slots.push_back(slot++);
  }
  if (slots.size() != passed) fail("attribute '{}' does not name {} operands", list, passed);
  attributes.erase(list);
  return slots;
}

template <class T>
std::vector<T> spread(const std::vector<T>& passed, const std::vector<size_t>& slots) {
  std::vector<T> placed(slots.empty() ? 0 : slots.back() + 1);
  for (size_t i = 0; i < slots.size(); ++i) placed[slots[i]] = passed[i];
  return placed;
}

std::optional<Tensor> constant_tensor(const onnx::NodeProto& node) {
  if (node.op_type() != "Constant" || !node.domain().empty()) return std::nullopt;
  if (node.attribute_size() != 1) fail("a Constant needs exactly one attribute");
  const std::optional<Attribute> attribute = read_attribute(node.attribute(0));
  if (!attribute) return std::nullopt;
  const auto& value = attribute->value;
  if (const auto* tensor = std::get_if<Tensor>(&value)) return *tensor;
  if (const auto* integers = std::get_if<Ints>(&value)) return Tensor::ints(*integers);
  if (const auto* real = std::get_if<float>(&value)) return Tensor::scalar(DType::float32, *real);
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return Tensor(DType::int64, {}, std::string(Tensor::ints({*integer}).bytes()));
  }
  if (const auto* reals = std::get_if<std::vector<float>>(&value)) {
    return Tensor::of(DType::float32, {std::ssize(*reals)}, {reals->begin(), reals->end()});
  }
  return std::nullopt;
}

/// A declared type, in which axes of one name are sizes of their own.
Type declared_type(const onnx::TypeProto& proto) {
  Type type = read_type(proto);
  if (!type.shape) return type;
  for (Dim& size : *type.shape) {
    if (!size.is_static()) size = Dim::Symbol::declared(size.name());
  }
  return type;
}

/// Clears the sizes that the subgraphs of `node` are annotated with, which libonnx would believe.
void forget_inner_sizes(onnx::NodeProto& node) {
  for_each_subgraph(node, [](onnx::GraphProto& graph) {
    for (auto* infos :
         {graph.mutable_input(), graph.mutable_output(), graph.mutable_value_info()}) {
      for (onnx::ValueInfoProto& info : *infos) {
        if (!info.type().tensor_type().has_shape()) continue;
        auto& shape = *info.mutable_type()->mutable_tensor_type()->mutable_shape();
        for (auto& dim : *shape.mutable_dim()) dim.Clear();
      }
    }
    for (onnx::NodeProto& inner : *graph.mutable_node()) forget_inner_sizes(inner);
  });
}

class Importer {
 public:
  Importer(onnx::ModelProto model, const Registry& registry, const Detached& weights)
      : model_(std::move(model)),
        proto_(*model_.mutable_graph()),
        weights_(weights),
        graph_(registry) {}

  Graph run() && {
    read_graph();
    read_state();
    prove_sizes(graph_);
    clear_what_is_read();
    graph_.header().carried = model_.SerializeAsString();
    if (has_bodies_) type_bodies(graph_);
    return std::move(graph_);
  }

 private:
  void read_graph() {
    read_header();
    values_.reserve(2 * static_cast<size_t>(proto_.node_size()) + proto_.initializer_size());
    for (const auto& info : proto_.value_info()) annotations_[info.name()] = &info;
    read_sources();
    reserve_streams();
    for (const auto& info : proto_.output()) declarations_[info.name()] = &info;
    // Each is freed once it is read, so that the graph takes its memory.
    for (onnx::NodeProto& node : *proto_.mutable_node()) read_node(std::exchange(node, {}));
    read_outputs();
  }

  void clear_what_is_read() {
    proto_.clear_node();
    proto_.clear_input();
    proto_.clear_output();
    proto_.clear_value_info();
  }

  void read_header() {
    std::unordered_map<std::string, int> opsets;
    for (auto& opset : *model_.mutable_opset_import()) {
      if (is_standard_domain(opset.domain())) opset.set_domain("");
      opsets[opset.domain()] = static_cast<int>(opset.version());
    }
    for_each_node(model_, [](onnx::NodeProto& node) {
      if (is_standard_domain(node.domain())) node.clear_domain();
    });
    if (opsets.contains(kDomain) && opsets[kDomain] != 1) {
      fail("it uses version {} of the domain '{}'; this Solder knows version 1", opsets[kDomain],
           kDomain);
    }
    checker_.set_ir_version(static_cast<int>(model_.ir_version()));
    checker_.set_opset_imports(std::move(opsets));
    checker_.set_schema_registry(&readable_schemas());
    if (const int opset = standard_opset(model_)) graph_.header().opset = opset;
    graph_.header().name = proto_.name();

    for (auto& training : *model_.mutable_training_info()) {
      if (training.has_algorithm()) trained_.merge(free_names(*training.mutable_algorithm()));
      for (const auto* bindings :
           {&training.initialization_binding(), &training.update_binding()}) {
        for (const auto& binding : *bindings) trained_.insert({binding.key(), binding.value()});
      }
    }
  }

  void read_sources() {
    for (const auto& input : proto_.input()) {
      if (!input.has_type() && !is_body_) fail("input '{}' has no type", input.name());
      Type type = declared_type(input.type());
      if (is_body_) type.shape.reset();  // What the node passes decides that.
      Value* value = define(input.name(), graph_.add_input(input.name(), std::move(type)));
      graph_.set_carried(value, {input.SerializeAsString()});
    }
    google::protobuf::RepeatedPtrField<onnx::TensorProto> kept;
    for (onnx::TensorProto& tensor : *proto_.mutable_initializer()) {
      if (is_plain(tensor) && !trained_.contains(tensor.name())) {
        read_initializer(tensor);
      } else {
        declare_opaque(tensor, tensor.dims());
        kept.Add(std::move(tensor));
      }
    }
    proto_.mutable_initializer()->Swap(&kept);
    for (const auto& sparse : proto_.sparse_initializer())
      declare_opaque(sparse.values(), sparse.dims());
  }

  void read_initializer(onnx::TensorProto& proto) {
    const std::string name = proto.name();
    const auto detached = weights_.find(name);
    if (detached != weights_.end()) {
      proto.clear_dims();
      proto.clear_data_type();
    }
    Tensor tensor = detached != weights_.end() ? detached->second : take_tensor(proto);
    proto.clear_name();
    Value* value = values_.contains(name) ? values_[name] : nullptr;
    if (value && !value->stored()) {
      graph_.store(value, std::move(tensor));
    } else {
      value = define(name, graph_.add_initializer(name, std::move(tensor)));
      if (const auto found = annotations_.find(name);
          found != annotations_.end() && found->second->metadata_props_size() > 0) {
        onnx::ValueInfoProto info = *found->second;
        info.clear_type();
        graph_.set_carried(value, {info.SerializeAsString()});
      }
    }
    graph_.set_carried(value, {value->carried().value_info, proto.SerializeAsString()});
  }

  void declare_opaque(const onnx::TensorProto& tensor,
                      const google::protobuf::RepeatedField<int64_t>& dims) {
    if (values_.contains(tensor.name()) && values_[tensor.name()]->origin() == Origin::input)
      return;
    const Ints sizes(dims.begin(), dims.end());
    element_count(sizes);
    const Type type{static_cast<DType>(tensor.data_type()), to_shape(sizes)};
    define(tensor.name(), graph_.add_opaque(tensor.name(), type));
  }

  void reserve_streams() {
    for (const auto& node : proto_.node()) {
      for (const auto& attribute : node.attribute()) {
        if (attribute.name().starts_with("seed")) graph_.reserve_stream(attribute.i());
      }
    }
  }

  void read_node(onnx::NodeProto node) {
    if (node.name().empty() && node.output().empty())
      fail("a {} node has no output", node.op_type());
    try {
      check(node);
    } catch (const std::exception& error) {
      fail("{} node '{}': {}", node.op_type(), node.name().empty() ? node.output(0) : node.name(),
           one_line(error.what()));
    }
    std::vector<std::string> names(node.output().begin(), node.output().end());
    const std::optional<Tensor> constant = constant_tensor(node);
    const Values outputs = constant ? Values{graph_.add_literal(*constant)} : add_node(node, names);
    for (size_t slot = 0; slot < outputs.size(); ++slot) {
      if (!outputs[slot]) continue;
      graph_.rename(define(names[slot], outputs[slot]), names[slot]);
      const auto annotation = annotations_.find(names[slot]);
      if (annotation != annotations_.end() && !constant) {
        graph_.set_carried(outputs[slot], {annotation->second->SerializeAsString()});
      }
      if (!constant) complete_type(outputs[slot]);
    }
  }

  void check(onnx::NodeProto& node) const {
    for (const std::string& name : node.input()) {
      if (!name.empty() && !values_.contains(name)) fail("its input '{}' is not defined", name);
    }
    if (!checker_.get_opset_imports().contains(node.domain())) {
      fail("the model imports no opset for its domain '{}'", node.domain());
    }
    if (!schema_of(node)) return;
    onnx::checker::LexicalScopeContext scope;
    for_each_subgraph(node, [&](onnx::GraphProto& graph) {
      for_each_name(graph, [&](const std::string& name, bool /*defines*/) {
        if (values_.contains(name)) scope.add(name);
      });
    });
    onnx::checker::check_node(node, checker_, scope);
  }

  const onnx::OpSchema* schema_of(const onnx::NodeProto& node) const {
    const auto opset = checker_.get_opset_imports().find(node.domain());
    if (opset == checker_.get_opset_imports().end()) return nullptr;
    return onnx::OpSchemaRegistry::Schema(node.op_type(), opset->second, node.domain());
  }

  const OpDef* definition_of(const onnx::NodeProto& node) const {
    const std::string& op = node.op_type();
    if (node.domain() == kDomain) return graph_.registry().find<OpDef>(op.substr(0, op.find('_')));
    // A runtime's op that shares its name with a standard one is registered with its domain.
    const auto* def = graph_.registry().find<OpDef>(node.domain() + "." + op);
    if (!def) def = graph_.registry().find<OpDef>(op);
    return def && def->domain == node.domain() && def->since <= graph_.header().opset ? def
                                                                                      : nullptr;
  }

  /// Rearranges `names` to match the slots of the outputs that it returns.
  Values add_node(const onnx::NodeProto& node, std::vector<std::string>& names) {
    NodeSpec spec{.op = node.op_type(), .name = node.name()};
    for (const std::string& name : node.input()) {
      spec.inputs.push_back(name.empty() ? nullptr : values_.at(name));
    }
    const OpDef* def = definition_of(node);
    for (const auto& attribute : node.attribute()) {
      if (std::optional<Attribute> value = read_attribute(attribute)) {
        spec.attributes.set(attribute.name(), *std::move(value));
      } else {
        def = nullptr;
      }
    }
    if (def && node.domain() == kDomain) {
      spec.inputs = spread(
          spec.inputs, take_slots(spec.attributes, kInputNames, def->inputs, spec.inputs.size()));
      names = spread(names, take_slots(spec.attributes, kOutputNames, def->outputs, names.size()));
    }
    spec.outputs.clear();
    for (const std::string& name : names) spec.outputs.push_back(!name.empty());
    const Typing typing = typing_for(spec.inputs);
    if (def && !def->domain.empty() && !understands(*def, spec, typing)) def = nullptr;
    onnx::NodeProto rest = node;
    rest.clear_input();
    rest.clear_output();
    rest.clear_name();
    rest.clear_op_type();
    if (!def) return add_foreign_node(node, rest, std::move(spec));

    rest.clear_domain();
    rest.clear_attribute();
    spec.op = def->name;
    spec.carried = rest.SerializeAsString();
    to_one_spelling(spec, graph_);
    random_streams_.assign(spec, names);
    if (spec.name.empty() && !names.empty()) {
      // Errors name a node by its output, which the node does not know yet.
      spec.name = names[0];
      Node* added = graph_.add_node(std::move(spec), typing);
      graph_.rename(added, "");
      return added->outputs();
    }
    return graph_.add_node(std::move(spec), typing)->outputs();
  }

  /// A body learns the shapes of its inputs once the whole model is read.
  Typing typing_for(const Values& operands) const {
    const auto has_no_shape = [](const Value* x) { return x && !x->type().shape; };
    return is_body_ && std::ranges::any_of(operands, has_no_shape) ? Typing::later : Typing::now;
  }

  static bool understands(const OpDef& def, NodeSpec spec, Typing typing) {
    for (const auto& [name, value] : def.defaults) {
      if (!spec.attributes.has(name)) spec.attributes.set(name, value);
    }
    try {
      infer_call(def, {spec.inputs, spec.attributes, spec.outputs.size()}, typing);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  Values add_foreign_node(onnx::NodeProto node, onnx::NodeProto& rest, NodeSpec spec) {
    Names captures;
    for_each_subgraph(rest, [&](onnx::GraphProto& graph) { captures.merge(free_names(graph)); });
    for (const std::string& name : captures) {
      if (!values_.contains(name))
        fail("a subgraph of {} reads '{}', which is not defined", spec.op, name);
      spec.inputs.push_back(values_[name]);
    }
    std::vector<Body> bodies = take_bodies(spec.op, rest);
    spec.carried = rest.SerializeAsString();
    if (!foreign_types_) foreign_types_.emplace(model_);
    forget_inner_sizes(node);
    const std::vector<Type> types = foreign_types_->infer(node, spec.inputs);
    const Node* added = graph_.add_foreign_node(
        std::move(spec), {node.domain(), {captures.begin(), captures.end()}, std::move(bodies)});
    for (Value* output : added->outputs()) {
      if (output) graph_.set_type(output, types[output->slot()]);
    }
    return added->outputs();
  }

  /// Leaves only what a `Graph` does not hold of each. Takes none unless all can be read.
  std::vector<Body> take_bodies(const std::string& op, onnx::NodeProto& node) {
    if (!node.domain().empty() || (op != "If" && op != "Loop" && op != "Scan")) return {};
    std::vector<Body> bodies;
    std::vector<onnx::GraphProto> rests;
    try {
      for (const auto& attribute : node.attribute()) {
        if (attribute.has_g()) bodies.push_back(read_body(attribute, rests.emplace_back()));
      }
    } catch (const Error&) {
      return {};
    }
    auto rest = rests.begin();
    for_each_subgraph(node, [&](onnx::GraphProto& graph) { graph = std::move(*rest++); });
    has_bodies_ = true;
    return bodies;
  }

  Body read_body(const onnx::AttributeProto& attribute, onnx::GraphProto& rest) {
    onnx::ModelProto model;
    model.set_ir_version(model_.ir_version());
    *model.mutable_opset_import() = model_.opset_import();
    onnx::GraphProto& proto = *model.mutable_graph() = attribute.g();
    Body body{.attribute = attribute.name(), .own_inputs = static_cast<size_t>(proto.input_size())};
    for (const std::string& name : free_names(proto)) {
      onnx::ValueInfoProto& input = *proto.add_input();
      input.set_name(name);
      put_type(body.captures[name].type = {values_.at(name)->dtype()}, *input.mutable_type());
    }
    // Each body would otherwise count its streams from the start.
    for_each_node(model, [&](onnx::NodeProto& node) {
      if (node.op_type() == "Dropout" && node.domain().empty() && node.input_size() > 2 &&
          std::ranges::count(node.attribute(), "seed", &onnx::AttributeProto::name) == 0)
        put_attribute("seed", graph_.new_stream(), node);
    });
    const Detached none;
    Importer inner(std::move(model), graph_.registry(), none);
    inner.is_body_ = true;
    inner.read_graph();
    inner.clear_what_is_read();
    if (inner.proto_.initializer_size() + inner.proto_.sparse_initializer_size() > 0)
      fail("it has tensors that Solder only carries");
    rest = std::move(inner.proto_);
    body.graph = std::make_shared<const Graph>(std::move(inner.graph_));
    return body;
  }

  /// Takes the element type and rank, where inference leaves them open, from the exporter's
  /// annotation. Its sizes may hold only for the inputs that were traced.
  void complete_type(Value* value) {
    Type type = value->type();
    const auto& source = annotations_.contains(value->name()) ? annotations_ : declarations_;
    const auto annotation = source.find(value->name());
    if (annotation == source.end() || (type.dtype != DType::undefined && type.shape)) return;
    Type hint = read_type(annotation->second->type());
    if (hint.shape) {
      for (Dim& size : *hint.shape) size = Dim::Symbol::declared(size.name());
    }
    if (type.dtype == DType::undefined) type.dtype = hint.dtype;
    if (!type.shape) type.shape = hint.shape;
    graph_.set_type(value, std::move(type));
  }

  void read_outputs() {
    if (proto_.output().empty()) fail("its graph has no outputs");
    for (const auto& output : proto_.output()) {
      if (!values_.contains(output.name())) fail("output '{}' is not defined", output.name());
      graph_.add_output({output.name(), values_[output.name()], output.SerializeAsString()});
    }
    for (const std::string& name : trained_) {
      if (values_.contains(name)) graph_.add_output({name, values_[name], "", false});
    }
  }

  void read_state() {
    auto& entries = *model_.mutable_metadata_props();
    const auto table = std::ranges::find(entries, kStateKey, &onnx::StringStringEntryProto::key);
    const bool has_table = table != entries.end();
    graph_.header().state = has_table ? parse_state(table->value()) : migrated_state(graph_);
    if (has_table) entries.erase(table);
  }

  Value* define(const std::string& name, Value* value) {
    if (name.empty()) fail("a value has no name");
    if (!values_.emplace(name, value).second) fail("'{}' is defined twice", name);
    return value;
  }

  onnx::ModelProto model_;
  onnx::GraphProto& proto_;
  const Detached& weights_;
  Graph graph_;
  onnx::checker::CheckerContext checker_;
  absl::flat_hash_map<std::string, Value*> values_;
  absl::flat_hash_map<std::string, const onnx::ValueInfoProto*> annotations_, declarations_;
  std::optional<ForeignTypes> foreign_types_;
  RandomStreams random_streams_;
  bool is_body_ = false, has_bodies_ = false;
  Names trained_;  // What the model's own training_info reads or updates.
};

}  // namespace

Graph import_model(onnx::ModelProto model, const Registry& registry, const Detached& weights) {
  if (!model.has_graph() || model.ir_version() <= 0)
    fail("it is not an ONNX model: it has no graph");
  if (model.opset_import().empty()) fail("it imports no opset; is it truncated?");
  const PlainNumbers numbers;
  check_nesting(model);
  sort_nodes(model);
  const int opset = standard_opset(model);
  accept_opset(model);
  Graph graph = Importer(std::move(model), registry, weights).run();
  graph.header().loaded_opset = opset;
  return graph;
}

}  // namespace solder::proto
