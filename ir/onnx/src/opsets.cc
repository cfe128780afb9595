// Opset differences, which end here: passes see one spelling of each op.
#include <onnx/defs/schema.h>
#include <onnx/inliner/inliner.h>

#include <algorithm>

#include "old_node.h"
#include "proto.h"
#include "random_streams.h"
#include "solder/ir/bodies.h"
#include "solder/ir/io.h"

namespace solder::proto {
namespace {

constexpr int kTrainingAsAttribute = 14;
constexpr int kRoiPlacing = 16;
constexpr int kAxesAsInput = 18;
constexpr int kDftAxisAsInput = 20, kModesOfAnyRank = 20;
constexpr std::string_view kRuntimePrefix = "com.microsoft.";
constexpr const char* kPlacing = "coordinate_transformation_mode";

bool had_axes_attribute(const NodeSpec& spec, int opset) {
  return opset < kAxesAsInput && spec.op.starts_with("Reduce") && spec.op != "ReduceSum";
}

onnx::AttributeProto* find_attribute(onnx::NodeProto& node, std::string_view name) {
  const auto found =
      std::ranges::find(*node.mutable_attribute(), name, &onnx::AttributeProto::name);
  return found == node.mutable_attribute()->end() ? nullptr : &*found;
}

// libonnx's inliner ignores the defaults of a function's attributes.
void pass_defaults(onnx::ModelProto& model) {
  for_each_node(model, [&](onnx::NodeProto& call) {
    for (const auto& function : model.functions()) {
      if (function.name() != call.op_type() || function.domain() != call.domain() ||
          function.overload() != call.overload())
        continue;
      for (const auto& standard : function.attribute_proto()) {
        const onnx::AttributeProto* given = find_attribute(call, standard.name());
        if (!given) *call.add_attribute() = standard;
        const auto may_be_absent = [&](const auto& outer) {
          return std::ranges::count(outer.attribute(), given->ref_attr_name()) > 0;
        };
        if (given && std::ranges::any_of(model.functions(), may_be_absent))
          fail("passing on attribute '{}' of {}, which has a default, is not supported",
               standard.name(), function.name());
      }
    }
  });
}

void expand_calls(onnx::ModelProto& model) {
  if (model.functions().empty()) return;
  try {
    pass_defaults(model);
    onnx::inliner::InlineLocalFunctions(model);
  } catch (const std::exception& error) {
    fail("cannot inline its functions: {}", one_line(error.what()));
  }
}

int opset_of(const auto& owner) {
  for (const auto& opset : owner.opset_import()) {
    if (is_standard_domain(opset.domain())) {
      return static_cast<int>(std::clamp<int64_t>(opset.version(), 0, INT32_MAX));
    }
  }
  return 0;
}

/// Changes the number, and no node.
void relabel(auto& owner, int opset) {
  for (auto& imported : *owner.mutable_opset_import()) {
    if (is_standard_domain(imported.domain())) imported.set_version(opset);
  }
}

const onnx::OperatorSetIdProto* find_import(const onnx::ModelProto& model,
                                            const std::string& domain) {
  const auto found = std::ranges::find_if(model.opset_import(), [&](const auto& opset) {
    return is_standard_domain(domain) ? is_standard_domain(opset.domain())
                                      : opset.domain() == domain;
  });
  return found == model.opset_import().end() ? nullptr : &*found;
}

bool has_node(NodeList& nodes, const std::function<bool(const onnx::NodeProto&)>& is_wanted) {
  return std::ranges::any_of(nodes, [&](onnx::NodeProto& node) {
    bool found = is_wanted(node);
    for_each_subgraph(node, [&](onnx::GraphProto& graph) {
      found = found || has_node(*graph.mutable_node(), is_wanted);
    });
    return found;
  });
}

/// Upgrades the nodes of a model's graphs and functions, each from its own opset.
class OpsetRaiser {
 public:
  OpsetRaiser(onnx::ModelProto& model, int to) : model_(model), to_(to) {}

  /// What is in a later opset stays in it. Returns the opset that the new nodes need.
  int run() && {
    if (const int from = opset_of(model_); from > 0 && from <= to_) {
      raise_graph(*model_.mutable_graph(), from);
      for (auto& training : *model_.mutable_training_info()) {
        if (training.has_initialization()) raise_graph(*training.mutable_initialization(), from);
        if (training.has_algorithm()) raise_graph(*training.mutable_algorithm(), from);
      }
      relabel(model_, to_);
    }
    for (auto& function : *model_.mutable_functions()) {
      const int from = opset_of(function);
      if (from == 0 || from > to_) continue;
      try {
        raise_function(function, from);
      } catch (const Error& error) {
        fail("function {}: {}", function.name(), error.what());
      }
      relabel(function, to_);
    }
    return needed_;
  }

 private:
  bool is_affected(NodeList& nodes, int from) const {
    return from < kOldestOpset ||
           has_node(nodes, [&](const auto& node) { return has_upgrade(node, from, to_); });
  }

