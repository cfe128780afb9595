// LSTM, GRU and RNN: one product for all of the input, and a Recurrence for each direction.
#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <ranges>

#include "solder/ir/rectifiers.h"
#include "solder/ir/recurrence.h"
#include "trip.h"

namespace solder::ops {
namespace {

using Operand = RecurrentInput;
using Squashing = std::function<Expr(Expr)>;

struct SquashingRule {
  std::string_view name;
  std::vector<double> defaults;  // Of alpha and beta, as far as it takes them. NaN if it has none.
  Expr (*formula)(Expr x, double alpha, double beta);
};

Expr clamped(Expr x, double least, double most) {
  return emit("Min", {emit("Max", {x, x.scalar(least)}), x.scalar(most)});
}

const SquashingRule& squashing_named(const std::string& name) {
  static const std::vector<SquashingRule> kRules = {
      {"Sigmoid", {}, [](Expr x, double, double) { return emit("Sigmoid", {x}); }},
      {"Tanh", {}, [](Expr x, double, double) { return emit("Tanh", {x}); }},
      {"Relu", {}, [](Expr x, double, double) { return emit("Relu", {x}); }},
      {"Softplus",
       {},
       [](Expr x, double, double) {
         // Max has half of the slope at 0, where Relu has none.
         return emit("Max", {x, x.scalar(0)}) + emit("Log", {1 + emit("Exp", {-emit("Abs", {x})})});
       }},
      {"Softsign", {}, [](Expr x, double, double) { return x / (1 + emit("Abs", {x})); }},
      {"Affine", {1, 0}, [](Expr x, double a, double b) { return a * x + b; }},
      {"ScaledTanh",
       {std::nan(""), std::nan("")},
       [](Expr x, double a, double b) { return a * emit("Tanh", {b * x}); }},
      {"HardSigmoid",
       {0.2, 0.5},
       [](Expr x, double a, double b) { return clamped(a * x + b, 0, 1); }},
      {"LeakyRelu", {0.01}, [](Expr x, double a, double) { return leaky_relu(x, x.scalar(a)); }},
      {"ThresholdedRelu",
       {1},
       [](Expr x, double a, double) { return where(less(x.scalar(a), x), x, x.scalar(0)); }},
      {"Elu", {1}, [](Expr x, double a, double) { return elu(x, a); }}};
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  for (const SquashingRule& rule : kRules) {
    if (std::ranges::equal(rule.name, name, {}, lower, lower)) return rule;
  }
  fail("the activation '{}' is not supported", name);
}

/// What tells the three ops apart.
struct CellKind {
  int64_t gates;
  size_t states;
  std::vector<std::string> activations;
};

/// Each takes the next alpha and the next beta if it has a use for them.
std::vector<Squashing> squashings_of(const attr::Recurrent& settings, const CellKind& kind) {
  std::vector<std::string> names;
  if (settings.activations) {
    for (const auto word : std::views::split(*settings.activations, ','))
      names.emplace_back(word.begin(), word.end());
  }
  const size_t each = kind.activations.size();
  if (names.empty()) {
    for (size_t i = 0; i < 2 * each; ++i) names.push_back(kind.activations[i % each]);
  }
  if (names.size() != 2 * each && names.size() != each * settings.directions())
    fail("it has {} activations, but needs {} for each direction", names.size(), each);
  std::vector<Squashing> all;
  std::array<size_t, 2> taken{};
  for (const std::string& name : names) {
    const SquashingRule& rule = squashing_named(name);
    std::array<double, 2> numbers{};
    for (size_t k = 0; k < rule.defaults.size(); ++k) {
      const auto& given = k == 0 ? settings.activation_alpha : settings.activation_beta;
      numbers[k] = taken[k] < given.size() ? given[taken[k]++] : rule.defaults[k];
      if (std::isnan(numbers[k])) fail("the activation '{}' needs an alpha and a beta", name);
    }
    all.emplace_back([&rule, numbers](Expr x) { return rule.formula(x, numbers[0], numbers[1]); });
  }
  return all;
}

Types infer_recurrent(const Signature& call, const CellKind& kind) {
  const auto settings = call.attributes.as<attr::Recurrent>();
  if (settings.directions() == 1 && settings.direction != "forward" &&
      settings.direction != "reverse")
    fail("its direction is '{}', not forward, reverse or bidirectional", settings.direction);
  if (settings.hidden_size.value_or(1) < 1) fail("its hidden size is {}", *settings.hidden_size);
  const auto dims_of = [&](size_t slot) {
    Shape dims = call[slot].shape.value_or(unknown_shape(3));
    if (dims.size() != 3) fail("input {} is {}, where 3 axes are needed", slot, call[slot]);
    return dims;
  };
  const Shape x = dims_of(Operand::x);
  const Dim& length = x[settings.layout ? 1 : 0];
  const Dim& batch = x[settings.layout ? 0 : 1];
  const Dim hidden = settings.hidden_size ? Dim(*settings.hidden_size) : dims_of(Operand::r)[2];
  const Dim ways = settings.directions();
  const DType dtype = common_dtype(call, Operand::x, Operand::b);
  const Type state{dtype,
                   settings.layout ? Shape{batch, ways, hidden} : Shape{ways, batch, hidden}};
  require_type(call, Operand::w, {dtype, Shape{ways, hidden * kind.gates, x[2]}});
  require_type(call, Operand::r, {dtype, Shape{ways, hidden * kind.gates, hidden}});
  require_type(call, Operand::b, {dtype, Shape{ways, hidden * (2 * kind.gates)}});
  require_type(call, Operand::lengths, {DType::int32, Shape{batch}});
  require_type(call, Operand::initial_h, state);
  require_type(call, Operand::initial_c, state);
  require_type(call, Operand::peepholes, {dtype, Shape{ways, hidden * 3}});
  Types types(1 + kind.states, state);
  types[0].shape =
      settings.layout ? Shape{batch, length, ways, hidden} : Shape{length, ways, batch, hidden};
  return types;
}

/// One direction of a node, in float32 at least, with the sequence's axis first.
struct Pathway {
  attr::Recurrent settings;
  int64_t hidden = 0;
  std::span<const Squashing> squashings;
  Expr r, input_bias, state_bias, peepholes;  // The last three may be absent.

