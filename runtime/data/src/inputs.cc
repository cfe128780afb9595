// Checks the inputs that a user gives, and chooses sizes for those that are missing.
#include "inputs.h"

#include <algorithm>
#include <set>
#include "solder/ir/op_attributes.h"

namespace solder {
namespace {

/// The lengths that a decoder joins: of its key-value cache, and of the new tokens.
std::optional<Shape> cached_lengths(const Graph& graph) {
  for (const Value* input : graph.inputs()) {
    for (const auto& [node, slot] : input->uses()) {
      if (!node || !node->is("Concat") || node->inputs().size() != 2 ||
          !node->output()->type().shape)
        continue;
      const int64_t axis = node->attributes().as<attr::Axis>().axis;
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
        std::ranges::count(*lengths, type.dim(1).name(), &Dim::name) > 0)
      continue;
    axes.prefer(type.dim(1),
                axes.choose((*lengths)[0], *input) + axes.choose((*lengths)[1], *input), *input);
  }
}

/// An axis of an input.
struct Place {
  std::string input;
  size_t axis;
};

/// The ways to set some of so many places apart: each alone, and all from some place on.
std::set<std::pair<size_t, size_t>> ranges_within(size_t count) {
  std::set<std::pair<size_t, size_t>> ranges;
  for (size_t first = 0; first < count; ++first) {
    ranges.emplace(first, first + 1);
    if (first > 0) ranges.emplace(first, count);
  }
  return ranges;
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
    if (size != sizes[axis] && conflict_.empty()) {
      conflict_ = str("axis '{}' is {} in input '{}', but {} in input {}", name, size, setter,
                      sizes[axis], input);
    }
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
  // Nameless axes at one place, in different inputs, are most often the same axis. A recurrent
  // state has its layers before its batch, and those are not counted.
  const Shape& dims = input.type().dims();
  const size_t skipped = !dims.empty() && dims[0].is_static() && dims[0] != 1 ? 1 : 0;
  for (const Dim& dim : dims) {
    const bool is_nameless = !dim.is_static() && dim.name().empty();
    sizes.push_back(is_nameless ? choices[(sizes.size() - skipped) % choices.size()]
                                : choose(dim, input));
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
  if (!axes.conflict().empty()) throw Error(axes.conflict());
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

std::vector<InputSizes> unequal_sizes(const Graph& graph, const InputSizes& usual,
                                      const InputSizes& fixed) {
  std::map<std::string, std::vector<Place>> namesakes;
  for (const Value* input : graph.inputs()) {
    if (!usual.contains(input->name()) || fixed.contains(input->name())) continue;
    for (size_t axis = 0; axis < input->type().dims().size(); ++axis)
      namesakes[input->type().dims()[axis].name()].push_back({input->name(), axis});
  }
  namesakes.erase("");
  // A decoder's cache has dozens of namesakes, so the first few stand for the rest.
  constexpr size_t kMostApart = 4;
  std::vector<InputSizes> all;
  for (const auto& [name, places] : namesakes) {
    if (places.size() < 2) continue;
    const size_t count = std::min(places.size(), kMostApart);
    for (const auto& [first, last] : ranges_within(count)) {
      for (const bool broadcasts : {false, true}) {
        if (broadcasts && last - first > 1) continue;
        InputSizes& sizes = all.emplace_back(usual);
        for (size_t i = first; i < (last == count ? places.size() : last); ++i) {
          int64_t& size = sizes[places[i].input][places[i].axis];
          size = broadcasts ? 1 : size + 3;
        }
      }
    }
  }
  return all;
}

}  // namespace solder
