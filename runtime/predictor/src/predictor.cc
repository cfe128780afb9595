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

Tensor view_of(const void* data, DType dtype, const Ints& sizes) {
  return {
      dtype, sizes,
      std::shared_ptr<char>(std::shared_ptr<void>(), static_cast<char*>(const_cast<void*>(data))),
      byte_size(dtype, sizes)};
}

}  // namespace

PredictorState::PredictorState(std::shared_ptr<const Model> shared)
    : model(std::move(shared)),
      device(make_device(model->device, model->device_options)),
      overflow(model->graph, model->own_halves, device, model->executor_options),
      executor(overflow.graph(), device, model->executor_options) {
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
    if (!port.input) names.push_back(port.name);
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

void Predictor::run() {
  PredictorState& state = *state_;

  Tensors lent;
  for (const auto& port : state.ports) {
    if (port.data) {
      lent[port.name] = view_of(port.data, port.declared.dtype, *port.sizes);
    } else if (port.fallback && !port.sizes) {
      lent[port.name] =
          view_of(port.fallback.get(), port.declared.dtype, port.input->stored()->sizes());
    } else if (port.input) {
      fail("input '{}' ({}) is not set", port.name, port.declared);
    }
  }
  state.executor.set_inputs({}, lent);
  state.timings.clear();
  if (state.model->profiles) {
    for (const KernelTime& time : state.executor.profile_step())
      state.timings.push_back({time.op, time.node, time.seconds});
  } else {
    state.executor.step();
  }
  state.overflow.after_step(state.executor, {}, lent);
}

const std::vector<Predictor::Timing>& Predictor::profile() const { return state_->timings; }

}  // namespace solder
