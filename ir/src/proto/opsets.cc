// Opset differences, which end here: passes see one spelling of each op.
#include <onnx/defs/schema.h>
#include <onnx/inliner/inliner.h>
#include <onnx/version_converter/convert.h>

#include <algorithm>

#include "proto/proto.h"
#include "solder/ir/io.h"

namespace solder::proto {
namespace {

constexpr int kAxesAsInput = 18;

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

/// What a call may leave out cannot be respelled in its function.
void check_optional_operands(const onnx::FunctionProto& function, const NodeList& nodes) {
  for (onnx::NodeProto node : nodes) {
    const auto* axes =
        node.op_type().starts_with("Reduce") ? find_attribute(node, "axes") : nullptr;
    const bool splits = node.op_type() == "Split" && node.input_size() == 2 &&
                        std::ranges::count(function.input(), node.input(1)) > 0;
    if (splits || (axes && !axes->ref_attr_name().empty()))
      fail("cannot raise the opset of function {}, unless the target inlines it", function.name());
    for_each_subgraph(
        node, [&](onnx::GraphProto& graph) { check_optional_operands(function, graph.node()); });
  }
}

/// Turns the attribute into a Constant at the end of `nodes`, and input 1.
void axes_to_input(onnx::NodeProto& node, NodeList& nodes) {
  onnx::NodeProto& constant = *nodes.Add();
  constant.set_op_type("Constant");
  constant.add_output(node.output(0) + "/axes");
  node.add_input(constant.output(0));
  auto& attributes = *node.mutable_attribute();
  const auto axes = std::ranges::find(attributes, "axes", &onnx::AttributeProto::name);
  (*constant.add_attribute() = *axes).set_name("value_ints");
  attributes.erase(axes);
}

// Since opset 13, every other standard op has only gained types, or neutral attributes and inputs.
void adapt(onnx::NodeProto& node, NodeList& before, int from, int to) {
  const auto changed = [&](std::string_view op, int opset) {
    return node.op_type().starts_with(op) && from < opset && opset <= to;
  };
  if (!is_standard_domain(node.domain())) return;
  if (changed("RoiAlign", 16))
    put_attribute("coordinate_transformation_mode", "output_half_pixel", node);
  if (changed("Reduce", kAxesAsInput) && find_attribute(node, "axes")) axes_to_input(node, before);
  if (changed("Split", kAxesAsInput) && node.op_type() == "Split" &&
      (node.input_size() == 1 || node.input(1).empty()) && !find_attribute(node, "num_outputs"))
    put_attribute("num_outputs", node.output_size(), node);
  if (auto* mode = find_attribute(node, "mode");
      changed("GridSample", 20) && mode && mode->s().starts_with("bi"))
    mode->set_s(mode->s().substr(2));
  if ((changed("BatchNormalization", 14) && node.output_size() > 1) || changed("DFT", 20) ||
      changed("GroupNormalization", 21))
    fail("cannot raise the opset to {}: the meaning of {} node '{}' would change", to,
         node.op_type(), node.name());
}

}  // namespace

int standard_opset(const onnx::ModelProto& model) {
  for (const auto& opset : model.opset_import()) {
    if (is_standard_domain(opset.domain())) {
      return static_cast<int>(std::clamp<int64_t>(opset.version(), 0, INT32_MAX));
    }
  }
  return 0;
}

void accept_opset(onnx::ModelProto& model) {
  const int opset = standard_opset(model);
  const int newest = newest_opset();
  if (opset > newest)
    fail(
        "opset {0} is newer than {1}, the newest that Solder knows; export it with opset {1} or "
        "lower",
        opset, newest);
  if (opset == 0 || opset >= kOldestOpset) return;
  // The converter would drop the batch axis from the model's own inputs.
  for_each_node(model, [&](onnx::NodeProto& node) {
    if (opset == 8 && node.op_type() == "Scan") fail("Scan in opset 8 is not supported");
  });
  try {
    pass_defaults(model);
    if (!model.functions().empty()) onnx::inliner::InlineLocalFunctions(model);
    check_well_formed(model);
    onnx::ModelProto converted = onnx::version_conversion::ConvertVersion(model, kOldestOpset);
    *converted.mutable_graph()->mutable_metadata_props() = model.graph().metadata_props();
    model.mutable_graph()->Swap(converted.mutable_graph());
    model.mutable_opset_import()->Swap(converted.mutable_opset_import());
  } catch (const std::exception& error) {
    fail("cannot convert opset {} to {}: {}", opset, kOldestOpset, one_line(error.what()));
  }
}

void declare_opset(onnx::ModelProto& model, int opset) {
  const int old = standard_opset(model);
  if (old == opset) return;
  if (old == 0) {
    model.add_opset_import()->set_domain("");
  } else if (opset < old || opset > newest_opset()) {
    fail("cannot change opset {} to {}", old, opset);
  } else {
    for (const auto& function : model.functions()) {
      if (function.domain() != kDomain && old < kAxesAsInput && opset >= kAxesAsInput)
        check_optional_operands(function, function.node());
    }
    for_each_node_list(model, [&](NodeList& nodes) {
      NodeList adapted;
      for (onnx::NodeProto& node : nodes) {
        adapt(node, adapted, old, opset);
        adapted.Add(std::move(node));
      }
      nodes.Swap(&adapted);
    });
  }
  const auto declare = [&](auto& owner) {
    for (auto& imported : *owner.mutable_opset_import()) {
      if (is_standard_domain(imported.domain())) imported.set_version(opset);
    }
  };
  declare(model);
  for (auto& function : *model.mutable_functions()) declare(function);
}

void inline_functions(onnx::ModelProto& model) {
  try {
    pass_defaults(model);
    if (!model.functions().empty()) onnx::inliner::InlineLocalFunctions(model, true);
  } catch (const std::exception& error) {
    fail("cannot inline its functions: {}", one_line(error.what()));
  }
  Names domains{""};
  for_each_node(model, [&](onnx::NodeProto& node) { domains.insert(node.domain()); });
  auto& opsets = *model.mutable_opset_import();
  opsets.erase(std::remove_if(opsets.begin(), opsets.end(),
                              [&](const auto& opset) { return !domains.contains(opset.domain()); }),
               opsets.end());
}

void to_one_spelling(NodeSpec& spec, Graph& graph) {
  if (spec.op == "Split") spec.attributes.erase("num_outputs");
  if (had_axes_attribute(spec, graph.header().opset) && spec.attributes.has("axes")) {
    spec.inputs.push_back(graph.add_literal(Tensor::ints(spec.attributes.get<Ints>("axes"))));
    spec.attributes.erase("axes");
  }
}

void to_opset_spelling(NodeSpec& spec, int opset) {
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
