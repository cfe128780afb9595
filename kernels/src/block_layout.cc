#include "block_layout.h"

#include "solder/ir/gradient.h"
#include "solder/kernels/layout.h"

namespace solder {
namespace {

Block block_of(const Node& node) {
  const std::string& op = is_grad(node) ? node.def()->forward->name : node.op();
  return Block::of(op, node.attributes());
}

}  // namespace

BlockLayout::BlockLayout(const KernelContext& context) : Block(block_of(context.node())) {
  if (is_grad(context.node())) {
    first_input_ = GradLayout::of(context.node()).x();
    first_output_ = GradLayout::of(context.node()).y();
  }
  const auto width_after = [&](const Stage& stage, int64_t before) {
    return stage ? context.input_sizes(x(stage.weight))[stage.transposed ? 0 : 1] : before;
  };
  const AxisSplit input = AxisSplit::of(context.input_sizes(x(0)), -1);
  rows = input.outer;
  input_width = input.length;
  hidden_width = width_after(expand, input_width) / (gate == Gate::none ? 1 : 2);
  output_width = width_after(project, hidden_width);
}

}  // namespace solder
