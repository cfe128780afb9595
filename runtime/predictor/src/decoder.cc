#include "decoder.h"

#include <algorithm>
#include <cmath>

namespace solder {
namespace {

int64_t capacity_for(int64_t rows) {
  constexpr int64_t kUnit = 128;
  return (rows + rows / 4 + kUnit - 1) / kUnit * kUnit;
}

ExecutorOptions carrying(ExecutorOptions options) {
  options.carry_state = true;
  return options;
}

}  // namespace

Decoder::Decoder(GrowingStep step, int64_t growth, std::string alarm, const Executor& sibling,
                 std::shared_ptr<Device> device, const ExecutorOptions& options)
    : caches_(std::move(step.caches)),
      growth_(growth),
      alarm_(std::move(alarm)),
      device_(std::move(device)),
      prologue_inputs_(inputs_of(step.prologue)),
      main_inputs_(inputs_of(step.main)),
      prologue_(step.prologue, device_->traits().computes_on_host ? device_ : make_device("cpu"),
                {.skipped = unfused(options.skipped)}),
      main_(sibling.beside(std::move(step.main), carrying(options))) {
  for (const Graph::Output& output : step.prologue.outputs()) handed_.push_back({output.name});
}

std::vector<Decoder::Input> Decoder::inputs_of(const Graph& graph) {
  const auto reads_sizes = [](const Use& use) { return use.node && use.node->is("Shape"); };
  std::vector<Input> inputs;
  for (const Value* input : graph.inputs())
    inputs.push_back({input->name(), !std::ranges::all_of(input->uses(), reads_sizes)});
  return inputs;
}

bool Decoder::grows(std::string_view input) const {
  return std::ranges::count(caches_, input, &GrowingCache::input) > 0;
}

void Decoder::prepare(Tensors lent, HeldInputs& held) {
  const Held& first = held.at(caches_[0].input);
  const int64_t needed = first.sizes()[GrowingCache::kAxis] + growth_;
  const int64_t capacity = first.capacity() >= needed ? first.capacity() : capacity_for(needed);
  for (const auto& [input, store] : caches_) {
    Held& cache = held.at(input);
    if (cache.capacity() != capacity) cache = cache.with_capacity(capacity, main_, *device_);
    lent[store] = cache.store();
    lent[input] = view_of(cache.store().data(), cache.dtype(), cache.sizes());
  }
  run_prologue(lent);
  for (Handed& handed : handed_) lent[handed.name] = hand_on(handed);
  Tensors own;
  for (const Input& input : main_inputs_) own.insert(lent.extract(input.name));
  main_.set_inputs({}, own);
}

void Decoder::check_for_overflow() const {
  if (!alarm_.empty() && !std::isfinite(main_.output(alarm_).at(0))) fail("a tensor is not finite");
}

void Decoder::finish(HeldInputs& held) const {
  for (const GrowingCache& cache : caches_) held.at(cache.input).grow(growth_);
}

void Decoder::run_prologue(const Tensors& all) {
  Tensors on_host;
  for (const auto& [name, is_read] : prologue_inputs_) {
    const Tensor& tensor = all.at(name);
    Tensor& own = on_host[name] = tensor;
    if (!is_read || tensor.size() == 0 || device_->traits().computes_on_host) continue;
    own = Tensor(tensor.dtype(), tensor.sizes());
    device_->download(own.mutable_data(), tensor.data(), tensor.byte_size());
  }
  prologue_.set_inputs({}, on_host);
  prologue_.step();
}

Tensor Decoder::hand_on(Handed& handed) {
  const Tensor result = prologue_.output_in_place(handed.name);
  if (!handed.memory || handed.bytes < result.byte_size()) {
    handed.memory = main_.allocate(result.byte_size());
    handed.bytes = result.byte_size();
  }
  if (result.byte_size() > 0)
    device_->upload(handed.memory.get(), result.data(), result.byte_size());
  return view_of(handed.memory.get(), result.dtype(), result.sizes());
}

}  // namespace solder
