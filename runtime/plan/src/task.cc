#include "task.h"

#include "solder/ir/exchange.h"
#include "solder/ir/op.h"

namespace solder {
namespace {

int64_t bytes_in(const std::vector<Task::Access>& accesses) {
  int64_t bytes = 0;
  for (const Task::Access& access : accesses) bytes += static_cast<int64_t>(access.binding->bytes);
  return bytes;
}

/// Around a ring, each process sends all but one part, and for a whole sum does so twice.
Launch launch_of_exchange(const Task& task) {
  const Exchange exchange = Exchange::of(task.context->node());
  const int64_t bytes = std::max(bytes_in(task.reads), bytes_in(task.writes));
  const bool has_two_rounds =
      exchange.kind == Exchange::Kind::sum || exchange.kind == Exchange::Kind::max;
  return {.kernel = exchange.name(),
          .bytes = bytes,
          .kind = Launch::Kind::collective,
          .processes = exchange.processes,
          .sent_bytes = (has_two_rounds ? 2 : 1) * (bytes - bytes / exchange.processes)};
}

}  // namespace

size_t bytes_of(const Value* value) { return byte_size(value->dtype(), value->type().sizes()); }

Launch Task::launch() const {
  if (is_exchange()) return launch_of_exchange(*this);
  Launch whole{.bytes = bytes_in(reads) + bytes_in(writes), .flops = context->flops()};
  if (whole.flops == 0) return whole;
  const Node& node = context->node();
  whole.operands = node.input(0) ? node.input(0)->dtype() : DType::float32;
  // A Fusion has flops only if its body starts with a convolution.
  switch (node.is("Fusion") ? OpKind::window : node.def()->going_forward().kind) {
    case OpKind::attention: whole.kind = Launch::Kind::attention; break;
    case OpKind::window: whole.kind = Launch::Kind::convolution; break;
    default: whole.kind = Launch::Kind::product;
  }
  return whole;
}

}  // namespace solder