  Expr gate(size_t which, Expr sum) const {
    return squashings[which](settings.clip ? clamped(sum, -*settings.clip, *settings.clip) : sum);
  }
  Exprs parts(Expr joined, size_t count) const {
    return split(joined, joined.rank() - 1, Ints(count, hidden));
  }
  Expr bias() const { return input_bias ? input_bias + state_bias : Expr(); }
};

/// A trip's first sequence is the input's product with `bias` added. `next` gives the next states.
struct Cell {
  Expr bias;
  Exprs fixed;
  std::function<Exprs(const Trip&)> next;
};

Expr by_weights(Expr x, Expr w) { return emit("Linear", {x, w}, {{"transposed", 1}}); }

Cell rnn_cell(const Pathway& way) {
  return {way.bias(), {way.r}, [&way](const Trip& t) {
            return Exprs{way.gate(0, t.sequences[0] + by_weights(t.states[0], t.fixed[0]))};
          }};
}

Cell lstm_cell(const Pathway& way) {
  Cell cell{way.bias(), {way.r}};
  if (way.peepholes) {
    for (const Expr& part : way.parts(reshape(way.peepholes, {1, 3 * way.hidden}), 3))
      cell.fixed.push_back(part);
  }
  cell.next = [&way](const Trip& t) {
    enum : uint8_t { input, output, forget, candidate };
    const Exprs sums = way.parts(t.sequences[0] + by_weights(t.states[0], t.fixed[0]), 4);
    const auto gate = [&](size_t which, Expr seen) {
      return way.gate(0, way.peepholes ? sums[which] + t.fixed[1 + which] * seen : sums[which]);
    };
    const Expr old = t.states[1];
    const Expr admits = gate(input, old);
    const Expr keeps = way.settings.input_forget ? 1 - admits : gate(forget, old);
    const Expr c = keeps * old + admits * way.gate(1, sums[candidate]);
    return Exprs{gate(output, c) * way.squashings[2](c), c};
  };
  return cell;
}

Cell gru_cell(const Pathway& way) {
  const Ints sizes = {2 * way.hidden, way.hidden};
  const bool resets_last = way.settings.linear_before_reset;
  Cell cell{way.bias(), resets_last ? Exprs{way.r} : split(way.r, 0, sizes)};
  if (resets_last && way.state_bias) {
    const Exprs bias = split(way.state_bias, 0, sizes);
    cell.bias = way.input_bias + concat({bias[0], full_like(bias[1], 0)});
    cell.fixed.push_back(reshape(bias[1], {1, way.hidden}));
  }
  cell.next = [&way, resets_last](const Trip& t) {
    const Expr h = t.states[0];
    const Exprs x = way.parts(t.sequences[0], 3);
    const Exprs own = way.parts(by_weights(h, t.fixed[0]), resets_last ? 3 : 2);
    const Expr keeps = way.gate(0, x[0] + own[0]);
    const Expr reset = way.gate(0, x[1] + own[1]);
    const Expr recalled = resets_last ? reset * (way.state_bias ? own[2] + t.fixed[1] : own[2])
                                      : by_weights(reset * h, t.fixed[1]);
    return Exprs{(1 - keeps) * way.gate(1, x[2] + recalled) + keeps * h};
  };
  return cell;
}

class RecurrentLayer {
 public:
  RecurrentLayer(const Call& call, const CellKind& kind)
      : call_(call), kind_(kind), settings_(call.attributes.as<attr::Recurrent>()) {
    const Dim hidden =
        settings_.hidden_size ? Dim(*settings_.hidden_size) : call.x[Operand::r].type().dim(2);
    if (!hidden.is_static()) fail("it needs the attribute 'hidden_size'");
    hidden_ = hidden.value();
    if (!(settings_.clip.value_or(1) > 0)) fail("its clip is {}, not positive", *settings_.clip);
    x_ = widened(call.x[Operand::x]);
    if (settings_.layout) x_ = transpose(x_, {1, 0, 2});
    if (call.x[Operand::lengths]) read_lengths();
  }

