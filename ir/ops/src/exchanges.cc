// The ops by which processes train together.
#include "common.h"
#include "solder/ir/exchange.h"

namespace solder {
namespace {

Exchange exchange_with(const Attributes& attributes) {
  return {static_cast<Exchange::Kind>(attributes.integer("kind")), attributes.integer("processes")};
}

}  // namespace

Exchange Exchange::of(const Node& node) { return exchange_with(node.attributes()); }

Exprs Exchange::emit(const Exprs& tensors) const {
  Exprs inputs = {tensors[0].scalar(0)};
  inputs.insert(inputs.end(), tensors.begin(), tensors.end());
  return solder::emit("Exchange", inputs,
                      {{"kind", static_cast<int64_t>(kind)}, {"processes", processes}},
                      Slots(tensors.size(), true));
}

const char* Exchange::name() const {
  if (kind == Kind::scatter) return "ReduceScatter";
  return kind == Kind::gather ? "AllGather" : "AllReduce";
}

namespace ops {
namespace {

Types infer_all_reduce(const Signature& call) {
  require_type(call, 0, {DType::float32, Shape{}});
  const std::string& reduction = call.attributes.as<attr::AllReduce>().reduction;
  if (reduction != "mean" && reduction != "sum" && reduction != "max")
    fail("there is no reduction '{}'", reduction);
  Types types;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    require_type(call, i, {DType::float32});
    types.push_back(call[i].without_contents());
  }
  return types;
}

Types infer_exchange(const Signature& call) {
  const auto [kind, processes] = exchange_with(call.attributes);
  Types types;
  for (size_t i = 1; i < call.inputs.size(); ++i) {
    int64_t count = element_count(call[i].sizes());
    if (kind == Exchange::Kind::scatter) count /= processes;
    if (kind == Exchange::Kind::gather) count *= processes;
    types.push_back({call[i].dtype, Shape{count}});
  }
  return types;
}

}  // namespace

void register_exchanges(Registry& registry) {
  // Input 0 is a weight. Over all processes, it gives the sum of that and the weighted mean or sum
  // of each other input, or else the largest of each. A process of weight 0 has no say. The
  // decomposition is for one process of weight 1.
  register_op(registry, {.name = "AllReduce",
                         .since = OpDef::kNotStandard,
                         .inputs = {"x..."},
                         .outputs = {"y..."},
                         .defaults = Attributes::defaults<attr::AllReduce>(),
                         .infer = infer_all_reduce,
                         .decompose = [](const Call& c) { return c.x; },
                         .differentiable = false,
                         .folds = false});
  register_for_plans(registry, {.name = "Exchange",
                                .inputs = {"after", "x..."},
                                .outputs = {"y..."},
                                .infer = infer_exchange,
                                .type_inputs = {0}});
}

}  // namespace ops
}  // namespace solder
