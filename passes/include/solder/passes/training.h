#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "solder/passes/pass.h"

// A parameter or optimizer state `W` is an input with a stored default. Its gradient is the output
// `W.grad`; with an optimizer, its next value is the output `W.next` instead. The graph's table of
// state, in `solder/ir/state.h`, says which these are.

namespace solder {

struct GradOptions {
  /// A floating-point value of one element. By default the output named "loss", or else the only
  /// output that could be one.
  std::string loss;
  /// Names or globs of initializers and inputs. By default the weights that the loss depends on.
  std::vector<std::string> parameters;
  /// Globs of those that are not to be trained after all.
  std::vector<std::string> frozen;
  /// For globs of embeddings' tables, the row that gets no gradient, if any.
  std::map<std::string, std::optional<int64_t>> padding_rows;
  /// Takes the graph at its word. Otherwise what an exporter changed is undone, and where that
  /// cannot be done, choosing the parameters throws.
  bool as_exported = false;
};

/// A loss for a model that has none.
struct AppendedLoss {
  enum class Kind : uint8_t { cross_entropy, mean_squared_error };

  Kind kind = Kind::cross_entropy;
  /// By default the only output, or else "logits".
  std::string output;
  std::string labels = "labels";  ///< The name of the new input.
  int64_t ignore_index = -100;    ///< A label that counts for nothing.
  /// For cross-entropy. By default the second or the last, whichever alone fits the labels.
  std::optional<int64_t> class_axis;
};
/// "cross-entropy" or "mse". Empty for any other name.
std::optional<AppendedLoss::Kind> loss_kind_named(std::string_view name);
/// Adds the labels' input, and the mean loss as an output. Returns that one's name. The labels, if
/// they are at hand, help to tell the class axis.
std::string add_loss(Graph& graph, const AppendedLoss& loss, const Tensor* given_labels = nullptr);
/// Adds the outputs `<loss>.correct` and `<loss>.counted`, if the loss is a cross-entropy.
bool add_accuracy(Graph& graph, const std::string& loss);

/// The inputs whose first axis is the rows of a batch.
Values batched_inputs(const Graph& graph, const std::string& loss);
/// Unless the loss is a sum over the rows, adds the output `<loss>.divisor`: what it is a mean
/// over. Returns it, or null. Throws if the loss is neither.
Value* add_loss_divisor(Graph& graph, const std::string& loss);
/// Makes the losses of a batch's parts, and so their gradients, add up to the whole's. For that the
/// graph, which must have no grad ops, gains an input for each count over the whole batch, such as
/// that of its labels. Returns a graph with an output of each such name: one part's count.
/// Throws if the loss compares rows with each other.
Graph make_loss_additive(Graph& graph, const std::string& loss, const Values& batched);
/// A node that scales a sum over the rows by a constant, which may be the batch's size; or null.
const Node* find_built_in_divisor(const Graph& graph, const std::string& loss,
                                  const Values& batched);

/// The input that holds a cross-entropy's labels, and what they may be.
struct Labels {
  std::string input;
  int64_t classes = 0;
  std::optional<int64_t> ignored;
};
/// Empty for another loss, or if the model computes its labels or its number of classes.
std::optional<Labels> labels_of(const Graph& graph, const std::string& loss);

void turn_off_dropout(Graph& graph);
/// Turns every dropout off, and has each batch norm use its running statistics.
void set_evaluation_mode(Graph& graph);
/// Makes state of the running statistics of each batch norm that is in training mode. Returns the
/// number of such norms. A PyTorch export's variance is unbiased, unless it is taken `as_exported`.
size_t track_batch_statistics(Graph& graph, bool as_exported = false);

/// Inlines the model's own functions, and makes initializers of the weights in Constant nodes:
/// those that `options` names in full, and in a model with no other weights all that look like one.
void expose_to_training(Graph& graph, const GradOptions& options = {});

/// Undoes what a PyTorch exporter did to its module: weights that it merged for being equal come
/// apart, and what it dropped comes back: a bias of zeros, label smoothing, attention's dropout,
/// and a batch norm's training mode.
void restore_export(Graph& graph);
/// The part of that which changes no result: the merged weights and the biases.
void restore_weights(Graph& graph);

/// A weight that two layers share, with the copy that an exporter stored for one.
struct TiedWeight {
  Value* weight;
  Value* copy;
  bool is_transposed = true;  ///< If not, it is only reshaped.
};
std::vector<TiedWeight> tied_weights(const Graph& graph, bool as_exported = false);
/// Gives the copy the elements that the weight has now.
void store_tied_copy(Graph& graph, const TiedWeight& tie);

/// Replaces weights by those of a module's state, which has the module's names and layouts. Returns
/// the names that the model does not use. Throws, changing nothing, if one cannot be put in.
std::vector<std::string> store_module_weights(Graph& graph, const Tensors& given);
/// Those stored values, as the module has them. Throws if the model does not tell that.
Tensors module_weights(const Graph& graph, const std::vector<std::string>& names);

/// Which weights the exporter renamed or copied, and which are no parameters. `graph` is the model
/// before they were marked.
std::vector<std::string> export_notes(const Graph& graph,
                                      const std::vector<std::string>& parameters,
                                      bool as_exported = false);

/// The name of the loss that `requested`, which may be empty, stands for.
std::string find_loss(const Graph& graph, const std::string& requested);

/// Restores the export, and turns the parameters into inputs, so that no pass folds or merges them.
/// It computes each one's tied copy from it, and stops gradients where PyTorch does. Returns their
/// names. Throws, saying what settles it, if the file lacks what it takes to train as PyTorch does.
std::vector<std::string> mark_parameters(Graph& graph, const GradOptions& options = {});

/// Marks the parameters, adds the grad ops and an output `W.grad` for each, and raises the opset to
/// 17 if it is lower. Returns the parameters' names. If it throws, the graph is unchanged.
std::vector<std::string> differentiate(Graph& graph, const GradOptions& options = {});

struct Optimizer {
  enum class Kind : uint8_t { sgd, adamw };

