// 1 / (1 + exp(-x)) -> Sigmoid(x)
#include "solder/passes/rule.h"

using namespace solder;
using patterns::op;
using patterns::var;

void solder_register(Registry& registry) {
  const Rule sigmoid{"sigmoid", 1 / (1 + op("Exp", {op("Neg", {var("x")})})),
                     [](const Match& m) { return emit("Sigmoid", {m["x"]}); }};
  registry.add(rule_pass("raise_sigmoid", "Turn 1 / (1 + exp(-x)) into Sigmoid", {sigmoid}));
}
