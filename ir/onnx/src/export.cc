// From a Graph to a ModelProto.
#include <absl/container/flat_hash_set.h>
#include <absl/container/node_hash_map.h>

#include <algorithm>
#include <map>
#include <unordered_map>

#include "grad_op.h"
#include "proto.h"
#include "scans.h"
#include "state_file.h"

namespace solder::proto {
namespace {

template <class Owner>
void import_opset(Owner& owner, const std::string& domain, int version) {
  for (const auto& opset : owner.opset_import()) {
    if (opset.domain() == domain) return;
  }
  auto& opset = *owner.add_opset_import();
  opset.set_domain(domain);
  opset.set_version(version);
}

/// Whether it is kept out of the model's proto. Shape inference must be able to read small tensors,
/// and any list of sizes, such as a Split's.
bool is_detached(const Tensor& tensor) {
  constexpr size_t kSmallestDetached = 1024;
  constexpr size_t kLargestSizeList = 1 << 20;
  const bool may_be_sizes = (tensor.dtype() == DType::int64 || tensor.dtype() == DType::int32) &&
                            tensor.sizes().size() == 1 && tensor.byte_size() <= kLargestSizeList;
  return tensor.byte_size() >= kSmallestDetached && !may_be_sizes;
}

/// Corrects what an annotation says against the type of `value`. A static size that nothing bears
/// out goes too, unless only carried nodes read the value: a checker or a runtime would infer from
/// it, through rewritten nodes, more than it could before.
void correct_annotation(onnx::ValueInfoProto& info, const Value& value, bool keeps_sizes = false) {
  const Type& type = value.type();
  if (!info.type().tensor_type().has_shape()) return;
  auto& shape = *info.mutable_type()->mutable_tensor_type()->mutable_shape();
  if (type.shape && type.rank() != shape.dim_size()) {
    shape.Clear();
    put_type(type, *info.mutable_type());
  }
  const bool is_read =
      std::ranges::any_of(value.uses(), [](const Use& use) { return use.node && use.node->def(); });
  for (int axis = 0; axis < shape.dim_size(); ++axis) {
    auto& said = *shape.mutable_dim(axis);
    const Dim size = type.shape ? type.dim(axis) : Dim::unknown();
    if (!said.has_dim_value()) continue;
    if (size.is_static()) {
      said.set_dim_value(size.value());
    } else if (is_read && !keeps_sizes) {
      said.clear_dim_value();
    }
  }
}

/// The functions of domain `solder`: one for each distinct body.
class Functions {
 public:
  Functions(const Graph& graph, onnx::ModelProto& model) : graph_(graph), model_(model) {}

  /// Drops the functions of the loaded file, unless a carried node still calls them.
  void drop_unused() {
    Names called;
    for_each_node(model_, [&](onnx::NodeProto& node) {
      if (node.domain() == kDomain) called.insert(node.op_type());
    });
    auto& functions = *model_.mutable_functions();
    const auto unused = [&](const auto& f) {
      return f.domain() == kDomain && !called.contains(f.name());
    };
    functions.erase(std::remove_if(functions.begin(), functions.end(), unused), functions.end());
    taken_ = std::move(called);
  }

  /// Makes `call` a call of the function for `node`.
  void bind(const Node& node, onnx::NodeProto& call);

 private:
  struct Bound {
    const Node* node = nullptr;
    std::string function;
  };

  std::string function_for(const Node& node, const onnx::NodeProto& call);

  const Graph& graph_;
  onnx::ModelProto& model_;
  std::map<std::string, std::string> names_;     // By serialized body.
  std::unordered_map<std::string, Bound> last_;  // By op, attributes and the text of the types.
  Names taken_;
};

void declare(onnx::ValueInfoProto& info, const std::string& name, const Type& type,
             const std::string& carried) {
  info = parsed<onnx::ValueInfoProto>(carried);
  info.set_name(name);
  if (!info.has_type() && type.dtype != DType::undefined) put_type(type, *info.mutable_type());
}

/// Writes the nodes of one graph: the main graph, a subgraph, or a function's body.
class NodeWriter {
 public:
  using Calls = std::vector<std::pair<const Node*, onnx::NodeProto*>>;