  void raise_graph(onnx::GraphProto& graph, int from) {
    if (is_affected(*graph.mutable_node(), from))
      raise_nodes(*graph.mutable_node(), from, ValueScope(graph, nullptr));
  }

  void raise_function(onnx::FunctionProto& function, int from) {
    // With its sizes, a Split must not count its outputs; without them it must.
    const auto may_lack_sizes = [&](const onnx::NodeProto& node) {
      return node.op_type() == "Split" && node.input_size() == 2 &&
             std::ranges::count(function.input(), node.input(1)) > 0;
    };
    if (function.domain() != kDomain && from < kAxesAsInput && to_ >= kAxesAsInput &&
        has_node(*function.mutable_node(), may_lack_sizes))
      fail(
          "cannot raise the opset to {}: the sizes of a Split come from the caller; choose a "
          "target that inlines the function",
          to_);
    if (is_affected(*function.mutable_node(), from))
      raise_nodes(*function.mutable_node(), from, {});
  }

  void raise_nodes(NodeList& nodes, int from, ValueScope scope) {
    if (!names_) names_.emplace(model_);
    NodeList old;
    old.Swap(&nodes);
    for (onnx::NodeProto& proto : old) {
      for_each_subgraph(proto, [&](onnx::GraphProto& graph) {
        raise_nodes(*graph.mutable_node(), from, ValueScope(graph, &scope));
      });
      const std::string title =
          str("{} node '{}'", proto.op_type(),
              proto.name().empty() && proto.output_size() > 0 ? proto.output(0) : proto.name());
      OldNode node(std::move(proto), from, nodes, scope, *names_);
      try {
        if (is_standard_domain(node.proto().domain())) raise_node(node);
      } catch (const std::exception& error) {
        fail("cannot raise opset {} to {}: {}: {}", from, to_, title, one_line(error.what()));
      }
      needed_ = std::max(needed_, node.needed_opset());
      std::move(node).finish();
    }
  }

  /// The importer sees no node in an opset before `kOldestOpset`, so those are checked here.
  void raise_node(OldNode& node) const {
    const onnx::NodeProto& proto = node.proto();
    if (node.opset() < kOldestOpset) {
      const onnx::OpSchema* schema = readable_schemas().GetSchema(proto.op_type(), node.opset());
      if (!schema) fail("its opset has no such op");
      schema->Verify(proto);
    }
    upgrade(node, to_);
  }

