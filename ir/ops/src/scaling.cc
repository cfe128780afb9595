#include "solder/ir/scaling.h"

#include <algorithm>
#include <cmath>

#include "solder/ir/scale_rule.h"
#include "solder/ir/state.h"

namespace solder {
namespace {

constexpr int kFloat8Opset = 19;

Tensor times(const Tensor& x, float factor, DType dtype) {
  Tensor y(dtype, x.sizes());
  for (int64_t i = 0, count = x.size(); i < count; ++i)
    y.set(i, static_cast<float>(x.at(i)) * factor);
  return y;
}

}  // namespace

void ScalingRecipe::check() const {
  if (window < 1 || window > 1 << 16) fail("a scaling window of {} is not from 1 to 65536", window);
  if (margin < 0 || margin > 30) fail("a scaling margin of {} is not from 0 to 30", margin);
}

ScalingRecipe ScalingRecipe::of(const Attributes& attributes) {
  const ScalingRecipe recipe{.margin = attributes.get_or<int64_t>("margin", 0),
                             .power_of_two = attributes.get_or<int64_t>("power_of_two", 0) != 0};
  recipe.check();
  return recipe;
}

void ScalingRecipe::write(Attributes& attributes) const {
  attributes.set("margin", margin);
  attributes.set("power_of_two", power_of_two);
}

Scaling Scaling::of(const Tensor& state) {
  if (state.dtype() != DType::float32 || state.size() <= kHistory)
    fail("{} is not a scaling state", Type::of(state));
  const auto* numbers = static_cast<const float*>(state.data());
  return {numbers[kScale], numbers[kInverse], {numbers + kHistory, numbers + state.size()}};
}

Tensor Scaling::state() const {
  std::vector<double> numbers = {scale, inverse_scale};
  numbers.insert(numbers.end(), history.begin(), history.end());
  return Tensor::of(DType::float32, {std::ssize(numbers)}, numbers);
}

ScaledTensor ScaledTensor::of(const Tensor& real, DType dtype, const ScalingRecipe& recipe) {
  recipe.check();
  if (dtype != DType::float16 && !is_float8(dtype)) fail("a scaled tensor cannot be {}", dtype);
  float amax = 0;
  for (int64_t i = 0, count = real.size(); i < count && !std::isnan(amax); ++i)
    amax = std::max(std::abs(static_cast<float>(real.at(i))), amax);
  const Tensor empty = Scaling{.history = std::vector<float>(recipe.window)}.state();
  Tensor state(DType::float32, empty.sizes());
  const ScaleRule rule{static_cast<float>(largest(dtype)), static_cast<int>(recipe.window),
                       static_cast<int>(recipe.margin), recipe.power_of_two};
  rule.update(static_cast<const float*>(empty.data()), amax,
              static_cast<float*>(state.mutable_data()));
  const Scaling scaling = Scaling::of(state);
  return {times(real, scaling.scale, dtype), scaling};
}

Tensor ScaledTensor::real() const { return times(data, scaling.inverse_scale, DType::float32); }

Operand Operand::add(Builder& builder, const std::string& name, const ScaledTensor& tensor) {
  return {builder(builder.graph().add_initializer(name, tensor.data)),
          builder(builder.graph().add_initializer(name + ".scaling", tensor.scaling.state()))};
}

Fp8State Fp8State::add(Builder& builder, const std::string& name, const ScalingRecipe& recipe) {
  recipe.check();
  Graph& graph = builder.graph();
  graph.header().opset = std::max(graph.header().opset, kFloat8Opset);
  const auto state = [&](StateRole role) {
    const Scaling empty{.history = std::vector<float>(recipe.window)};
    return builder(add_state(graph, role, empty.state(), name));
  };
  return {state(StateRole::fp8_input), state(StateRole::fp8_weight), state(StateRole::fp8_gradient),
          recipe};
}

Expr linear(const Operand& x, const Operand& w, Expr b, const std::optional<Fp8State>& state,
            bool transposed) {
  if (!x.data) fail("a linear layer needs an input");
  if (!w.data) fail("a linear layer needs a weight");
  if (x.scaling) fail("the input of a linear layer cannot be a scaled tensor");
  if (w.scaling && !state) fail("a scaled weight needs a scaling state");
  Attributes attributes = {{"transposed", transposed}};
  if (!state) return emit("Linear", {x.data, w.data, b}, attributes);

  for (const Expr& scaling : {state->input, state->weight, state->gradient}) {
    if (!scaling->uses().empty()) fail("{} is the state of another layer", *scaling.value());
  }
  state->recipe.write(attributes);
  const Expr weight =
      w.scaling ? cast(emit("Unscale", {w.data, w.scaling}), x.data->dtype()) : w.data;
  const Exprs y =
      emit("Fp8Linear", {x.data, weight, b, state->input, state->weight, state->gradient},
           attributes, {true, true, true});
  Graph& graph = x.data.builder().graph();
  set_next(graph, *state->input.value(), y[1].value());
  set_next(graph, *state->weight.value(), y[2].value());
  return y[0];
}

Value* unscaled(Value* data) {
  const auto uses = data->uses();
  const bool is_scaled = std::ranges::any_of(
      uses, [](const Use& use) { return use.node && use.node->is("Unscale") && use.index == 0; });
  if (is_scaled && uses.size() > 1) fail("the scaled tensor {} must have just one reader", *data);
  return is_scaled ? uses[0].node->output() : data;
}

void unscale_weights(const Graph& graph, Tensors& outputs) {
  const StateTable& table = graph.header().state;
  for (const auto& [name, entry] : table) {
    if (entry.role != StateRole::weight_scaling || !table.contains(entry.owner)) continue;
    const auto weight = outputs.find(table.at(entry.owner).next);
    const auto scaling = outputs.find(entry.next);
    if (weight != outputs.end() && scaling != outputs.end())
      weight->second = ScaledTensor{weight->second, Scaling::of(scaling->second)}.real();
  }
}

}  // namespace solder