  /// With no `initializers`, constants are written as nodes.
  NodeWriter(const Graph& graph, int opset, NodeList& nodes, onnx::GraphProto* initializers,
             Detached* weights = nullptr)
      : graph_(graph),
        order_(graph.nodes()),
        opset_(opset),
        nodes_(nodes),
        main_(initializers),
        weights_(weights) {
    assign_names();
  }

  /// Returns the nodes that the opset lacks, each with its unfinished call.
  Calls write() {
    for (const Value* input : graph_.inputs()) define(input);
    for (const Node* node : order_) {
      if (node->is("Recurrence") && !main_) {
        write_loop(*node);
        continue;
      }
      onnx::NodeProto& proto = write_node(*node);
      if (node->def() && node->def()->since > opset_) root_->calls_.emplace_back(node, &proto);
    }
    Names written;
    for (const auto& output : graph_.outputs()) {
      const std::string& title = unhidden(output.name);
      if (names_[output.value] == title || !written.insert(title).second) continue;
      const std::string& name = define(output.value);
      onnx::NodeProto& copy = *nodes_.Add();
      copy.set_op_type("Identity");
      copy.add_input(name);
      copy.add_output(title);
    }
    // After the copies, which are ordinary nodes once loaded, so that saving again keeps the order.
    for (const auto& output : graph_.outputs()) define(output.value);
    for (const Value* source : graph_.sources()) {
      if (source->origin() == Origin::initializer && source->uses().empty()) define(source);
    }
    return std::move(calls_);
  }

 private:
  NodeWriter(NodeWriter& outer, const Node& holder, const Body& body, onnx::GraphProto& proto)
      : graph_(*body.graph),
        order_(graph_.nodes()),
        opset_(outer.opset_),
        nodes_(*proto.mutable_node()),
        main_(&proto),
        weights_(nullptr),
        outer_(&outer),
        root_(outer.root_) {
    for (const Value* output : holder.outputs()) {
      if (output) results_.insert(outer.names_[output]);
    }
    for (const Value* source : graph_.sources()) {
      if (body.is_capture(*source)) {
        defined_.insert(names_[source] = outer.define(holder.captured(source->name())));
      } else if (root_->takes_over(*source)) {
        const std::string name =
            root_->fresh_name(source->name().empty() ? "constant" : source->name());
        defined_.insert(names_[source] = name);
        root_->write_source(*source, name);
      }
    }
    assign_names();
    root_->inner_names_.insert(taken_.begin(), taken_.end());
  }

  /// Only the main graph's tensors go to a data file.
  bool takes_over(const Value& inner) const {
    return weights_ && graph_.header().external_data && inner.origin() == Origin::initializer &&
           is_detached(*inner.stored());
  }

  void write_body(const Node& holder, const Body& body, onnx::GraphProto& proto) {
    NodeWriter inner(*this, holder, body, proto);
    inner.write();
    for (const Value* input : std::span(body.graph->inputs()).first(body.own_inputs)) {
      auto& info = *proto.add_input() = parsed<onnx::ValueInfoProto>(input->carried().value_info);
      info.set_name(inner.names_[input]);
    }
    for (const auto& output : body.graph->outputs()) {
      onnx::ValueInfoProto& info = *proto.add_output();
      declare(info, inner.unhidden(output.name), {output.value->dtype()}, output.carried);
      correct_annotation(info, *output.value, true);  // A loop with no trips goes by these sizes.
    }
  }

  /// Whether a graph around this one has the name.
  bool is_outer(const std::string& name) const {
    return outer_ &&
           ((outer_->taken_.contains(name) && !results_.contains(name)) || outer_->is_outer(name));
  }

