#pragma once

// What an upgrade may ask about a node of an older opset, and do to it.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "proto.h"

namespace solder::proto {

/// The names of a model's values, at any depth.
class ValueNames {
 public:
  explicit ValueNames(onnx::ModelProto& model);

  bool is_read(std::string_view name) const { return !name.empty() && read_.contains(name); }
  std::string fresh(const std::string& stem);

 private:
  Names taken_, read_;
};

/// What is certain of the values that a node can read: their element types, and the constants. It
/// knows no shapes, since an annotated one may be stale.
class ValueScope {
 public:
  ValueScope() = default;
  ValueScope(const onnx::GraphProto& graph, const ValueScope* outer);

  /// Takes in the outputs of `node`, which must stay where it is.
  void add(const onnx::NodeProto& node);

  struct Facts {
    DType dtype = DType::undefined;
    const onnx::TensorProto* constant = nullptr;
  };
  Facts operator[](const std::string& name) const;

 private:
  DType output_type(const onnx::NodeProto& node, int slot) const;

  const ValueScope* outer_ = nullptr;
  std::map<std::string, Facts> facts_;
};

/// A node on its way to a later opset, with the nodes that are put around it.
class OldNode {
 public:
  using Inputs = std::vector<std::string>;

  /// The nodes that are added before it go to the end of `nodes`.
  OldNode(onnx::NodeProto node, int opset, NodeList& nodes, ValueScope& scope, ValueNames& names);
  /// Puts it into the list, with what follows it.
  void finish() &&;

  onnx::NodeProto& proto() { return node_; }
  int opset() const { return opset_; }
  /// The first opset that has all the nodes that were added.
  int needed_opset() const { return needed_opset_; }
  bool has_input(int slot) const { return slot < node_.input_size() && !node_.input(slot).empty(); }
  std::string input(int slot) const;
  void set_input(int slot, const std::string& name);
  /// Null unless that input is a constant.
  const onnx::TensorProto* constant_input(int slot) const;
  bool is_read(int output) const;
  void keep_outputs(int count);

  bool has(std::string_view attribute) const;
  bool holds(std::string_view attribute, std::string_view text) const;
  /// Removes an attribute. Throws if only the caller of a function knows its value.
  std::optional<Attribute> take(std::string_view attribute);
  template <class T>
  T take(const std::string& attribute, const T& absent) {
    const std::optional<Attribute> value = take(attribute);
    return value ? Attributes{{attribute, *value}}.get<T>(attribute) : absent;
  }
  /// Moves an integer attribute into a scalar constant, even if it refers to a function's.
  std::string take_as_constant(std::string_view attribute);
  /// Sets an attribute, unless the node has it.
  void supply(const std::string& attribute, const Attribute& value);

  std::string fresh_name(const std::string& part) { return names_.fresh(stem_ + "/" + part); }
  /// These add a node before this one, and return its output.
  std::string add(const std::string& op, const Inputs& inputs, const Attributes& attributes = {});
  std::string constant(const Tensor& tensor);
  std::string ints(const Ints& values) { return constant(Tensor::ints(values)); }
  /// A constant with the element type of input 0. Where that is unknown, this needs CastLike.
  std::string like_input(const std::vector<double>& values, const Ints& sizes = {});

  void become(const std::string& op, const Inputs& inputs);
  /// Passes output 0 through a Reshape.
  void reshape_output(const std::string& shape);
  /// Takes away its last output, whose readers get `value` instead.
  void hand_over_last_output(const std::string& value);

 private:
  onnx::NodeProto node_;
  int opset_;
  int needed_opset_ = kOldestOpset;
  std::string stem_;
  NodeList& nodes_;
  NodeList after_;
  ValueScope& scope_;
  ValueNames& names_;
};

/// Whether `upgrade` may change the node.
bool has_upgrade(const onnx::NodeProto& node, int from, int to);
/// Respells a standard node so that it means the same in `to`, or throws.
void upgrade(OldNode& node, int to);

}  // namespace solder::proto
