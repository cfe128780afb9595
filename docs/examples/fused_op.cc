// relu(x)·relu(x) -> SquaredRelu(x), with a kernel. Its gradient comes from the decomposition.
#include "solder/ir/op.h"
#include "solder/kernels/kernel.h"
#include "solder/passes/rule.h"

using namespace solder;

static Exprs meaning(const Call& call) {
  const Expr r = emit("Relu", {call.x[0]});
  return {r * r};
}

static Kernel kernel(KernelContext& context) {
  if (!context.is_float32()) return {};  // Other types take the decomposition.
  return [x = context.input<float>(0), y = context.output<float>(),
          count = element_count(context.output_sizes())] {
    for (int64_t i = 0; i < count; ++i) y.get()[i] = x.get()[i] < 0 ? 0 : x.get()[i] * x.get()[i];
  };
}

void solder_register(Registry& registry) {
  register_op(registry,
              {.name = "SquaredRelu",
               .since = OpDef::kNotStandard,
               .infer = [](const Signature& in) { return std::vector{in[0].without_contents()}; },
               .decompose = meaning});
  registry.add(CpuKernel{"SquaredRelu", kernel});

  const Pat r = patterns::op("Relu", {patterns::var("x")}).as("r");
  const Rule rule{"squared_relu", r * r,
                  [](const Match& m) { return emit("SquaredRelu", {m["x"]}); }};
  registry.add(rule_pass("squared_relu", "Fuse a ReLU and its square", {rule}));
}