  /// `name`, or what stands for it here if it would hide an outer value.
  const std::string& unhidden(std::string&&) = delete;
  const std::string& unhidden(const std::string& name) {
    if (!is_outer(name)) return name;
    const auto [alias, is_new] = aliases_.try_emplace(name);
    if (is_new) taken_.erase(alias->second = fresh_name(name));
    return alias->second;
  }

  void assign_names() {
    Values values = graph_.sources();
    const size_t expected = values.size() + 2 * order_.size();
    names_.reserve(expected);
    taken_.reserve(expected);
    defined_.reserve(expected);
    for (const Value* value : values) {
      const bool is_fixed = value->origin() == Origin::input || value->origin() == Origin::opaque;
      if (is_fixed && !names_.contains(value))
        taken_.insert(names_[value] = unhidden(value->name()));
    }
    for (const bool same_name : {true, false}) {
      for (const auto& output : graph_.outputs()) {
        if ((output.value->name() == output.name) != same_name) continue;
        const std::string& name = unhidden(output.name);
        if (taken_.insert(name).second) names_.try_emplace(output.value, name);
      }
    }
    for (const Node* node : order_) {
      std::ranges::copy_if(node->outputs(), std::back_inserter(values), std::identity());
    }
    for (const Value* value : values) {
      if (value->name().empty() || names_.contains(value)) continue;
      if (const std::string& name = unhidden(value->name()); taken_.insert(name).second)
        names_[value] = name;
    }
  }

  std::string fresh_name(const std::string& stem) {
    for (size_t& count = root_->counts_[stem];;) {
      std::string name = str("{}_{}", stem, count++);
      if (!root_->inner_names_.contains(name) && !is_outer(name) && !results_.contains(name) &&
          taken_.insert(name).second)
        return name;
    }
  }

  /// The name of `value`. On the first call for it, also writes its tensor and its annotation.
  const std::string& define(const Value* value) {
    std::string& name = names_[value];
    if (name.empty()) name = fresh_name(value->producer() ? value->producer()->op() : "constant");
    if (!defined_.insert(name).second) return name;

    if (value->stored()) {
      write_source(*value, name);
    } else if (main_ && value->producer() && !value->carried().value_info.empty()) {
      auto& info = *main_->add_value_info() =
          parsed<onnx::ValueInfoProto>(value->carried().value_info);
      info.set_name(name);
      correct_annotation(info, *value);
    }
    return name;
  }

  void write_source(const Value& value, const std::string& name) {
    const Tensor* tensor = value.stored();
    // Written as an initializer, such a literal would pass for a weight when loaded again.
    const bool like_weight = is_float(tensor->dtype()) && !tensor->sizes().empty();
    if (!main_ || (value.origin() == Origin::literal && like_weight)) {
      onnx::NodeProto& node = *nodes_.Add();
      node.set_op_type("Constant");
      node.add_output(name);
      put_attribute("value", *tensor, node);
    } else {
      auto& proto = *main_->add_initializer() = parsed<onnx::TensorProto>(value.carried().tensor);
      proto.set_name(name);
      const bool detaches = weights_ && is_detached(*tensor);
      if (detaches) (*weights_)[name] = *tensor;
      (detaches ? put_layout : put_tensor)(*tensor, proto);
      auto info = parsed<onnx::ValueInfoProto>(value.carried().value_info);
      if (value.origin() != Origin::input && info.metadata_props_size() > 0) {
        info.set_name(name);
        info.clear_type();
        put_type(value.type(), *info.mutable_type());
        *main_->add_value_info() = std::move(info);
      }
    }
  }

