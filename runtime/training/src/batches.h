#pragma once

#include <set>

#include "solder/kernels/random.h"
#include "solder/passes/training.h"
#include "uneven.h"

namespace solder {

/// How a job divides its data.
struct Batching {
  int64_t size = 0;  ///< Rows, of all processes together. With 0, all of the data.
  int rank = 0;
  int processes = 1;
  std::vector<std::string> inputs;  ///< Those that have rows, if it splits the data.

  /// If not, the whole is one batch, and its arrays need not be of one length.
  bool splits() const { return size > 0 || processes > 1; }
};

/// Arrays for a graph's inputs. Those that are batched have one row for each example.
class Dataset {
 public:
  /// Throws if the arrays do not fit the graph. The caller gives the inputs `on_device` itself.
  Dataset(Tensors arrays, const Graph& graph, const Batching& batching,
          const Tensors& on_device = {});

  /// Checks the labels, and chooses each padding that is not given. `forward` has the loss, and its
  /// parameters are marked. What was chosen for `earlier`, which may be null, holds here too.
  void prepare(const Graph& forward, const std::string& loss,
               const std::map<std::string, double>& paddings, const Dataset* earlier = nullptr);

  int64_t rows() const { return rows_; }
  /// Of each batch but the last.
  int64_t batch_size() const { return batch_size_; }
  /// The numbers of rows that a graph will be given, if so many processes share each batch.
  Ints shard_sizes(int sharers) const;
  /// The inputs that are cut into batches.
  Values batched_in(const Graph& graph) const;
  /// A note for each array that is no input, or of another type than its input.
  const std::vector<std::string>& notes() const { return notes_; }
  /// That part of those rows of each array, in the types of the inputs. Uneven ones are padded to
  /// the longest of all the rows.
  Tensors batch(std::span<const int64_t> rows, Shard part, const Graph& graph) const;
  Tensors batch(std::span<const int64_t> rows, const Graph& graph) const {
    return batch(rows, {0, std::ssize(rows)}, graph);
  }
  /// As large as any that one of so many processes gets.
  Tensors largest_part(int sharers, const Graph& graph) const;

 private:
  void take_uneven(const Graph& graph);
  void count_rows(const std::string& name, int64_t rows);
  /// Throws, naming the row, if one is out of range.
  void check(const Labels& labels) const;

  Tensors arrays_;
  std::map<std::string, UnevenArray> uneven_;
  bool splits_;
  std::set<std::string> batched_;
  int64_t rows_ = 1;
  int64_t batch_size_ = 1;
  std::vector<std::string> notes_;
};

/// The order of the rows in an epoch, which depends on nothing but these arguments.
Ints shuffled_rows(int64_t count, uint64_t seed, int64_t epoch);

/// One process's part of `count` rows. Parts differ by at most one row, and may be empty.
Shard shard_of(int64_t count, int rank, int size);

/// Lets inputs whose first axis is fixed take any number of rows. Throws if a node relies on it.
void free_batch_axis(Graph& graph, const std::string& loss, const Values& batched);
/// A dropout that has not the batch as its first axis, or null.
const Node* dropout_across_rows(const Graph& graph, const Values& batched);

}  // namespace solder
