#include "solder/runtime/executor.h"

#include <algorithm>

#include "cuts.h"
#include "lacks.h"
#include "segment.h"
#include "solder/ir/state.h"
#include "solder/kernels/link.h"

namespace solder {
namespace {

Graph to_be_run(Graph graph, const ExecutorOptions& options) {
  remove_dead_code(graph);
  StateTable& table = graph.header().state;
  if (options.carry_state && table.empty()) table = state_by_names(graph);
  return graph;
}

}  // namespace

/// A graph starts as one segment, which is cut where planning finds a node that waits for data. The
/// first segment holds all of the graph's inputs.
class Executor::State {
 public:
  State(Graph graph, std::shared_ptr<Device> device, ExecutorOptions options,
        const Pool* pool = nullptr)
      : device_(std::move(device)),
        options_(std::move(options)),
        link_(options_.collective ? device_->link(options_.collective) : nullptr),
        pool_(pool ? *pool
                   : Pool(device_, options_.initial_pool_bytes, options_.memory_limit_bytes)) {
    segments_.push_back(new_segment(to_be_run(std::move(graph), options_)));
    for (const Value* input : first().graph().inputs())
      input_places_.emplace(input->name(), input_places_.size());
    for (const Graph::Output& output : first().graph().outputs()) {
      if (output.listed) listed_.push_back(output.name);
    }
  }

  std::unique_ptr<State> beside(Graph graph, const ExecutorOptions& options) const {
    return std::make_unique<State>(std::move(graph), device_, options, &pool_);
  }

  Segment& first() const { return *segments_.front(); }
  const std::vector<std::string>& listed_outputs() const { return listed_; }
  bool has_run() const { return std::ranges::all_of(segments_, &Segment::has_run); }

  void set_inputs(const Tensors& given, const Tensors& lent) {
    prepare(0, [&](Segment& segment) { segment.set_inputs(given, lent); });
  }

  void set_shard(Shard shard) {
    shard_ = shard;
    for (const auto& segment : segments_) segment->set_shard(shard);
  }

  void step(const std::function<void(const BoundStep&, BoundStep::Start)>& run) {
    for (size_t i = 1; i < segments_.size(); ++i) segments_[i]->forget_run();
    first().step(run);
    for (size_t i = 1; i < segments_.size(); ++i) {
      prepare(i, [&](Segment& segment) { segment.set_inputs({}, handed_to(segment)); });
      segments_[i]->step(run);
    }
    ++options_.first_step;
  }

  /// The segment that has that output, and where.
  std::pair<const Segment*, size_t> find_output(std::string_view name) const {
    for (const auto& segment : segments_) {
      if (const auto index = segment->graph().output_index(name)) return {segment.get(), *index};
    }
    fail("the model has no output '{}'", name);
  }

  std::pair<const BoundStep*, size_t> computed_output(std::string_view name) const {
    const auto [segment, index] = find_output(name);
    if (!has_run()) fail("there are no outputs until a step has run");
    return {&segment->plan(), index};
  }

  const PlanSummary& summary() {
    summary_ = first().plan().summary();
    for (size_t i = 1; i < segments_.size() && segments_[i]->has_plan(); ++i) {
      const BoundStep& plan = segments_[i]->plan();
      summary_.kernels += plan.summary().kernels;
      summary_.arena_bytes += plan.summary().arena_bytes;
      summary_.peak_bytes += plan.summary().arena_bytes + plan.constant_bytes();
      summary_.flops += plan.summary().flops;
    }
    return summary_;
  }

 private:
  std::unique_ptr<Segment> new_segment(Graph graph) {
    auto segment =
        std::make_unique<Segment>(std::move(graph), device_, pool_, link_.get(), options_);
    segment->set_shard(shard_);
    return segment;
  }

  Tensors handed_to(const Segment& segment) const {
    Tensors handed;
    for (const Value* input : segment.graph().inputs()) {
      if (const auto own = input_places_.find(input->name()); own != input_places_.end()) {
        handed[input->name()] = first().input_in_place(own->second);
      } else {
        const auto [earlier, index] = find_output(input->name());
        handed[input->name()] = earlier->plan().output_in_place(index);
      }
    }
    return handed;
  }

  void prepare(size_t i, const std::function<void(Segment&)>& feed) {
    feed(*segments_[i]);
    try {
      while (const std::optional<InputsNeeded> needed = segments_[i]->prepare()) {
        if (cut(i, *needed)) {
          feed(*segments_[i]);
        } else {
          segments_[i]->plan_by_values(*needed);
        }
      }
    } catch (const Unsupported& first_lack) {
      std::vector<const Graph*> graphs;
      for (const auto& segment : segments_) graphs.push_back(&segment->graph());
      refuse_with_all_lacks(first_lack, graphs);
    }
  }