  Exprs build(Cell (*make_cell)(const Pathway&)) const {
    const std::vector<Squashing> squashings = squashings_of(settings_, kind_);
    const size_t each = kind_.activations.size();
    const int64_t width = kind_.gates * hidden_;
    const Exprs w = by_direction(Operand::w), r = by_direction(Operand::r);
    const Exprs b = by_direction(Operand::b), p = by_direction(Operand::peepholes);
    const std::array initial = {by_direction(Operand::initial_h), by_direction(Operand::initial_c)};

    std::vector<Exprs> results(1 + kind_.states);
    for (size_t d = 0; d < w.size(); ++d) {
      const Exprs bias = b[d] ? split(b[d], 0, {width, width}) : Exprs(2);
      const Pathway way{.settings = settings_,
                        .hidden = hidden_,
                        .squashings = std::span(squashings).subspan(d * each, each),
                        .r = sized(r[d], {width, hidden_}),
                        .input_bias = bias[0],
                        .state_bias = bias[1],
                        .peepholes = p[d]};
      Exprs states;
      for (size_t i = 0; i < kind_.states; ++i) states.push_back(first_state(initial[i][d]));
      const Exprs found = run(make_cell(way), sized(w[d], {width, 0}), states,
                              d == 1 || settings_.direction == "reverse");
      results[0].push_back(unsqueeze(found.back(), {1}));
      for (size_t i = 0; i < kind_.states; ++i) results[1 + i].push_back(unsqueeze(found[i], {0}));
    }
    Exprs y;
    for (const Exprs& ways : results) {
      const bool is_sequence = y.empty();
      Expr joined = concat(ways, is_sequence ? 1 : 0);
      if (settings_.layout)
        joined = transpose(joined, is_sequence ? Ints{2, 0, 1, 3} : Ints{1, 0, 2});
      y.push_back(cast(joined, call_.x[Operand::x]->dtype()));
    }
    return y;
  }

