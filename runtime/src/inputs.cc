// Checks the inputs that a user gives, and makes up those that are missing.
#include "inputs.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <unordered_set>

#include "solder/ir/op.h"

namespace solder {
namespace {

/// The smallest table that `input` indexes, directly or by way of ops that only move it.
std::optional<int64_t> index_limit(const Value& input) {
  std::optional<int64_t> limit;
  std::vector<const Value*> pending{&input};
  std::unordered_set<const Value*> seen;
  while (!pending.empty()) {
    const Value* value = pending.back();
    pending.pop_back();
    if (!value || !seen.insert(value).second) continue;
    for (const auto& [node, slot] : value->uses()) {
      if (!node || !node->def()) continue;
      const bool is_loss = node->is("SoftmaxCrossEntropyLoss");
      if (slot == 0 && (node->def()->moves_data || node->is("Cast"))) {
        pending.insert(pending.end(), node->outputs().begin(), node->outputs().end());
      } else if (slot == 1 && (is_loss || node->is("Gather") || node->is("GatherElements")) &&
                 node->input(0)->type().shape) {
        const Dim& rows =
            node->input(0)->type().dim(is_loss ? 1 : node->attributes().integer("axis"));
        const int64_t size = rows.is_static() ? rows.value() : 1;
        limit = std::min(limit.value_or(size), size);
      }
    }
  }
  return limit;
}

/// The lengths that a decoder joins: of its key-value cache, and of the new tokens.
std::optional<Shape> cached_lengths(const Graph& graph) {
  for (const Value* input : graph.inputs()) {
    for (const auto& [node, slot] : input->uses()) {
      if (!node || !node->is("Concat") || node->inputs().size() != 2 ||
          !node->output()->type().shape)
        continue;
      const int64_t axis = node->attributes().integer("axis");
      Shape lengths = {node->input(0)->type().dim(axis), node->input(1)->type().dim(axis)};
      if (is_float(input->dtype()) && !lengths[0].name().empty() &&
          (lengths[1].is_static() || !lengths[1].name().empty()))
        return lengths;
    }
  }
  return std::nullopt;
}

/// A decoder's mask spans the cache and the new tokens, though its axis has a name of its own.
void size_decoder_mask(const Graph& graph, AxisSizes& axes) {
  const std::optional<Shape> lengths = cached_lengths(graph);
  if (!lengths) return;
  for (const Value* input : graph.inputs()) {
    const Type& type = input->type();
    if (is_float(type.dtype) || !type.shape || type.rank() != 2 || type.dim(1).name().empty() ||
        std::ranges::count(*lengths, type.dim(1)) > 0)
      continue;
    axes.prefer(type.dim(1),
                axes.choose((*lengths)[0], *input) + axes.choose((*lengths)[1], *input), *input);
  }
}

/// A mask means nothing with other numbers than 0 and 1.
bool is_plain_integer(const Value& input) {
  return is_integral(input.dtype()) && input.dtype() != DType::boolean &&
         input.name().find("mask") == std::string::npos && !index_limit(input);
}

bool is_flag(const Value& input, const Ints& sizes) {
  return is_integral(input.dtype()) && (sizes.empty() || sizes.back() == 1) && !index_limit(input);
}

Tensor generate(const Value& input, const Ints& sizes, Integers integers, std::mt19937_64& random) {
  if (!is_numeric(input.dtype()))
    fail("cannot make up input {}: it is not a tensor of numbers", input);
  Tensor tensor(input.dtype(), sizes);
  if (integers == Integers::flags_off && is_flag(input, sizes)) return tensor;
  const std::optional<int64_t> limit = is_float(input.dtype()) ? std::nullopt : index_limit(input);
  const bool has_digits = integers == Integers::digits && is_plain_integer(input);
  const int64_t row = sizes.empty() ? 1 : sizes.back();
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    const double uniform = static_cast<double>(random() >> 11) * 0x1p-53;
    if (is_float(input.dtype())) {
      tensor.set(i, 2 * uniform - 1);
    } else if (limit) {
      tensor.set(i, uniform * std::min(static_cast<double>(*limit),
                                       std::ldexp(1, bits(input.dtype()) - 1)));
    } else if (has_digits) {
      tensor.set(i, std::floor(1 + 9 * uniform) * (random() % 2 == 0 ? 1 : -1));
    } else {
      // Most likely a mask. Whichever value hides a position, no row is hidden entirely.
      tensor.set(i, i % row == 0 || (i % row > 1 && uniform < 0.75) ? 1 : 0);
    }
  }
  return tensor;
}

}  // namespace

