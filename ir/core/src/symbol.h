// What a Dim is made of, for the parts of the IR that reason about sizes.
#pragma once

#include "solder/ir/type.h"

namespace solder {

struct Dim::Symbol {
  /// Of the symbol, or of the function of `operands`. If empty, it equals only its own copies.
  std::string name;
  Shape operands;
  bool is_size = true;
  bool is_positive = false;
  int depth = 0;
  /// What a file calls it. Other sizes may be called the same, and yet differ.
  std::string label;

  /// A size that a file gives this name, which may be empty. It equals only its own copies.
  static Dim declared(std::string label, bool is_positive = false);
  /// `size`, or `copied` if that is 0: the meaning of an entry in a Reshape's target.
  static Dim unless_zero(const Dim& size, const Dim& copied);
  /// Where nothing is left over, so that it is 0 only if `whole` is.
  static Dim exact_quotient(const Dim& whole, const Dim& part);
  /// The sizes that are broadcast to give `size`, or else `size` alone.
  static Shape members(const Dim& size);
  /// Each symbol of the product `size`, without its integer factor.
  static Shape factors(const Dim& size);
  /// The operands, if `size` is exactly that function; else none.
  static std::span<const Dim> operands_of(std::string_view function, const Dim& size);
  /// Calls `visit` for each symbol within `size` that is no function of others.
  static void for_each_leaf(const Dim& size, const std::function<void(const Dim&)>& visit);
  /// `size` worked out again, with what `change` gives for each symbol, innermost first.
  static Dim replaced(const Dim& size, const std::function<Dim(const Dim&)>& change);
  static bool is_never_zero(const Dim& size);

  static constexpr const char* kSum = "sum";
  static constexpr const char* kQuotient = "div";
  static constexpr const char* kSmaller = "min";
  static constexpr const char* kBroadcast = "broadcast";
  static constexpr const char* kUnlessZero = "unless_zero";

  /// A function that cannot be worked out. It is a size if its operands are.
  static Dim derived(Symbol symbol);
  static bool same(const std::shared_ptr<const Symbol>& a, const std::shared_ptr<const Symbol>& b);
};

}  // namespace solder
