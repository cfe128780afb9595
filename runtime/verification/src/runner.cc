#include "runner.h"

#include <algorithm>

#include "pool.h"
#include "solder/ir/random_ops.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

class OwnRunner final : public Runner {
 public:
  OwnRunner(Graph graph, std::shared_ptr<Device> device, uint64_t seed, Fusing fusing)
      : graph_(std::move(graph)),
        device_(std::move(device)),
        settings_{
            .seed = seed,
            .carry_state = !state_of(graph_).empty(),
            .memory_limit_bytes = device_->traits().computes_on_host ? limits::memory() / 3 : 0,
            .most_trips = limits::kTripsWhileVerifying,
            .skipped = fusing == Fusing::as_usual ? std::vector<std::string>() : unfused()},
        remembers_(
            !state_of(graph_).empty() ||
            !std::ranges::all_of(graph_.nodes(), [](Node* node) { return is_pure(*node); })) {}

  Tensors step(int step, const Tensors& inputs) override {
    try {
      if (step == 0) prepare(inputs);
      has_run_ = true;
      executor_->step();
      return executor_->outputs();
    } catch (const Pool::Exhausted& error) {
      throw BeyondReach(error.what());
    }
  }

  void prepare(const Tensors& inputs) override {
    // Otherwise it is as good as new, and keeps the weights that it has packed.
    if (!executor_ || (remembers_ && has_run_)) executor_.emplace(graph_, device_, settings_);
    has_run_ = false;
    executor_->set_inputs(inputs);
  }

  double flops() const override { return has_run_ ? executor_->plan_summary().flops : 0; }

 private:
  Graph graph_;
  std::shared_ptr<Device> device_;
  ExecutorOptions settings_;
  bool remembers_, has_run_ = false;
  std::optional<Executor> executor_;
};

}  // namespace

std::unique_ptr<Runner> own_runner(const Graph& graph, std::shared_ptr<Device> device,
                                   uint64_t seed, Fusing fusing) {
  return std::make_unique<OwnRunner>(graph, std::move(device), seed, fusing);
}

bool has_live_dropout(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [](const Node* node) { return draws_a_mask(*node); });
}

}  // namespace solder
