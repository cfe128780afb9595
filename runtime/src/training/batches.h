#pragma once

#include "solder/ir/graph.h"
#include "solder/kernels/random.h"

namespace solder {

/// Arrays for a graph's inputs. Those with axes have one row for each example.
class Dataset {
 public:
  /// Throws if the arrays do not fit the graph. Unless it `splits`, the whole is one batch, and its
  /// arrays need not be of one length.
  Dataset(Tensors arrays, const Graph& graph, bool splits);

  int64_t rows() const { return rows_; }
  /// A note for each array that is of another type than its input.
  const std::vector<std::string>& notes() const { return notes_; }
  /// Those rows of each array, in the types of the inputs.
  Tensors batch(std::span<const int64_t> rows, const Graph& graph) const;

 private:
  Tensors arrays_;
  bool splits_;
  int64_t rows_ = 1;
  std::vector<std::string> notes_;
};

/// The order of the rows in an epoch, which depends on nothing but these arguments.
Ints shuffled_rows(int64_t count, uint64_t seed, int64_t epoch);

/// One process's part of `count` rows. Parts differ by at most one row, and may be empty.
Shard shard_of(int64_t count, int rank, int size);

/// Lets inputs whose first axis is fixed take any number of rows. Throws if a node relies on it.
void free_batch_axis(Graph& graph);
/// A dropout that has not the batch as its first axis, or null.
const Node* dropout_across_rows(const Graph& graph);

}  // namespace solder
