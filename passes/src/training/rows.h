// Where the rows of a batch are in each value, and what becomes of them on the way to the loss.
#pragma once

#include <unordered_map>

#include "solder/ir/graph.h"

namespace solder::passes {

/// Which sizes follow the number of rows.
class RowSizes {
 public:
  explicit RowSizes(const Values& batched);

  /// Whether the model has that number built in.
  bool is_fixed() const { return is_fixed_; }
  /// That number, or else one to stand for it.
  int64_t rows() const { return rows_; }
  /// `size` holds the rows, though its formula does not show that.
  void include(const Dim& size);
  bool depends(const Dim& size) const;
  bool is_proportional(const Dim& size) const;
  /// With `rows()` rows, and one number for every other symbol. Empty if that gives none.
  std::optional<int64_t> evaluate(const Dim& size) const { return evaluate(size, rows_); }
  /// Whether it is a number, or a symbol that the file names.
  bool is_plain(const Dim& size) const;

 private:
  std::optional<int64_t> evaluate(const Dim& size, int64_t rows, bool* has_rows = nullptr) const;

  Shape symbols_;
  int64_t rows_ = 7919;
  bool is_fixed_ = false;
};

/// Where a tensor has a slice for each row, which no other row has a part in.
struct RowPlace {
  int64_t axis = 0;
  int64_t outer = 1;  ///< The size of what is merged into that axis before the rows.
  /// Its elements count the rows, as `arange(len(x))` does. Indexing the rows is their only use.
  bool is_index = false;
};
/// Whether an op that pairs their elements pairs those of one row.
inline bool lines_up(const RowPlace& a, const RowPlace& b) {
  return a.axis == b.axis && a.outer == b.outer;
}
/// For each operand of a node. Null if it has no rows.
using RowPlaces = std::vector<const RowPlace*>;

/// The place in `node`'s results. Empty if it may mix the rows, or does away with them.
std::optional<RowPlace> place_after(const Node& node, const RowPlaces& operands,
                                    const RowSizes& sizes, const Registry& registry);

/// How a value of a part of the batch relates to that of the whole.
struct Trait {
  enum class Kind : uint8_t {
    shared,  ///< It is the same, once the part is given the whole batch's counts.
    size,    ///< It has the number of rows in it.
    rows,
    sum,  ///< The parts add up to the whole, once they are given those counts.
  };
  Kind kind = Kind::shared;
  RowPlace place;
  bool varies = false;     ///< With the weights, or at random.
  bool has_count = false;  ///< A count over the batch has a part in it.

  // Of a sum.
  /// What each of its terms is a mean over: a count, a mean's own result, or null for nothing.
  std::vector<const Value*> divisors;
  bool has_shared_term = false;
  bool is_irregular = false;        ///< Counts have another part in it than those divisors.
  const Node* scaled_by = nullptr;  ///< Multiplies a term that has no divisor by a constant.
};

/// Follows the first axis of some inputs to the loss.
struct RowAnalysis {
  RowAnalysis(const Graph& graph, const Value& loss, const Values& batched);

  RowSizes sizes;
  Trait loss;
  /// Sums over the rows that the data alone decides, such as a mask's.
  Values counts;
  /// Nodes that take a mean over the rows, and whether the data alone decides it.
  std::vector<std::pair<Node*, bool>> means;
  /// Where a shared value is added to a sum, as a penalty on the weights is.
  std::vector<Use> shared_terms;

  const Node* mixing = nullptr;     ///< The first node that may mix the rows.
  const Node* nonlinear = nullptr;  ///< The first that is no linear function of the sums.
  size_t reach = 0;                 ///< The nodes before `mixing`.

  /// Throws unless the loss of a batch can be had from those of its parts.
  void require_joinable(const std::string& loss_name) const;
};

}  // namespace solder::passes
