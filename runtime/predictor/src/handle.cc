#include <algorithm>

#include "predictor_state.h"

namespace solder {
namespace {

using Port = PredictorState::Port;

std::string describe(const Port& port) {
  return str("{} '{}'", port.input ? "input" : "output", port.name);
}

Port& input_at(PredictorState& state, size_t index) {
  Port& port = state.ports[index];
  if (!port.input) fail("'{}' is an output, and only an input can be set", port.name);
  return port;
}

void check_sizes(const Port& port, const Ints& sizes) {
  const Type& type = port.declared;
  if (type.shape && type.rank() != std::ssize(sizes))
    fail("{} is {}, of rank {}, but was given sizes {}, of rank {}", describe(port), type,
         type.rank(), list_text(sizes), sizes.size());
  if (std::ranges::any_of(sizes, [](int64_t size) { return size < 0; }) ||
      contradict(type, {type.dtype, to_shape(sizes)}))
    fail("{} is {}, but was given sizes {}", describe(port), type, list_text(sizes));
  element_count(sizes);
}

void check_elements(const Port& port, DType right, const Ints& sizes, DType dtype,
                    const void* elements, size_t count) {
  if (dtype != right) fail("{} is {}, but was given {}", describe(port), right, dtype);
  if (std::cmp_not_equal(count, element_count(sizes)))
    fail("{} has sizes {}, so {} elements, but was given {}", describe(port), list_text(sizes),
         element_count(sizes), count);
  if (!elements && count > 0)
    fail("{} has {} elements, but was given a null pointer", describe(port), count);
}

/// An input keeps its memory for the next copy, unless a limit makes that scarce.
void release_if_limited(const PredictorState& state, Port& port) {
  if (state.model->executor_options.memory_limit_bytes != 0) port.own = nullptr;
}

const Held* carried_in(const PredictorState& state, const Port& port) {
  return port.sizes || port.carried_to.empty() ? nullptr : state.carrier.held(port.carried_to);
}

bool is_computed(PredictorState& state, const Port& port) {
  return !port.input && port.carried_to.empty() && state.carrier.executor().has_outputs();
}

/// On the device.
Tensor value_of(PredictorState& state, const Port& port) {
  if (port.data) return view_of(port.data, port.declared.dtype, *port.sizes, port.own);
  if (const Held* held = carried_in(state, port)) return state.carrier.dense(*held);
  if (!is_computed(state, port))
    fail("{} {}", describe(port), port.input ? "is not set" : "has no value until a run");
  return state.carrier.executor().output_in_place(port.name);
}

std::string kind_of_memory(const PredictorState& state) {
  return state.model->device == "cuda" ? "cuda" : "cpu";
}

void check_device(const PredictorState& state, const Port& port, const ExternalData& external) {
  const int id = state.model->device_options.id;
  if (external.device != kind_of_memory(state) || external.device_id != id)
    fail("{} is on {}:{}, but was given memory on {}:{}", describe(port), kind_of_memory(state), id,
         external.device, external.device_id);
}

}  // namespace

const std::string& Handle::name() const { return state_->ports[port_].name; }

DType Handle::dtype() const {
  const Port& port = state_->ports[port_];
  if (const Held* held = carried_in(*state_, port)) return held->dtype();
  return is_computed(*state_, port) ? state_->carrier.executor().output_type(port.name).dtype
                                    : port.declared.dtype;
}

Ints Handle::shape() const {
  const Port& port = state_->ports[port_];
  if (port.sizes) return *port.sizes;
  if (const Held* held = carried_in(*state_, port)) return held->sizes();
  if (is_computed(*state_, port)) return state_->carrier.executor().output_type(port.name).sizes();
  if (!port.declared.shape) fail("the rank of {} is not known yet", describe(port));
  Ints sizes;
  for (const Dim& dim : port.declared.dims()) sizes.push_back(dim.is_static() ? dim.value() : -1);
  return sizes;
}

void Handle::reshape(const Ints& sizes) {
  Port& port = input_at(*state_, port_);
  check_sizes(port, sizes);
  if (port.sizes != sizes) port.data = nullptr;
  port.sizes = sizes;
}

void Handle::copy_from_cpu(DType dtype, const void* elements, size_t count) {
  Port& port = input_at(*state_, port_);
  if (!port.sizes && !port.declared.is_static())
    fail("{} is {}, so it needs a reshape first", describe(port), port.declared);
  const Ints sizes = shape();
  check_elements(port, port.declared.dtype, sizes, dtype, elements, count);
  const size_t bytes = byte_size(dtype, sizes);
  port.data = nullptr;
  if (port.own_bytes != bytes) release_if_limited(*state_, port);
  if (!port.own || port.own_bytes < bytes) {
    port.own = nullptr;
    port.own = state_->carrier.executor().allocate(bytes);
    port.own_bytes = bytes;
  }
  if (bytes > 0) state_->device->upload(port.own.get(), elements, bytes);
  port.sizes = sizes;
  port.data = port.own.get();
  port.is_fresh = true;
}

void Handle::share_external_data(const ExternalData& external) {
  Port& port = input_at(*state_, port_);
  check_device(*state_, port, external);
  check_sizes(port, external.sizes);
  const int64_t count = element_count(external.sizes);
  check_elements(port, port.declared.dtype, external.sizes, external.dtype, external.data, count);
  const size_t boundary =
      external.device == "cuda" ? Device::kAlignment : byte_size(external.dtype, {});
  if (const size_t off = reinterpret_cast<uintptr_t>(external.data) % boundary;
      count > 0 && off != 0)
    fail("{} needs memory on a {}-byte boundary, but was given an address {} past one",
         describe(port), boundary, off);
  port.sizes = external.sizes;
  if (count == 0) return copy_from_cpu(external.dtype, nullptr, 0);
  port.data = external.data;
  port.is_fresh = true;
  release_if_limited(*state_, port);
}

void Handle::reset() {
  Port& port = input_at(*state_, port_);
  port.data = nullptr;
  port.sizes.reset();
  release_if_limited(*state_, port);
}

void Handle::copy_to_cpu(DType dtype, void* elements, size_t count) const {
  const Port& port = state_->ports[port_];
  const Tensor value = value_of(*state_, port);
  check_elements(port, value.dtype(), value.sizes(), dtype, elements, count);
  if (count > 0) state_->device->download(elements, value.data(), value.byte_size());
}

void Handle::check_target(const ExternalData& target, DType dtype, const Ints& sizes) const {
  const Port& port = state_->ports[port_];
  if (target.sizes != sizes)
    fail("{} has sizes {}, but was given {}", describe(port), list_text(sizes),
         list_text(target.sizes));
  check_elements(port, dtype, sizes, target.dtype, target.data, element_count(sizes));
  if (target.device != "cpu") check_device(*state_, port, target);
}

void Handle::copy_to(const ExternalData& target) const {
  const Tensor value = value_of(*state_, state_->ports[port_]);
  check_target(target, value.dtype(), value.sizes());
  void* const elements = const_cast<void*>(target.data);
  if (value.size() == 0) return;
  if (target.device == "cpu")
    return state_->device->download(elements, value.data(), value.byte_size());
  state_->device->copy(elements, value.data(), value.byte_size());
  state_->device->synchronize();
}

ExternalData Handle::in_place() const {
  const auto value = std::make_shared<Tensor>(value_of(*state_, state_->ports[port_]));
  state_->device->synchronize();
  if (!state_->ports[port_].data) state_->shown.emplace_back(value->bytes());
  return {value->data(),
          value->dtype(),
          value->sizes(),
          kind_of_memory(*state_),
          state_->model->device_options.id,
          value};
}

}  // namespace solder
