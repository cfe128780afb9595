// Opset differences, which end here: passes see one spelling of each op.
#include <onnx/defs/schema.h>
#include <onnx/inliner/inliner.h>
#include <onnx/version_converter/convert.h>

#include "proto/proto.h"

namespace solder::proto {
namespace {

constexpr int kAxesAsInput = 18;
constexpr int kHighestRaise = 17;

bool had_axes_attribute(const NodeSpec& spec, int opset) {
  return opset < kAxesAsInput && spec.op.starts_with("Reduce") && spec.op != "ReduceSum";
}

// Between opsets 13 and 17, every other standard op only gained types or neutral attributes.
void adapt(onnx::NodeProto& node, int from, int to) {
  const auto crosses = [&](int opset) { return from < opset && opset <= to; };
  if (!is_standard_domain(node.domain())) return;
  if (node.op_type() == "RoiAlign" && crosses(16)) {
    put_attribute("coordinate_transformation_mode", "output_half_pixel", node);
  }
  if (node.op_type() == "BatchNormalization" && crosses(14) && node.output_size() > 1) {
    fail("cannot raise the opset to {}: BatchNormalization node '{}' is in training mode", to,
         node.name());
  }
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
  const int newest = onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
  if (opset > newest)
    fail("opset {} is newer than {}, the newest that Solder knows", opset, newest);
  if (opset == 0 || opset >= kOldestOpset) return;
  try {
    if (!model.functions().empty()) onnx::inliner::InlineLocalFunctions(model);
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
  } else if (opset < old || opset > kHighestRaise) {
    fail("cannot change opset {} to {}", old, opset);
  } else {
    for_each_node(model, [&](onnx::NodeProto& node) { adapt(node, old, opset); });
  }
  const auto declare = [&](auto& owner) {
    for (auto& imported : *owner.mutable_opset_import()) {
      if (is_standard_domain(imported.domain())) imported.set_version(opset);
    }
  };
  declare(model);
  for (auto& function : *model.mutable_functions()) declare(function);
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
