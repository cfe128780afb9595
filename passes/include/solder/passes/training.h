#pragma once

#include <string>
#include <utility>
#include <vector>

#include "solder/ir/graph.h"

// A parameter or optimizer state `W` is an input with a stored default. Its gradient is the output
// `W.grad`; with an optimizer, its next value is the output `W.next` instead.

namespace solder {

struct GradOptions {
  /// A floating-point value of one element. By default the output named "loss", or else the only
  /// output that could be one.
  std::string loss;
  /// Names or globs of initializers and inputs. By default the floating-point, non-scalar
  /// initializers that the loss depends on.
  std::vector<std::string> parameters;
};

/// The name of the loss that `requested`, which may be empty, stands for.
std::string find_loss(const Graph& graph, const std::string& requested);

/// Turns the parameters into inputs, so that no pass folds or merges them. Returns their names.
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
};

/// Replaces each output `W.grad` by `W.next`, and adds the optimizer's state.
void add_optimizer(Graph& graph, const Optimizer& optimizer);

/// The weights of a model that lists every one as an input, as exporters once did. No pass may take
/// those for constants. Empty for a training graph.
Values weights_listed_as_inputs(const Graph& graph);
/// Makes a constant of each input that has a default and is neither a parameter nor state. Returns
/// their number.
size_t freeze_defaults(Graph& graph);

/// Whether it gives gradients, or updated weights.
bool is_training_graph(const Graph& graph);
/// The inputs `W` that have an output `W.grad`.
Values differentiated_inputs(const Graph& graph);
/// Each input `W` that has an output `W.next`, with that output's index.
std::vector<std::pair<Value*, size_t>> state_of(const Graph& graph);

}  // namespace solder