  Kind kind = Kind::sgd;
  double learning_rate = 1e-3;
  /// For AdamW. The defaults are PyTorch's.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;

  double momentum = 0;   ///< For SGD.
  double clip_norm = 0;  ///< Scales all gradients down to this L2 norm, unless it is 0.
  /// Makes the rate the input `learning_rate`.
  bool takes_rate = false;
  /// The loss, if gradients are to add up over steps, until one with the input `accumulation.ends`
  /// true applies them.
  std::string accumulated_loss;
};

/// Replaces each output `W.grad` by `W.next`, and adds the optimizer's state. A 16-bit weight
/// becomes float32, and is rounded for its readers.
void add_optimizer(Graph& graph, const Optimizer& optimizer);

/// Makes the loss, which may be empty for the usual one, and the gradients those of all processes,
/// with an `AllReduce` for about each `bucket_bytes`. A process whose input `data_parallel.share`
/// is 0 adds nothing.
Pass data_parallel(const std::string& loss = "", int64_t bucket_bytes = 25 << 20);

/// One of several processes, each of which has an equal part of a flat tensor.
struct Rank {
  int64_t number = 0, of = 1;

  int64_t part_length(int64_t count) const;
  /// Where its part starts and ends. What that lacks of `part_length` is padding.
  std::pair<int64_t, int64_t> range_in(int64_t count) const;
  Tensor part_of(const Tensor& whole) const;
};

/// The whole sizes of each state of which a process has only its part.
using ShardedState = std::map<std::string, Ints, std::less<>>;
/// Leaves one process of a data-parallel graph its part of the optimizer's state and work. The
/// weights stay whole. This comes after all passes, and the result can be run but not saved.
ShardedState shard_optimizer(Graph& graph, Rank rank);

/// The weights of a model that lists every one as an input, as exporters once did. No pass may take
/// those for constants. Empty for a training graph.
Values weights_listed_as_inputs(const Graph& graph);
/// Makes a constant of each input that has a default and is neither a parameter nor state. Returns
/// their number.
size_t freeze_defaults(Graph& graph);

/// Whether it gives gradients, or updated weights.
bool is_training_graph(const Graph& graph);
/// The stored parameters that have a gradient.
Values differentiated_inputs(const Graph& graph);
/// Each state that has a next value, with that output's index.
std::vector<std::pair<Value*, size_t>> state_of(const Graph& graph);

}  // namespace solder
