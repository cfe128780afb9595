#include "solder/passes/sequences.h"

#include <algorithm>

namespace solder {
namespace {

/// Where input `i` points in the sequence that is input 0, which may be its end if `may_be_end`.
/// By default the last such place.
Exprs::iterator place_in(Exprs& list, const Items& x, size_t i, bool may_be_end = false) {
  const int64_t count = std::ssize(list) + may_be_end;
  int64_t at = count - 1;
  if (i < x.size() && x[i].tensor) {
    const Tensor& position = known_value(x[i].tensor);
    if (position.size() != 1) fail("its position is not one number");
    at = position.int_at(0) + (position.int_at(0) < 0 ? std::ssize(list) : 0);
  }
  if (at < 0 || at >= count) fail("its position is out of range for {} tensors", list.size());
  return list.begin() + at;
}

Exprs split_to_sequence(const Attributes& attributes, const Items& x) {
  const Expr whole = x[0].as_tensor();
  const auto axis = attributes.get_or<int64_t>("axis", 0);
  const bool is_given = x.size() > 1 && x[1].tensor;
  const Tensor given = is_given ? known_value(x[1].tensor) : Tensor::scalar(DType::int64, 1);
  const bool keeps_axis = attributes.get_or<int64_t>("keepdims", 1) != 0;
  if (is_given && given.sizes().empty() && !keeps_axis)
    fail("keepdims 0 with one number to split by is not supported, since runtimes differ on it");
  Ints sizes;
  if (!given.sizes().empty()) {
    for (int64_t i = 0; i < given.size(); ++i) sizes.push_back(given.int_at(i));
  } else {
    if (given.int_at(0) < 1) fail("it cannot split into parts of {}", given.int_at(0));
    const Dim& length = whole.type().dim(axis);
    if (!length.is_static()) fail("only the run can tell into how many parts it splits");
    for (int64_t left = length.value(); left > 0; left -= sizes.back())
      sizes.push_back(std::min(left, given.int_at(0)));
  }
  Exprs parts = sizes.empty() ? Exprs() : split(whole, axis, sizes);
  if (is_given || keeps_axis) return parts;
  for (Expr& part : parts) part = emit("Squeeze", {part, part.ints({axis})});
  return parts;
}

}  // namespace

Expr Item::as_tensor() const {
  if (!tensor)
    fail("{} is not supported where a tensor is needed", sequence ? "a sequence" : "nothing");
  return tensor;
}

const Exprs& Item::as_sequence() const {
  if (!sequence) fail("it needs a sequence");
  return *sequence;
}

const Tensor& known_value(Expr x) {
  if (!x->constant()) throw ValueNeeded{x.value()};
  return *x->constant();
}

bool is_sequence_op(const Node& node) {
  const std::string& op = node.op();
  return node.foreign().domain.empty() && op != "SequenceMap" &&
         (op.starts_with("Sequence") || op == "SplitToSequence" || op == "ConcatFromSequence");
}

std::optional<Items> run_sequence_op(Builder& builder, const Node& node, const Items& x) {
  const std::string& op = node.op();
  Exprs list;
  if (op == "SequenceConstruct") {
    for (const Item& item : x) list.push_back(item.as_tensor());
  } else if (op == "SplitToSequence") {
    list = split_to_sequence(node.attributes(), x);
  } else if (op == "SequenceInsert") {
    list = x[0].as_sequence();
    list.insert(place_in(list, x, 2, true), x[1].as_tensor());
  } else if (op == "SequenceErase") {
    list = x[0].as_sequence();
    list.erase(place_in(list, x, 1));
  } else if (op == "SequenceAt") {
    list = x[0].as_sequence();
    return Items{{*place_in(list, x, 1)}};
  } else if (op == "SequenceLength") {
    const auto count = static_cast<double>(x[0].as_sequence().size());
    return Items{{builder(builder.graph().add_literal(Tensor::scalar(DType::int64, count)))}};
  } else if (op == "ConcatFromSequence") {
    list = x[0].as_sequence();
    const int64_t axis = node.attributes().integer("axis");
    if (node.attributes().get_or<int64_t>("new_axis", 0) != 0) {
      for (Expr& part : list) part = unsqueeze(part, {axis});
    }
    return Items{{concat(list, axis)}};
  } else if (op != "SequenceEmpty") {
    return std::nullopt;
  }
  return Items{{.sequence = std::make_shared<const Exprs>(std::move(list))}};
}

}  // namespace solder
