#pragma once

#include <functional>

#include "solder/runtime/executor.h"

namespace solder {

/// Adds up, over the parts of a batch, the counts that an additive loss needs of the whole.
class Totals {
 public:
  /// `counting` comes from `make_loss_additive`.
  Totals(Graph counting, std::shared_ptr<Device> device);

  /// What the parts' inputs must fit.
  const Graph& graph() const { return graph_; }
  void add(const Tensors& part);
  /// Those of all processes since the last call, by the names of the inputs that take them.
  /// `collective` may be null. A process that has added none needs `any_part` for their shapes.
  Tensors take(Collective* collective, const std::function<Tensors()>& any_part);

 private:
  Graph graph_;
  Executor executor_;
  std::map<std::string, std::vector<double>> sums_;
  Tensors last_;
};

}  // namespace solder