void AxisSizes::bind(const Value& input, const Ints& sizes) {
  const Type& type = input.type();
  if (contradict(type, {type.dtype, to_shape(sizes)}))
    fail("input {} is {}, but was given sizes {}", input, type, list_text(sizes));
  for (size_t axis = 0; type.shape && axis < sizes.size(); ++axis) {
    const std::string name = type.dims()[axis].name();
    if (name.empty()) continue;
    const auto& [size, setter] = named_.try_emplace(name, sizes[axis], input.name()).first->second;
    if (size != sizes[axis])
      fail("axis '{}' is {} in input '{}', but {} in input {}", name, size, setter, sizes[axis],
           input);
  }
}

std::optional<Shape> AxisSizes::pinned(const Type& type) const {
  std::optional<Shape> shape = type.shape;
  for (size_t axis = 0; shape && axis < shape->size(); ++axis) {
    if (const auto found = named_.find((*shape)[axis].name()); found != named_.end())
      (*shape)[axis] = found->second.first;
  }
  return shape;
}

int64_t AxisSizes::prefer(const Dim& dim, int64_t size, const Value& input) {
  return named_.try_emplace(dim.name(), size, input.name()).first->second.first;
}

int64_t AxisSizes::choose(const Dim& dim, const Value& input) {
  if (dim.is_static()) return dim.value();
  return prefer(dim, named_.contains(dim.name()) ? 0 : choices[chosen_++ % choices.size()], input);
}

Ints AxisSizes::choose(const Value& input) {
  if (!input.type().shape) fail("cannot make up input {}: its rank is not declared", input);
  Ints sizes;
  for (const Dim& dim : input.type().dims()) {
    // Nameless axes at one place, in different inputs, are most often the same axis.
    const bool is_nameless = !dim.is_static() && dim.name().empty();
    sizes.push_back(is_nameless ? choices[sizes.size() % choices.size()] : choose(dim, input));
  }
  return sizes;
}

const Value& input_named(const Graph& graph, std::string_view name) {
  std::vector<std::string> names;
  for (const Value* input : graph.inputs()) {
    if (input->name() == name) return *input;
    if (!input->stored()) names.push_back(input->name());
  }
  fail("the model has no input '{}'; it takes {}", name, names.empty() ? "none" : join(names));
}

AxisSizes check_inputs(const Graph& graph, const Tensors& inputs) {
  AxisSizes axes;
  for (const auto& [name, tensor] : inputs) {
    const Value& input = input_named(graph, name);
    if (tensor.dtype() != input.dtype())
      fail("input {} is {}, but was given {}", input, input.dtype(), tensor.dtype());
    axes.bind(input, tensor.sizes());
  }
  return axes;
}

void pin_shapes(Graph& graph, const InputSizes& sizes) {
  AxisSizes axes;
  for (const auto& [name, chosen] : sizes) axes.bind(input_named(graph, name), chosen);
  for (Value* input : graph.inputs()) {
    const auto chosen = sizes.find(input->name());
    graph.set_type(input, {input->dtype(), chosen != sizes.end() ? to_shape(chosen->second)
                                                                 : axes.pinned(input->type())});
  }
  infer_types(graph);
}

InputSizes choose_sizes(const Graph& graph, const InputSizes& sizes, const Tensors& given,
                        const Ints& choices) {
  AxisSizes axes = check_inputs(graph, given);
  axes.choices = choices;
  for (const auto& [name, chosen] : sizes) axes.bind(input_named(graph, name), chosen);
  size_decoder_mask(graph, axes);
  InputSizes all;
  for (const Value* input : graph.inputs()) {
    if (input->stored() || given.contains(input->name())) continue;
    const auto chosen = sizes.find(input->name());
    all[input->name()] = chosen != sizes.end() ? chosen->second : axes.choose(*input);
  }
  return all;
}

bool changes_any(Integers integers, const Graph& graph, const InputSizes& sizes) {
  return std::ranges::any_of(graph.inputs(), [&](const Value* input) {
    const auto chosen = sizes.find(input->name());
    if (chosen == sizes.end()) return false;
    return integers == Integers::digits ? is_plain_integer(*input)
                                        : is_flag(*input, chosen->second);
  });
}

Tensors make_up_inputs(const Graph& graph, const InputSizes& sizes, uint64_t seed, Tensors given,
                       Integers integers) {
  size_t bytes = 0;
  for (const auto& [name, chosen] : sizes) {
    bytes += byte_size(input_named(graph, name).dtype(), chosen);
    if (bytes > limits::memory() / 8)
      fail("cannot make up input '{}': {} bytes are more than an eighth of the memory", name,
           bytes);
  }
  std::mt19937_64 random(seed);
  for (const Value* input : graph.inputs()) {
    if (const auto chosen = sizes.find(input->name()); chosen != sizes.end())
      given[input->name()] = generate(*input, chosen->second, integers, random);
  }
  return given;
}

Tensors generate_inputs(const Graph& graph, const InputSizes& sizes, uint64_t seed, Tensors given) {
  const InputSizes all = choose_sizes(graph, sizes, given, AxisSizes().choices);
  return make_up_inputs(graph, all, seed, std::move(given));
}

}  // namespace solder