  onnx::ModelProto& model_;
  int to_;
  int needed_ = to_;
  std::optional<ValueNames> names_;
};

/// IR version 3 had to list each weight as an input, and let no caller override it.
void unlist_weights(onnx::ModelProto& model) {
  if (model.ir_version() >= onnx::IR_VERSION_2019_1_22) return;
  model.set_ir_version(onnx::IR_VERSION_2019_1_22);
  for_each_graph(model, [](onnx::GraphProto& graph) {
    Names weights;
    for (const auto& tensor : graph.initializer()) weights.insert(tensor.name());
    auto& inputs = *graph.mutable_input();
    inputs.erase(std::remove_if(inputs.begin(), inputs.end(),
                                [&](const auto& input) { return weights.contains(input.name()); }),
                 inputs.end());
  });
}

/// Makes the model import what its functions do. A function takes the model's number for the
/// standard opset if its ops are the same there.
void share_imports(onnx::ModelProto& model) {
  for (auto& function : *model.mutable_functions()) {
    for (const auto& imported : function.opset_import()) {
      if (!find_import(model, imported.domain())) *model.add_opset_import() = imported;
    }
    const int own = opset_of(function), opset = opset_of(model);
    const auto differs = [&](const onnx::NodeProto& node) {
      return is_standard_domain(node.domain()) && !is_same_op(node.op_type(), own, opset);
    };
    if (own != opset && !has_node(*function.mutable_node(), differs)) relabel(function, opset);
  }
}

bool imports_agree(const onnx::ModelProto& model) {
  return std::ranges::all_of(model.functions(), [&](const auto& function) {
    return std::ranges::all_of(function.opset_import(), [&](const auto& imported) {
      return find_import(model, imported.domain())->version() == imported.version();
    });
  });
}

/// Whether a batch norm says that it trains by its further outputs, as it did before opset 14, and
/// all that do can be spelled in that opset, which has no saved mean and variance.
bool trains_by_outputs(onnx::ModelProto& model) {
  std::vector<const onnx::NodeProto*> norms;
  for_each_node(model, [&](const onnx::NodeProto& node) {
    if (is_standard_domain(node.domain()) && node.op_type() == "BatchNormalization" &&
        node.output_size() > 1)
      norms.push_back(&node);
  });
  if (norms.empty()) return false;
  const ValueNames names(model);
  const auto reads_none_from = [&](int first) {
    return [&names, first](const onnx::NodeProto* norm) {
      return std::none_of(norm->output().begin() + std::min(first, norm->output_size()),
                          norm->output().end(),
                          [&](const std::string& name) { return names.is_read(name); });
    };
  };
  // To a pass, outputs that nobody reads are dead, so such a norm cannot stay as it is.
  return std::ranges::any_of(norms, reads_none_from(1)) ||
         std::ranges::all_of(norms, reads_none_from(3));
}

}  // namespace

int standard_opset(const onnx::ModelProto& model) { return opset_of(model); }

void accept_opset(onnx::ModelProto& model) {
  unlist_weights(model);
  share_imports(model);
  const int given = opset_of(model);
  int opset = given;
  for (const auto& function : model.functions()) opset = std::max(opset, opset_of(function));
  if (const int newest = newest_opset(); opset > newest)
    fail(
        "opset {0} is newer than {1}, the newest that Solder knows; export it with opset {1} or "
        "lower",
        opset, newest);
  if (given == 0) return;
  // An upgrade may need an attribute or an element type that only the call knows.
  if (given < kOldestOpset && imports_agree(model)) expand_calls(model);
  const int needed = OpsetRaiser(model, kOldestOpset).run();
  if (opset < kTrainingAsAttribute && trains_by_outputs(model)) opset = kTrainingAsAttribute;
  OpsetRaiser(model, std::max(opset, needed)).run();
}

void declare_opset(onnx::ModelProto& model, int opset) {
  const int old = standard_opset(model);
  if (old == opset) return;
  if (opset < old || opset > newest_opset()) fail("cannot change opset {} to {}", old, opset);
  if (old == 0) {
    model.add_opset_import()->set_domain("");
    relabel(model, opset);
  }
  OpsetRaiser(model, opset).run();
}

void inline_functions(onnx::ModelProto& model) {
  // A function in a later opset is one of ours, and is spelled as the graph around its calls is.
  for (auto& function : *model.mutable_functions()) relabel(function, opset_of(model));
  expand_calls(model);
  Names domains{""};
  for_each_node(model, [&](onnx::NodeProto& node) { domains.insert(node.domain()); });
  auto& opsets = *model.mutable_opset_import();
  opsets.erase(std::remove_if(opsets.begin(), opsets.end(),
                              [&](const auto& opset) { return !domains.contains(opset.domain()); }),
               opsets.end());
}

void to_one_spelling(NodeSpec& spec, Graph& graph) {
  const int opset = graph.header().opset;
  if (spec.op == "Split") spec.attributes.erase("num_outputs");
  if (spec.op == "RoiAlign" && opset < kRoiPlacing)
    spec.attributes.set(kPlacing, "output_half_pixel");
  if (spec.op == "GridSample" && spec.attributes.has("mode")) {
    const std::string mode = spec.attributes.text("mode");
    if (mode.starts_with("bi")) spec.attributes.set("mode", mode.substr(2));
  }
  if (spec.op == "DFT" && opset < kDftAxisAsInput) {
    const auto axis = static_cast<double>(spec.attributes.get_or<int64_t>("axis", 1));
    spec.inputs.resize(2);
    spec.inputs.push_back(graph.add_literal(Tensor::scalar(DType::int64, axis)));
    spec.attributes.erase("axis");
  }
  if (had_axes_attribute(spec, opset) && spec.attributes.has("axes")) {
    spec.inputs.push_back(graph.add_literal(Tensor::ints(spec.attributes.get<Ints>("axes"))));
    spec.attributes.erase("axes");
  }
}

void to_opset_spelling(NodeSpec& spec, int opset) {
  if (spec.op.starts_with(kRuntimePrefix)) spec.op.erase(0, kRuntimePrefix.size());
  forget_stream(spec);
  if (spec.op == "RoiAlign" && opset < kRoiPlacing) {
    if (spec.attributes.text(kPlacing) != "output_half_pixel")
      fail("a RoiAlign with half pixels needs opset {}", kRoiPlacing);
    spec.attributes.erase(kPlacing);
  }
  if (spec.op == "GridSample" && opset < kModesOfAnyRank && spec.attributes.text("mode") == "cubic")
    spec.attributes.set("mode", "bicubic");
  if (spec.op == "DFT" && opset < kDftAxisAsInput) {
    const auto axis = spec.inputs.size() > 2 ? spec.inputs[2]->type().ints() : Ints{-2};
    if (!axis) fail("in opset {} the axis of DFT must be constant", opset);
    spec.attributes.set("axis", axis->at(0));
    spec.inputs.resize(spec.inputs.size() > 1 && spec.inputs[1] ? 2 : 1);
  }
  if (spec.op == "Split" && spec.inputs.size() == 1 && opset >= kAxesAsInput) {
    spec.attributes.set("num_outputs", spec.outputs.size());
  }
  if (had_axes_attribute(spec, opset) && spec.inputs.size() == 2) {
    const std::optional<Ints> axes = spec.inputs[1]->type().ints();
    if (!axes) fail("in opset {} the axes of {} must be constant", opset, spec.op);
    if (!axes->empty()) spec.attributes.set("axes", *axes);
    spec.inputs.pop_back();
  }
}

}  // namespace solder::proto

int solder::newest_opset() {
  const proto::PlainNumbers numbers;
  return onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
}