  onnx::NodeProto& write_node(const Node& node) {
    NodeSpec spec = node.spec();
    auto proto = parsed<onnx::NodeProto>(spec.carried);
    const bool is_call = node.def() && node.def()->since > opset_;
    if (node.def()) {
      to_opset_spelling(spec, opset_);
      if (!node.def()->domain.empty()) proto.set_domain(node.def()->domain);
      for (const auto& [name, value] : spec.attributes) {
        const Attribute* standard = node.def()->defaults.find(name);
        if (!standard || *standard != value) put_attribute(name, value, proto);
      }
    } else {
      if (spec.carried.empty()) {
        for (const auto& [name, value] : spec.attributes) put_attribute(name, value, proto);
        proto.set_domain(node.foreign().domain);
      }
      if (node.foreign().bodies.empty()) rename_in_subgraphs(node, proto);
      auto body = node.foreign().bodies.begin();
      for_each_subgraph(proto, [&](onnx::GraphProto& graph) {
        if (body != node.foreign().bodies.end()) write_body(node, *body++, graph);
      });
      spec.inputs.resize(spec.inputs.size() - node.foreign().captures.size());
    }
    proto.set_op_type(spec.op);
    if (main_ && !spec.name.empty()) {
      // ONNX Runtime refuses two nodes of one name.
      const bool is_new = node_names_.insert(spec.name).second;
      proto.set_name(is_new ? spec.name : fresh_name(spec.name));
    }
    // A function call passes exactly what its function declares: ONNX Runtime needs that.
    for (const Value* input : spec.inputs) {
      if (input || !is_call) proto.add_input(input ? define(input) : "");
    }
    for (const Value* output : node.outputs()) {
      if (output || !is_call) proto.add_output(output ? define(output) : "");
    }
    return *nodes_.Add() = std::move(proto);
  }

  void write_loop(const Node& node) {
    onnx::NodeProto scan;
    for (const Value* input : node.inputs()) scan.add_input(define(input));
    for (const Value* output : node.outputs()) scan.add_output(define(output));
    onnx::GraphProto body;
    const Graph& graph = *node.attributes().get<std::shared_ptr<const Graph>>("body");
    NodeWriter(graph, opset_, *body.mutable_node(), nullptr).write();
    spell_as_scan(node, std::move(body), scan);
    *nodes_.Add() = std::move(scan);
  }

  /// Follows the captured values to their present names, and keeps inner names from hiding them.
  void rename_in_subgraphs(const Node& node, onnx::NodeProto& proto) {
    const std::vector<std::string>& captures = node.foreign().captures;
    std::map<std::string, std::string> renamed;
    for (size_t i = 0; i < captures.size(); ++i) {
      renamed[captures[i]] = define(node.input(node.inputs().size() - captures.size() + i));
    }
    for (const Value* input : node.inputs()) {
      if (input) define(input);
    }
    std::vector<std::string*> mentions;
    Names inner;
    for_each_subgraph(proto, [&](onnx::GraphProto& graph) {
      for_each_name(graph, [&](std::string& name, bool defines) {
        mentions.push_back(&name);
        if (defines && !name.empty()) inner.insert(name);
      });
    });
    taken_.insert(inner.begin(), inner.end());
    if (outer_) root_->inner_names_.insert(inner.begin(), inner.end());
    for (const std::string& name : inner) {
      if ((defined_.contains(name) || is_outer(name)) && !renamed.contains(name))
        renamed[name] = fresh_name(name);
    }
    for (std::string* name : mentions) {
      if (const auto found = renamed.find(*name); found != renamed.end()) *name = found->second;
    }
  }