  /// Whether they are settings, such as a count or a flag, which take few values.
  bool are_settings(const Graph& graph, const InputsNeeded& needed) const {
    constexpr int64_t kLongestSetting = 8;
    return needed.is_simple && std::ranges::all_of(needed.indices, [&](size_t index) {
             const Value& input = *graph.inputs()[index];
             return input_places_.contains(input.name()) && input.type().is_static() &&
                    element_count(input.type().sizes()) <= kLongestSetting;
           });
  }

  bool cut(size_t i, const InputsNeeded& needed) {
    const Graph& graph = segments_[i]->graph();
    const bool has_state = options_.carry_state && !graph.header().state.empty();
    if (has_state || !needed.waiting || are_settings(graph, needed)) return false;
    std::optional<Cut> cut =
        cut_around(graph, *needed.waiting, [this](const Value& value) { return new_name(value); });
    if (!cut) return false;
    std::vector<std::unique_ptr<Segment>> parts;
    for (Graph* part : {&cut->before, &cut->at, &cut->after}) {
      if (!part->outputs().empty() || (i == 0 && parts.empty()))
        parts.push_back(new_segment(std::move(*part)));
    }
    segments_.insert(segments_.erase(segments_.begin() + static_cast<ptrdiff_t>(i)),
                     std::move_iterator(parts.begin()), std::move_iterator(parts.end()));
    return true;
  }

  std::string new_name(const Value& value) {
    while (true) {
      std::string name = str("{} ({})", value.name(), ++names_given_);
      const auto has_it = [&](const auto& segment) { return segment->graph().has_output(name); };
      if (!input_places_.contains(name) && std::ranges::none_of(segments_, has_it)) return name;
    }
  }

  std::shared_ptr<Device> device_;
  ExecutorOptions options_;  // For a segment that is made now.
  std::unique_ptr<Link> link_;
  Pool pool_;
  Shard shard_;
  std::vector<std::unique_ptr<Segment>> segments_;
  std::map<std::string, size_t, std::less<>> input_places_;
  std::vector<std::string> listed_;
  size_t names_given_ = 0;
  PlanSummary summary_;
};

Executor::Executor(Graph graph, std::shared_ptr<Device> device, const ExecutorOptions& options)
    : state_(std::make_unique<State>(std::move(graph), std::move(device), options)) {}
Executor::Executor(std::unique_ptr<State> state) : state_(std::move(state)) {}
Executor::Executor(Executor&&) noexcept = default;
Executor& Executor::operator=(Executor&&) noexcept = default;
Executor::~Executor() = default;

Executor Executor::beside(Graph graph, const ExecutorOptions& options) const {
  return Executor(state_->beside(std::move(graph), options));
}

void Executor::set_inputs(const Tensors& inputs, const Tensors& lent) {
  state_->set_inputs(inputs, lent);
}
void Executor::set_state(std::string_view name, const Tensor& tensor) {
  state_->first().set_state(name, tensor);
}
Tensor Executor::state_in_place(std::string_view name) const {
  return state_->first().state_in_place(name);
}
void Executor::set_shard(Shard shard) { state_->set_shard(shard); }
Memory Executor::allocate(size_t bytes) { return state_->first().allocate(bytes); }
void Executor::step() {
  state_->step([](const BoundStep& plan, BoundStep::Start start) { plan.run(start); });
}

std::vector<KernelTime> Executor::profile_step() {
  std::vector<KernelTime> times;
  state_->step([&](const BoundStep& plan, BoundStep::Start start) {
    const double elapsed = times.empty() ? 0 : times.back().start + times.back().seconds;
    for (KernelTime& time : plan.run_timed(start))
      times.emplace_back(std::move(time)).start += elapsed;
  });
  return times;
}
const PlanSummary& Executor::plan_summary() const { return state_->summary(); }

bool Executor::has_outputs() const { return state_->has_run(); }

Type Executor::output_type(std::string_view name) const {
  const auto [plan, index] = state_->computed_output(name);
  return plan->output_type(index);
}

Tensor Executor::output_in_place(std::string_view name) const {
  const auto [plan, index] = state_->computed_output(name);
  return plan->output_in_place(index);
}

void Executor::read_output(std::string_view name, void* host) const {
  const auto [plan, index] = state_->computed_output(name);
  plan->download(index, host);
}

Tensor Executor::output(std::string_view name) const {
  const Type type = output_type(name);
  Tensor tensor(type.dtype, type.sizes());
  read_output(name, tensor.mutable_data());
  return tensor;
}

Tensors Executor::outputs() const {
  Tensors tensors;
  for (const std::string& name : state_->listed_outputs()) tensors[name] = output(name);
  return tensors;
}

Tensors Executor::run(const Tensors& inputs) {
  set_inputs(inputs);
  step();
  return outputs();
}

}  // namespace solder