 private:
  /// A body needs static widths. A 0 stands for any size.
  static Expr sized(Expr matrix, const Ints& sizes) {
    const auto is_known = [&](int64_t axis) {
      return sizes[axis] == 0 || matrix.type().dim(axis).is_static();
    };
    return is_known(0) && is_known(1) ? matrix : reshape(matrix, sizes);
  }

  void read_lengths() {
    const Expr length = size_of(x_, 0);
    Expr lengths = cast(call_.x[Operand::lengths], DType::int64);
    // As an index, a length that is out of range is an error on every device.
    lengths = where(less(lengths, lengths.scalar(0)), lengths - length - 1, lengths);
    lengths = unsqueeze(emit("Gather", {positions(length + 1), lengths}), {1});
    has_any_ = less(lengths.scalar(0), lengths);
    const Expr is_inside = less(unsqueeze(positions(length), {1, 2}), lengths);
    mask_ = cast(is_inside, x_->dtype());
    // A NaN in the padding would reach the weights' gradients.
    x_ = where(is_inside, x_, x_.scalar(0));
  }

  /// An operand's slice for each direction. They are absent if it is.
  Exprs by_direction(size_t slot) const {
    Exprs parts(settings_.directions());
    if (slot >= call_.x.size() || !call_.x[slot]) return parts;
    const bool is_state = slot == Operand::initial_h || slot == Operand::initial_c;
    const int64_t axis = is_state && settings_.layout ? 1 : 0;
    const Expr whole = widened(call_.x[slot]);
    parts = parts.size() == 1 ? Exprs{whole} : split(whole, axis, {1, 1});
    for (Expr& part : parts) part = emit("Squeeze", {part, part.ints({axis})});
    return parts;
  }

  Expr first_state(Expr given) const {
    if (given) return sized(given, {0, hidden_});
    return emit("Expand", {x_.scalar(0), concat({sizes_of(x_, 1, 2), x_.ints({hidden_})})});
  }

  /// The last states, and then the hidden state of each trip.
  Exprs run(const Cell& cell, Expr w, const Exprs& states, bool reverse) const {
    Trip operands{states, {emit("Linear", {x_, w, cell.bias}, {{"transposed", 1}})}, cell.fixed};
    if (mask_) operands.sequences.push_back(mask_);
    Exprs found = recur(operands, reverse, [&](const Trip& t) {
      Exprs next = cell.next(t);
      next.push_back(next[0]);
      if (!mask_) return next;
      const Expr zero = next[0].scalar(0);
      const Expr is_inside = less(zero, t.sequences[1]);
      for (size_t i = 0; i < next.size(); ++i)
        next[i] = where(is_inside, next[i], i < states.size() ? t.states[i] : zero);
      return next;
    });
    // As in ONNX Runtime, a sequence of no length ends in zeros.
    for (size_t i = 0; mask_ && i < states.size(); ++i)
      found[i] = where(has_any_, found[i], x_.scalar(0));
    return found;
  }

  const Call& call_;
  const CellKind& kind_;
  attr::Recurrent settings_;
  int64_t hidden_ = 0;
  Expr x_;
  Expr mask_, has_any_;  // With lengths: [length, batch, 1] and [batch, 1].
};

}  // namespace

void register_recurrent(Registry& registry) {
  const auto add = [&](const char* name, const CellKind& kind, Cell (*cell)(const Pathway&)) {
    std::vector<std::string> inputs = {"x", "w", "r", "b?", "lengths?", "initial_h?"};
    if (kind.states == 2) inputs.insert(inputs.end(), {"initial_c?", "peepholes?"});
    register_op(
        registry,
        {.name = name,
         .inputs = std::move(inputs),
         .outputs = {"y..."},  // Each is a result, with a gradient.
         .infer = [kind](const Signature& call) { return infer_recurrent(call, kind); },
         .decompose = [kind, cell](const Call& c) { return RecurrentLayer(c, kind).build(cell); }});
  };
  add("RNN", {1, 1, {"Tanh"}}, rnn_cell);
  add("GRU", {3, 1, {"Sigmoid", "Tanh"}}, gru_cell);
  add("LSTM", {4, 2, {"Sigmoid", "Tanh", "Tanh"}}, lstm_cell);
}

}  // namespace solder::ops