  const Graph& graph_;
  std::vector<Node*> order_;
  int opset_;
  NodeList& nodes_;
  onnx::GraphProto* main_;
  Detached* weights_;
  NodeWriter* outer_ = nullptr;
  NodeWriter* root_ = this;
  Names results_;  // Of the node that holds this graph. They are not defined yet.
  std::map<std::string, std::string> aliases_;
  Calls calls_;
  absl::flat_hash_set<std::string> inner_names_;
  absl::node_hash_map<const Value*, std::string> names_;
  std::unordered_map<std::string, size_t> counts_;
  absl::flat_hash_set<std::string> taken_;
  absl::flat_hash_set<std::string_view> defined_;
  absl::flat_hash_set<std::string> node_names_;
};

/// The decomposition of `node`, down to the ops that `opset` has.
Graph standard_body(const Node& node, const Registry& registry, int opset) {
  const Graph body = decomposition(node, registry);
  Graph standard(registry);
  Builder builder(standard, [&](Builder& b, const Node& inner) -> std::optional<Exprs> {
    if (inner.def()->is_standard_in(opset) || inner.is("Recurrence")) return std::nullopt;
    return decompose(b, inner);
  });
  Exprs arguments;
  for (const Value* input : body.inputs()) {
    arguments.push_back(builder(standard.add_input(input->name(), input->type())));
  }
  const Exprs results = builder.inline_graph(body, arguments);
  for (size_t i = 0; i < results.size(); ++i)
    standard.add_output(body.outputs()[i].name, results[i].value());
  remove_dead_code(standard);
  return standard;
}

/// Names the operands of `call`, unless they are simply the first ones.
void name_operands(const Values& operands, const std::vector<std::string>& declared,
                   const char* list, onnx::NodeProto& call) {
  std::vector<std::string> names;
  bool has_gap = false;
  for (size_t slot = 0; slot < operands.size(); ++slot) {
    if (!operands[slot]) continue;
    has_gap = has_gap || slot != names.size();
    names.push_back(operand_name(declared, slot));
  }
  // A grad op's slots shift when its forward op gains an output, so they always go by name.
  if (has_gap || (list == kInputNames && call.op_type().ends_with("Grad"))) {
    put_attribute(list, join(names, ","), call);
  }
}

/// A literal seed in a body would give every call of the function the same mask.
void refer_to_seeds(const Node& node, onnx::FunctionProto& function) {
  for (auto& inner : *function.mutable_node()) {
    for (auto& attribute : *inner.mutable_attribute()) {
      for (const std::string& seed : stream_attributes(node)) {
        if (attribute.name() == "seed" && attribute.has_i() &&
            attribute.i() == node.attributes().integer(seed)) {
          attribute.clear_i();
          attribute.set_ref_attr_name(seed);
        }
      }
    }
  }
}

bool have_same_types(const Node& a, const Node& b) {
  return std::ranges::equal(a.inputs(), b.inputs(), [](const Value* x, const Value* y) {
    return x && y ? provably_same(x->type(), y->type()) && x->type().contents == y->type().contents
                  : x == y;
  });
}

// Layers repeat, so most nodes have the body of an earlier one.
void Functions::bind(const Node& node, onnx::NodeProto& call) {
  name_operands(node.inputs(), node.def()->inputs, kInputNames, call);
  name_operands(node.outputs(), node.def()->outputs, kOutputNames, call);
  std::string key = str("{} {}", node.op(), call.output_size());
  for (const Value* input : node.inputs()) key += input ? to_string(input->type()) : "-";
  for (const auto& attribute : call.attribute()) key += attribute.SerializeAsString();
  Bound& last = last_[key];
  if (!last.node || !have_same_types(*last.node, node)) last = {&node, function_for(node, call)};
  call.set_domain(kDomain);
  call.set_op_type(last.function);
}

std::string Functions::function_for(const Node& node, const onnx::NodeProto& call) {
  const OpDef& def = *node.def();
  const int opset = graph_.header().opset;
  const Graph body = standard_body(node, graph_.registry(), opset);
  const std::string variant = def.variant ? def.variant(node.attributes()) : "";
  onnx::FunctionProto function;
  function.set_domain(kDomain);
  function.set_name(variant.empty() ? def.name : def.name + "_" + variant);
  import_opset(function, "", opset);
  for (const Value* input : body.inputs()) function.add_input(input->name());
  for (const auto& output : body.outputs()) function.add_output(output.name);
  for (const auto& attribute : call.attribute()) function.add_attribute(attribute.name());
  NodeWriter(body, opset, *function.mutable_node(), nullptr).write();
  refer_to_seeds(node, function);

  // ONNX Runtime ignores overloads, so each body gets a name of its own.
  std::string& name = names_[function.SerializeAsString()];
  if (name.empty()) {
    name = function.name();
    for (int count = 2; !taken_.insert(name).second; ++count)
      name = str("{}_{}", function.name(), count);
    function.set_name(name);
    model_.mutable_functions()->Add(std::move(function));
  }
  return name;
}

/// Where an input's type has become static, so does its declaration, and each output's axis of
/// that name.
void declare_pinned_sizes(const Graph& graph, onnx::GraphProto& proto) {
  const auto dims_of = [](onnx::ValueInfoProto& info) {
    return info.type().tensor_type().has_shape()
               ? info.mutable_type()->mutable_tensor_type()->mutable_shape()
               : nullptr;
  };
  std::map<std::string, int64_t> pinned;
  for (int i = 0; i < proto.input_size(); ++i) {
    onnx::ValueInfoProto& info = *proto.mutable_input(i);
    const Type& type = graph.inputs()[i]->type();
    if (!dims_of(info) && type.shape) put_type(type, *info.mutable_type());
    for (int axis = 0; type.shape && axis < type.rank(); ++axis) {
      auto& declared = *dims_of(info)->mutable_dim(axis);
      if (!type.dim(axis).is_static()) continue;
      if (declared.has_dim_param() && !read_type(info.type()).dim(axis).name().empty())
        pinned[declared.dim_param()] = type.dim(axis).value();
      declared.set_dim_value(type.dim(axis).value());
    }
  }
  for (onnx::ValueInfoProto& info : *proto.mutable_output()) {
    if (!dims_of(info)) continue;
    for (auto& dim : *dims_of(info)->mutable_dim()) {
      if (pinned.contains(dim.dim_param())) dim.set_dim_value(pinned[dim.dim_param()]);
    }
  }
}

int64_t lowest_ir_version(const onnx::ModelProto& model, int opset, bool is_raised) {
  constexpr auto kFirstOpsets =
      std::to_array({15, 19, 21, 23, 24, 25});  // Of IR versions 8 and up.
  const auto later = std::ranges::count_if(kFirstOpsets, [&](int first) { return first <= opset; });
  const bool is_new = is_raised || model.ir_version() < 7;
  return std::max<int64_t>(model.functions().empty() && opset < 15 ? 7 : 8, is_new ? 7 + later : 0);
}

}  // namespace

onnx::ModelProto export_model(const Graph& graph, Detached* weights) {
  const PlainNumbers numbers;
  const Graph::Header& header = graph.header();
  auto model = parsed<onnx::ModelProto>(header.carried);
  if (header.carried.empty()) model.set_producer_name("solder");
  if (std::optional<std::string> table = print_state(graph)) {
    onnx::StringStringEntryProto& entry = *model.add_metadata_props();
    entry.set_key(kStateKey);
    entry.set_value(*std::move(table));
  }
  onnx::GraphProto& proto = *model.mutable_graph();
  proto.set_name(header.name);
  for (const Value* input : graph.inputs()) {
    declare(*proto.add_input(), input->name(), input->type(), input->carried().value_info);
  }
  for (const auto& output : graph.outputs()) {
    if (output.listed)
      declare(*proto.add_output(), output.name, output.value->type(), output.carried);
  }
  const auto calls =
      NodeWriter(graph, header.opset, *proto.mutable_node(), &proto, weights).write();
  declare_pinned_sizes(graph, proto);
  auto declared = proto.mutable_output()->begin();
  for (const auto& output : graph.outputs()) {
    if (output.listed) correct_annotation(*declared++, *output.value);
  }

  if (header.drops_uncalled) drop_uncalled_functions(model);
  Functions functions(graph, model);
  functions.drop_unused();
  for (const auto& [node, call] : calls) functions.bind(*node, *call);
  const bool is_raised = standard_opset(model) != header.opset;
  if (header.inlines_functions) inline_functions(model);
  declare_opset(model, header.opset);
  for_each_node_in(*proto.mutable_node(),
                   [&](const onnx::NodeProto& node) { import_opset(model, node.domain(), 1); });
  model.set_ir_version(
      std::max(model.ir_version(), lowest_ir_version(model, header.opset, is_raised)));
  return model;
}

}  // namespace solder::proto
