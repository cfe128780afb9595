#pragma once

#include <functional>
#include <string>
#include <vector>

#include "solder/ir/builder.h"
#include "solder/ir/scalar.h"

namespace solder {

/// What a shape rule sees of a node.
struct Signature {
  std::span<Value* const> inputs;
  const Attributes& attributes;
  size_t output_count = 1;

  /// Null when absent.
  const Value* value(size_t i) const { return i < inputs.size() ? inputs[i] : nullptr; }
  /// Throws when absent.
  const Type& operator[](size_t i) const;
};

/// What a decomposition sees of a node. `x` and `wanted` have a place for every declared operand.
struct Call {
  Exprs x;
  const Attributes& attributes;
  Slots wanted;  ///< Which outputs the node has. Any others that are returned cost nothing.
};

/// What a gradient rule sees: the forward call, its outputs `y`, and their gradients `dy`.
/// It returns a gradient for each input that is `wanted`.
struct GradCall : Call {
  Exprs y;
  Exprs dy;
};

enum class OpKind : uint8_t {
  other,
  map,        ///< Each element of its result comes from those at that place in its inputs.
  reduction,  ///< Its second input is the axes that it reduces.
  attention,
  window,  ///< A convolution or a pooling.
};

/// What an op makes of 16-bit floats.
struct PrecisionClass {
  enum class Choice : uint8_t {
    wide,     ///< It stays in float32.
    follows,  ///< It is cheap, and takes 16 bits if its inputs have them.
    narrow,   ///< It has products, which gain from 16 bits.
  };

  Choice choice = Choice::wide;
  bool is_bounded = false;     ///< The size of its result does not grow with that of its inputs.
  bool is_arithmetic = false;  ///< Of counts, such as positions, it makes counts.
  /// Its decomposition and its gradient's are products, or round only once.
  bool decomposes_narrow = false;
};

/// An op, declared once: operands, shape rule, meaning and gradient.
struct OpDef {
  static constexpr const char* kKind = "op";
  /// The `since` of an op that no ONNX opset has.
  static constexpr int kNotStandard = 1 << 30;

  std::string name;  ///< With no underscore: in a file, that starts the variant.
  /// The first opset that has it. For an older one it is saved as a function in domain `solder`.
  int since = 1;
  /// Of a runtime's own op, such as "com.microsoft". A node that `infer` refuses is only carried.
  std::string domain;
  /// Names. "b?" is optional; a last "xs..." stands for one or more. Files refer to the operands
  /// of Solder's own ops by these names.
  std::vector<std::string> inputs = {"x"};
  std::vector<std::string> outputs = {"y"};
  Attributes defaults;

  /// The type of each output. Throws if the inputs cannot be right.
  std::function<std::vector<Type>(const Signature&)> infer;
  /// The op in terms of simpler ones: its meaning, its fallback kernel and its body in a file.
  std::function<Exprs(const Call&)> decompose;
  /// The decomposition of `<name>Grad`. With none, that is derived from `decompose`.
  std::function<Exprs(const GradCall&)> gradient;
  /// The outputs that `gradient` needs beyond the results. Differentiating adds them.
  std::function<std::vector<size_t>(const Attributes&)> saved;
  /// The attributes that hold the ids of the random streams which a node draws from.
  std::function<std::vector<std::string>(const Signature&)> streams;
  /// Words that tell a node's function apart in a file, as in `FusedFeedForward_pre_gelu`.
  std::function<std::string(const Attributes&)> variant;

  /// Inputs whose values must be known to plan a run, such as a target shape. They get no gradient.
  std::vector<size_t> static_inputs;
  /// Inputs that are read only for their type.
  std::vector<size_t> type_inputs;
  /// Inputs that are state, such as a scale with its history. They get no gradient.
  std::vector<size_t> state_inputs;
  /// Those of them that the grad op updates: it gives their next values in place of gradients.
  std::vector<size_t> backward_states;
  /// If not, a decomposition gives it no grad op.
  bool differentiable = true;
  /// If not, it stays in the file even when its inputs are constants.
  bool folds = true;
  bool commutative = false;
  /// It only moves elements, whatever their type.
  bool moves_data = false;
  /// Its output is its first input's bytes under another shape.
  bool is_view = false;
  /// Set by `register_op` on the grad op.
  const OpDef* forward = nullptr;
  /// To differentiating, its result is a constant.
  bool stops_gradient = false;

  OpKind kind = OpKind::other;
  PrecisionClass precision;
  /// The formula of a map that has no decomposition. More than two inputs combine from the left.
  std::optional<Scalar> scalar;

  /// Only a device's passes make it. It is never folded, and no list of ops has it.
  bool is_for_plans = false;

  bool is_standard_in(int opset) const { return domain.empty() && since <= opset; }
  /// Itself, unless it is a grad op.
  const OpDef& going_forward() const { return forward ? *forward : *this; }
  bool variadic_outputs() const { return outputs.back().ends_with("..."); }
  /// Outputs beyond the results, such as masks and statistics, have no gradient.
  bool is_result(size_t slot) const { return slot == 0 || variadic_outputs(); }
};

/// Adds `def`, and `<name>Grad` if it has a gradient or a decomposition.
void register_op(Registry& registry, OpDef def);
void register_builtin_ops(Registry& registry);

/// The name of operand `i`, among an op's `inputs` or `outputs`.
std::string operand_name(const std::vector<std::string>& names, size_t i);

Signature signature_of(const Node& node);
/// Checks a call against `def`, and infers a type for each of `def`'s outputs.
std::vector<Type> infer_call(const OpDef& def, const Signature& call, Typing typing = Typing::now);
/// The attributes that hold the ids of the random streams which `node` draws from.
std::vector<std::string> stream_attributes(const Node& node);
/// Whether `node` is known to give the same outputs whenever it has the same inputs.
inline bool is_pure(const Node& node) { return node.def() && stream_attributes(node).empty(); }

/// The decomposition of `node`, one level deep, with an input and an output for each one present.
Graph decomposition(const Node& node, const Registry& registry);
/// Builds that decomposition on `node`'s inputs. The results are in the slots of its outputs.
Exprs decompose(Builder& builder, const Node& node);

}  // namespace solder
