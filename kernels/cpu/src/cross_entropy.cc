// Cross-entropy over the last axis and its gradient, which may take the place of the scores.
#include <cmath>

#include "machine.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"

namespace solder::cpu {
namespace {

/// Each row's class and weight.
class Targets {
 public:
  static constexpr int64_t kIgnored = -1;

  Targets(KernelContext& context, size_t first)
      : rows(AxisSplit::of(context.input_sizes(first), 1)),
        ignored_(context.attributes().as<attr::CrossEntropy>().ignore_index),
        labels_(context.input(first + 1)),
        weights_(context.optional_input<float>(first + 2)),
        classes_(context.scratch<int64_t>(rows.outer)) {}

  /// Throws if a label is no class. Returns the sum of the weights.
  double read() const {
    double total = 0;
    for (int64_t row = 0; row < rows.outer; ++row) {
      const auto label = read_element<int64_t>(labels_.get(), labels_.dtype(), row);
      classes_.get()[row] = label == ignored_ ? kIgnored : checked_index(label, rows.length);
      total += weight(row);
    }
    return total;
  }
  int64_t class_of(int64_t row) const { return classes_.get()[row]; }
  float weight(int64_t row) const {
    if (class_of(row) == kIgnored) return 0;
    return weights_ ? weights_.get()[class_of(row)] : 1;
  }

  AxisSplit rows;

 private:
  std::optional<int64_t> ignored_;
  Buffer<const void> labels_;
  In weights_;
  Buffer<int64_t> classes_;
};

/// -log softmax(x)[label]
double surprise(const VectorKernels& vector, const float* x, int64_t count, int64_t label) {
  constexpr int64_t kPiece = 2048;
  const float top = vector.greatest(x, count);
  float powers[kPiece];
  double sum = 0;
  for (int64_t done = 0; done < count; done += kPiece) {
    const int64_t piece = std::min(kPiece, count - done);
    vector.binary(Binary::sub, x + done, 1, &top, 0, piece, powers);
    vector.unary(Unary::exp, powers, piece, powers);
    sum += vector.sum(powers, piece);
  }
  return std::log(sum) - (double{x[label]} - top);
}

/// The reduction, unless this form is left to the decomposition.
std::optional<std::string> reduction_of(const KernelContext& context, size_t first) {
  const AxisSplit scores = AxisSplit::of(context.input_sizes(first), 1);
  const std::string reduction = context.attributes().as<attr::CrossEntropy>().reduction;
  const bool is_known = reduction == "none" || reduction == "sum" || reduction == "mean";
  const bool fits =
      scores.inner == 1 && scores.length > 0 && is_integral(context.input_type(first + 1).dtype) &&
      (!context.node().input(first + 2) || context.input_sizes(first + 2) == Ints{scores.length});
  const Node& node = context.node();
  return is_known && fits && node.output() && node.outputs().size() == 1 ? std::optional(reduction)
                                                                         : std::nullopt;
}

Kernel cross_entropy(const Machine& machine, KernelContext& context) {
  const std::optional<std::string> reduction = reduction_of(context, 0);
  if (!reduction) return {};
  const Targets targets(context, 0);
  const AxisSplit s = targets.rows;
  const Out y = context.output<float>();
  return [=, x = context.input<float>(0), is_mean = reduction == "mean",
          losses = reduction == "none" ? y : context.scratch<float>(s.outer)] {
    const double total_weight = targets.read();
    machine.for_ranges(s.outer, s.length, [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t label = targets.class_of(row);
        const double loss =
            label == Targets::kIgnored
                ? 0
                : surprise(*machine.vector, x.get() + row * s.length, s.length, label);
        losses.get()[row] = static_cast<float>(loss * targets.weight(row));
      }
    });
    if (losses != y)
      *y.get() = static_cast<float>(machine.vector->sum(losses.get(), s.outer) /
                                    (is_mean ? total_weight : 1));
  };
}

Kernel cross_entropy_grad(const Machine& machine, KernelContext& context) {
  const size_t first = GradLayout::of(context.node()).x();
  const std::optional<std::string> reduction = reduction_of(context, first);
  if (!reduction || context.node().input(GradLayout::dy(1))) return {};
  context.allow_in_place(0, first);
  const Targets targets(context, first);
  const AxisSplit s = targets.rows;
  return [=, x = context.input<float>(first), dy = context.input<float>(0),
          dx = context.output<float>(), is_mean = reduction == "mean",
          is_by_row = reduction == "none"] {
    const double total_weight = targets.read();
    machine.for_ranges(s.outer, s.length, [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t label = targets.class_of(row);
        const double share = dy.get()[is_by_row ? row : 0] / (is_mean ? total_weight : 1);
        const float factor =
            label == Targets::kIgnored ? 0 : static_cast<float>(share * targets.weight(row));
        float* const d = dx.get() + row * s.length;
        machine.vector->softmax(x.get() + row * s.length, s.length, d);
        machine.vector->binary(Binary::mul, d, 1, &factor, 0, s.length, d);
        if (label != Targets::kIgnored) d[label] -= factor;
      }
    });
  };
}

}  // namespace

void add_loss_kernels(const Kernels& kernels) {
  kernels.add("SoftmaxCrossEntropyLoss", cross_entropy);
  kernels.add("SoftmaxCrossEntropyLossGrad", cross_entropy_grad);
}

}  // namespace solder::cpu
