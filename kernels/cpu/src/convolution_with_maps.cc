// A region that a convolution takes each band of its result through, such as any activation.
#include "direct_convolution.h"
#include "program.h"

namespace solder::cpu {
namespace {

/// Whether it gives each element of its one result from that place in `from`, and no other there.
bool works_in_place(const Tape& tape, const Value& from, int64_t count) {
  const Access dense{.columns = merged({{count, 1}})};
  const auto reads_in_step = [&](const Tape::Step& step) {
    return step.value != &from || step.access == dense;
  };
  return tape.rows == 1 && tape.columns == count && !tape.reduces_rows() && tape.sums.empty() &&
         tape.steps.size() <= Program::kMostSteps &&
         std::ranges::all_of(tape.steps, reads_in_step) && tape.stores.size() == 1 &&
         tape.stores[0].access == dense && tape.stores[0].value->dtype() == DType::float32;
}

}  // namespace

bool starts_with_a_convolution(const Node& node) {
  return node.is("Fusion") &&
         node.attributes().as<Fusion>().body->nodes().front()->def()->kind == OpKind::window;
}

Kernel convolution_with_maps(const Machine& machine, KernelContext& context) {
  const Graph& body = *context.attributes().as<Fusion>().body;
  const Node& window = *body.nodes().front();
  const SizedBody sized(body, context.node().inputs());
  const Value& result = sized[*window.output()];
  if (!DirectConvolution::takes(*result.producer())) return {};
  const std::optional<std::vector<Tape>> tapes =
      tapes_for({[&](const Node& node) { return &node != &window; },
                 [&](const Value* x) { return &sized[*x]; }},
                {body.outputs()[0].value});
  if (!tapes || tapes->size() != 1 ||
      !works_in_place(tapes->front(), *window.output(), element_count(result.type().sizes())))
    return {};

  const auto slot_of = [&](const Value* x) {
    return std::ranges::find(body.inputs(), x) - body.inputs().begin();
  };
  const Buffer<char> y = context.output<char>();
  const Program::Operands operands{
      [&](const Value& x) { return &x == window.output() ? y : context.input<char>(slot_of(&x)); },
      [&](const Value&) { return y; }};
  const auto operand = [&](size_t slot) {
    return context.optional_input<float>(slot_of(window.input(slot)));
  };
  return DirectConvolution(
      machine, context, *result.producer(),
      {operand(0), operand(2), operand(3), context.output<float>()},
      [program = Program(machine, context, operands, tapes->front(), machine.threads)](
          int64_t first, int64_t count, int64_t part) {
        walk(program, first, first + count, part);
      });
}

}  // namespace solder::cpu
