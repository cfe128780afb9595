#pragma once

#include <unordered_map>
#include <unordered_set>

#include "precision/exemptions.h"
#include "solder/ir/graph.h"

namespace solder::passes {

/// Whether it is kept, or a grad node of it is.
bool is_kept_with_twins(const Node& node);

/// Decides which nodes of a float32 graph compute in 16 bits. It must see producers first.
class Policy {
 public:
  struct Decision {
    Slots narrowed;      ///< The inputs to convert. Empty if the node stays as it is.
    std::string reason;  ///< Why a product stays.
  };

  Policy(const Graph& graph, DType half)
      : half_(half), opset_(graph.header().opset), exemptions_(exemptions_of(graph)) {}

  Decision decide(const Node& node);
  /// Why the node stays as it is in every precision. Empty if it need not.
  std::string_view exemption(const Node& node) const;
  /// The float32 `value` is a 16-bit result, widened.
  void mark_narrow(const Value* value) { kinds_[value] = Kind::narrow; }
  /// Whether it is made of integers, such as positions.
  bool holds_counts(const Value* value) { return kind_of(value) == Kind::counts; }

 private:
  enum class Kind : uint8_t {
    wide,
    narrow,
    stored,  ///< A weight or a constant that fits. It goes with whatever it meets.
    counts,  ///< Integers, such as positions, most of which 16 bits would round.
    tiny,
    huge,
  };

  Kind kind_of_size(double size) const;
  Kind kind_of_attributes(const Node& node) const;
  Kind kind_of(const Value* value);
  Kind kind_of_result(const Node& node, const std::vector<const OpDef*>& ops);
  bool may_mix_types(const Node& node) const;
  bool reads(const Node& node, Kind kind);

  DType half_;
  int opset_;
  Exemptions exemptions_;
  std::unordered_map<const Value*, Kind> kinds_;
};

}  // namespace solder::passes
