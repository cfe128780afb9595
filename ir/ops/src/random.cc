// Ops whose results are random numbers.
#include <algorithm>
#include <array>

#include "common.h"
#include "solder/ir/random_ops.h"

namespace solder {

bool draws_numbers(const Node& node) {
  constexpr std::array kOps = {"RandomNormal",      "RandomUniform", "RandomNormalLike",
                               "RandomUniformLike", "Bernoulli",     "Multinomial"};
  return std::ranges::any_of(kOps, [&](const char* op) { return node.is(op); });
}

namespace ops {
namespace {

DType drawn_dtype(const Signature& call, DType otherwise) {
  return dtype_attribute(call.attributes, "dtype", otherwise);
}

Types infer_drawn_shape(const Signature& call) {
  const Ints& sizes = call.attributes.get<Ints>("shape");
  element_count(sizes);
  return {{drawn_dtype(call, DType::float32), to_shape(sizes)}};
}

Types infer_drawn_like(const Signature& call) {
  return {{drawn_dtype(call, call[0].dtype), call[0].shape}};
}

Types infer_multinomial(const Signature& call) {
  require_rank(call, 0, 2);
  const Dim samples = as_size(call.attributes.integer("sample_size"));
  return {{drawn_dtype(call, DType::int32), Shape{dim_or_unknown(call[0], 0), samples}}};
}

}  // namespace

void register_random(Registry& registry) {
  const auto add = [&](OpDef def) {
    def.streams = [](const Signature&) { return std::vector<std::string>{"seed"}; };
    def.stops_gradient = true;
    register_op(registry, std::move(def));
  };
  for (const auto& [name, defaults] :
       {std::pair<std::string, Attributes>("RandomNormal",
                                           Attributes::defaults<attr::RandomNormal>()),
        {"RandomUniform", Attributes::defaults<attr::RandomUniform>()}}) {
    // A definition needs an input, which these never have.
    add({.name = name, .inputs = {"none?"}, .defaults = defaults, .infer = infer_drawn_shape});
    add({.name = name + "Like",
         .defaults = defaults,
         .infer = infer_drawn_like,
         .type_inputs = {0}});
  }
  add({.name = "Bernoulli", .since = 15, .infer = infer_drawn_like});
  add({.name = "Multinomial", .defaults = {{"sample_size", 1}}, .infer = infer_multinomial});
}

}  // namespace ops
}  // namespace solder
