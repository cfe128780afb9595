#include <malloc.h>

#include <algorithm>

#include "predictor_state.h"
#include "solder/ir/io.h"
#include "solder/kernels/constant_cache.h"
#include "solder/passes/precision.h"

namespace solder {
namespace {

Graph graph_for(const Config& config, TensorNames& own_halves) {
  if (config.model_path.empty() == config.model_buffer.empty())
    fail("a Config needs a model_path or a model_buffer, but has {}",
         config.model_path.empty() ? "neither" : "both");
  if (config.model_buffer.empty() && !config.weights_buffer.empty())
    fail("a weights_buffer needs a model_buffer");
  std::vector<Pass> passes;
  for (const std::string& name : config.extra_passes) passes.push_back(new_pass(name));
  if (config.optimize) passes = default_passes(passes);
  std::ranges::move(precision_passes(config.precision), std::back_inserter(passes));
  PassManager manager(passes);
  for (const std::string& name : config.skipped_passes) manager.skip(name);

  Graph graph = config.model_path.empty()
                    ? deserialize_model(config.model_buffer, config.weights_buffer)
                    : load_model(config.model_path);
  if (!config.input_sizes.empty()) graph = with_input_sizes(graph, config.input_sizes);
  std::vector<std::string> outputs;
  for (const auto& output : graph.outputs()) outputs.push_back(output.name);
  own_halves = half_tensors(graph);
  manager.apply(graph);
  // Nothing here carries the state that a conversion adds.
  if (graph.outputs().size() > outputs.size()) {
    graph.keep_first_outputs(outputs.size());
    remove_dead_code(graph);
  }
  return graph;
}

/// Leaves each weight in the one form that the device reads, and lets go of the rest.
void hold_weights_once(Graph& graph, const Config& config) {
  const int64_t width = config.device == "cpu" ? make_device("cpu")->traits().panel_width : 0;
  if (width == 0) return;
  store_weights_as_panels(graph, width);
  // A data file stays mapped, with all that has been read of it, while one tensor lies in it.
  const bool has_data_file = graph.header().files.size() > 1 || !config.weights_buffer.empty();
  for (Value* value : has_data_file ? graph.sources() : Values()) {
    const Tensor* tensor = value->stored();
    const bool is_panels =
        !value->uses().empty() && value->uses()[0].node && value->uses()[0].node->is("FromPanels");
    if (tensor && !is_panels)
      graph.store(value, {tensor->dtype(), tensor->sizes(), std::string(tensor->bytes())});
  }
  malloc_trim(0);
}

/// An output that is given back as an input, where it lies, is copied before the run overwrites it.
Tensor out_of_harm(PredictorState& state, const Tensor& input) {
  const auto holds_it = [first = input.bytes().data()](std::span<const char> output) {
    return std::less_equal()(output.data(), first) &&
           std::less()(first, output.data() + output.size());
  };
  if (std::ranges::none_of(state.shown, holds_it)) return input;
  Held copy = Held::like(input, {}, state.carrier.executor());
  copy.fill(input, *state.device);
  state.device->synchronize();
  return copy.store();
}

void step(PredictorState& state, Executor& executor) {
  state.timings.clear();
  if (!state.model->profiles) return executor.step();
  for (const KernelTime& time : executor.profile_step())
    state.timings.push_back({time.op, time.node, time.seconds});
}

}  // namespace

PredictorState::PredictorState(std::shared_ptr<const Model> shared)
    : model(std::move(shared)),
      device(make_device(model->device, model->device_options)),
      carrier(model->graph, model->own_halves, device, model->executor_options) {
  for (const Value* input : model->graph.inputs()) {
    ports.push_back({input->name(), input->type(), input});
    if (input->stored()) ports.back().fallback = device->constant(*input->stored());
  }
  for (const auto& output : model->graph.outputs()) {
    if (output.listed) ports.push_back({output.name, output.value->type()});
  }
}

Predictor create_predictor(const Config& config) {
  const DeviceOptions device{.threads = config.threads,
                             .id = config.device_id,
                             .weights = std::make_shared<ConstantCache>()};
  const ExecutorOptions executor{
      .initial_pool_bytes = config.initial_pool_bytes,
      .memory_limit_bytes = config.memory_limit_bytes,
      .skipped = config.optimize ? config.skipped_passes : unfused(config.skipped_passes)};
  TensorNames own_halves;
  Graph graph = graph_for(config, own_halves);
  hold_weights_once(graph, config);
  return Predictor(std::make_shared<PredictorState>(std::make_shared<const PredictorState::Model>(
      std::move(graph), std::move(own_halves), config.device, device, executor, config.profile)));
}

Predictor Predictor::clone() const {
  return Predictor(std::make_shared<PredictorState>(state_->model));
}

std::vector<std::string> Predictor::input_names() const {
  std::vector<std::string> names;
  for (const auto& port : state_->ports) {
    if (port.input && !port.fallback) names.push_back(port.name);
  }
  return names;
}

std::vector<std::string> Predictor::output_names() const {
  std::vector<std::string> names;
  for (const auto& port : state_->ports) {
    if (!port.input && port.carried_to.empty()) names.push_back(port.name);
  }
  return names;
}

Handle Predictor::input(std::string_view name) const {
  for (size_t i = 0; i < state_->ports.size(); ++i) {
    if (state_->ports[i].input && state_->ports[i].name == name) return {state_, i};
  }
  fail("the model has no input '{}'; it takes {}", name,
       input_names().empty() ? "none" : join(input_names()));
}

Handle Predictor::output(std::string_view name) const {
  for (size_t i = 0; i < state_->ports.size(); ++i) {
    if (!state_->ports[i].input && state_->ports[i].name == name) return {state_, i};
  }
  fail("the model has no output '{}'; it gives {}", name, join(output_names()));
}

void* Predictor::stream() const { return state_->device->stream(); }

void Predictor::carry(const std::map<std::string, std::string>& inputs_by_output) {
  std::vector<CarriedPair> pairs;
  std::set<std::string> taken;
  for (const auto& [from, to] : inputs_by_output) {
    const auto& source = state_->ports[output(from).port_];
    const auto& target = state_->ports[input(to).port_];
    if (source.carried_to == to && !to.empty()) continue;
    if (!source.carried_to.empty())
      fail("output '{}' is carried to '{}' already", from, source.carried_to);
    if (!target.carried_to.empty() || !taken.insert(to).second)
      fail("two outputs cannot be carried to input '{}'", to);
    if (contradict(source.declared, target.declared))
      fail("output '{}' is {}, so it cannot be carried to input '{}', which is {}", from,
           source.declared, to, target.declared);
    pairs.push_back({from, to});
  }
  state_->carrier.carry(pairs);
  for (const auto& [from, to] : pairs) {
    PredictorState::Port& target = state_->ports[input(to).port_];
    state_->ports[output(from).port_].carried_to = target.carried_to = to;
    if (state_->carrier.held(to) && !target.is_fresh) input(to).reset();
  }
}

void Predictor::run_into(const std::map<std::string, ExternalData>& targets) {
  PredictorState& state = *state_;
  for (const auto& [name, target] : targets) {
    if (!state.ports[output(name).port_].carried_to.empty())
      fail("output '{}' is carried, so it can only be read after the run", name);
  }

  Tensors lent;
  for (const auto& port : state.ports) {
    if (!port.input || (!port.sizes && state.carrier.held(port.name))) continue;
    if (port.data) {
      lent[port.name] = out_of_harm(state, view_of(port.data, port.declared.dtype, *port.sizes));
    } else if (port.fallback && !port.sizes) {
      lent[port.name] =
          view_of(port.fallback.get(), port.declared.dtype, port.input->stored()->sizes());
    } else {
      fail("input '{}' ({}) is not set", port.name, port.declared);
    }
  }
  state.carrier.run(lent, [&](Executor& executor) {
    step(state, executor);
    for (const auto& [name, target] : targets) {
      const Type type = executor.output_type(name);
      output(name).check_target(target, type.dtype, type.sizes());
    }
  });
  state.shown.clear();
  for (const auto& [name, target] : targets) output(name).copy_to(target);
  for (auto& port : state.ports) {
    port.is_fresh = false;
    if (!port.input || port.carried_to.empty()) continue;
    port.data = nullptr;
    port.own = nullptr;
    port.sizes.reset();
  }
}

const std::vector<Predictor::Timing>& Predictor::profile() const { return state_->timings; }

}  // namespace solder
