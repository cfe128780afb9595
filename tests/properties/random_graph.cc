#include "properties/random_graph.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace solder::test {
namespace {

using Name = std::string;
using Axes = std::vector<std::string>;

class Writer {
 public:
  explicit Writer(uint64_t seed) : random_(seed) {}

  Text write() && {
    opset_ = pick({13, 14, 17, 18, 20, 23});
    type_ = odd(12) ? pick({"double", "float16"}) : "float";
    lead_ = pick<Axes>({{"2", "3"},
                        {"B", "S"},
                        {"B", "3"},
                        {"B", "S"},
                        {"3"},
                        {"B"},
                        {"1", "1"},
                        {"4", "4"},
                        {"2", "3"},
                        {"2", "0"},
                        {"0"}});
    width_ = pick({2, 4, 4, 6, 1});
    Name x = input(shape());
    seen_ = {x};
    for (int count = pick({1, 2, 2, 3, 4}); count > 0; --count) seen_.push_back(x = block(x));
    nodes_ += str("y = {}({})", pick({"Identity", "Neg"}), x);
    std::vector<Name> outputs = {"y"};
    while (odd(3)) {
      const Name extra = pick(computed_);
      if (std::ranges::count(outputs, extra) == 0) outputs.push_back(extra);
    }
    return {join(inputs_), nodes_, join(constants_), join(outputs), opset_};
  }

 private:
  bool odd(unsigned one_in = 10) { return random_() % one_in == 0; }
  template <class T>
  T pick(const std::vector<T>& all) {
    return all[random_() % all.size()];
  }
  template <class T>
  T pick(std::initializer_list<T> all) {
    return all.begin()[random_() % all.size()];
  }
  static std::string text(int64_t number) { return std::to_string(number); }
  Axes shape(int width = 0) const {
    Axes axes = lead_;
    axes.push_back(text(width > 0 ? width : width_));
    return axes;
  }
  Name fresh() { return str("v{}", count_++); }

  Name node(const std::string& op, const std::vector<Name>& inputs) {
    const Name y = computed_.emplace_back(fresh());
    nodes_ += str("{} = {}({})\n", y, op, join(inputs));
    return y;
  }
  Name either_way(const std::string& op, const std::vector<Name>& pair) {
    return node(op, odd(2) ? pair : std::vector{pair[1], pair[0]});
  }
  Name input(const Axes& axes) {
    const Name x = fresh();
    inputs_.push_back(str("{}{} {}", type_, axes.empty() ? "" : "[" + join(axes) + "]", x));
    return x;
  }
  Name constant(const std::string& type, const Ints& sizes, const std::vector<double>& numbers) {
    std::vector<std::string> words;
    for (const double number : numbers) {
      const Tensor half = Tensor::scalar(DType::float16, number);
      words.push_back(type == "float16" ? text(*static_cast<const uint16_t*>(half.data()))
                                        : str("{}", number));
    }
    const Name k = fresh();
    constants_.push_back(
        str("{}{} {} = {{{}}}", type, sizes.empty() ? "" : list_text(sizes), k, join(words)));
    return k;
  }
  Name ints(const Ints& values) {
    return constant("int64", {std::ssize(values)}, {values.begin(), values.end()});
  }
  /// Now and then it is a little off, or has axes.
  Name number(double value) {
    if (odd(25)) value *= pick({1.01, 2.0, -1.0});
    return constant(type_, odd(15) ? Ints(pick({size_t{1}, lead_.size() + 1}), 1) : Ints(),
                    {value});
  }
  /// A constant, or now and then an input, or one that is in use already.
  Name weight(const Ints& sizes, double least = -1) {
    std::vector<Name>& alike = weights_[{sizes, least}];
    if (!alike.empty() && odd(5)) return pick(alike);
    if (least < 0 && odd(6)) {
      Axes axes;
      for (const int64_t size : sizes) axes.push_back(text(size));
      return alike.emplace_back(input(axes));
    }
    std::vector<double> numbers(element_count(sizes));
    for (double& x : numbers) x = least + static_cast<double>(random_() % 2001) / 1000;
    return alike.emplace_back(constant(type_, sizes, numbers));
  }
  /// For each column, or else something that broadcasts otherwise.
  Name per_column(int width) {
    if (!odd(6)) return weight({width});
    if (odd(3)) return input(odd(2) ? shape(width) : Axes{lead_.back(), "1"});
    return weight(pick<Ints>({{}, {1}, {1, width}}));
  }

  Name linear(const Name& x, int in, int out) {
    if (lead_.size() == 1 && odd(2)) {
      const bool transposes = odd(2);
      const std::string op = str("Gemm<transB = {:d}{}>", transposes,
                                 odd(6) ? pick({", alpha = 0.5", ", beta = 2.0"}) : "");
      std::vector operands = {x, weight(transposes ? Ints{out, in} : Ints{in, out})};
      if (!odd(4)) operands.push_back(per_column(out));
      return node(op, operands);
    }
    const Name y =
        node("MatMul", {x, odd(4) ? node("Transpose", {weight({out, in})}) : weight({in, out})});
    return odd(4) ? y : either_way("Add", {y, per_column(out)});
  }

  Name activation(const Name& x) {
    switch (random_() % 7) {
      case 0: return node("Relu", {x});
      case 1: return either_way("Mul", {x, node("Sigmoid", {x})});
      case 2:
        return either_way("Mul", {x, node("Sigmoid", {either_way("Mul", {x, number(1.702)})})});
      case 3:
        return node(opset_ < 20 ? "Tanh" : pick({"Gelu", R"(Gelu<approximate = "tanh">)"}), {x});
      case 4: {
        const Name cubic = either_way("Mul", {node("Pow", {x, number(3)}), number(0.044715)});
        const Name inner =
            either_way("Mul", {either_way("Add", {x, cubic}), number(0.7978845608028654)});
        return gelu_around(x, node("Tanh", {inner}));
      }
      default: return gelu_around(x, node("Erf", {node("Div", {x, number(1.4142135623730951)})}));
    }
  }
  Name gelu_around(const Name& x, const Name& curve) {
    std::vector factors = {x, number(0.5), either_way("Add", {curve, number(1)})};
    std::swap(factors[2], factors[random_() % 3]);
    return either_way("Mul", {either_way("Mul", {factors[0], factors[1]}), factors[2]});
  }

  Name dropout(const Name& x) {
    if (!odd(3)) return x;
    return node("Dropout", {x, constant("float", {}, {pick({0.0, 0.25, 0.5})}),
                            constant("bool", {}, {odd(3) ? 0.0 : 1.0})});
  }

  Name mean(const Name& x, int64_t axis) {
    return opset_ >= 18 ? node("ReduceMean", {x, ints({axis})})
                        : node(str("ReduceMean<axes = [{}]>", axis), {x});
  }
  Name norm(const Name& x) {
    if (opset_ >= 17 && odd(3))
      return node("LayerNormalization<epsilon = 0.01>", {x, weight({width_}), weight({width_})});
    const int64_t axis = odd(12) ? -2 : pick<int64_t>({-1, std::ssize(lead_)});
    const Name centred = odd(3) ? x : node("Sub", {x, mean(x, axis)});
    const Name square =
        odd(2) ? node("Pow", {centred, constant(type_, {}, {2})}) : node("Mul", {centred, centred});
    const Name variance = mean(square, odd(20) ? -2 : axis);
    const Name root = node("Sqrt", {either_way("Add", {variance, constant(type_, {}, {0.01})})});
    Name y = odd(2) ? node("Div", {centred, root})
                    : either_way("Mul", {centred, node("Reciprocal", {root})});
    if (!odd(5)) y = either_way("Mul", {y, per_column(width_)});
    return odd(3) ? y : either_way("Add", {y, per_column(width_)});
  }

  Name residual(const Name& branch, const Name& x) {
    if (odd(5)) return branch;
    const Name other = odd(6) ? (odd(2) ? pick(seen_) : per_column(width_)) : x;
    return either_way("Add", {odd(8) ? either_way("Mul", {branch, number(0.5)}) : branch, other});
  }

  Name feed_forward(const Name& x) {
    const int hidden = pick({1, 3, 4, width_});
    const Name first = odd(2) ? norm(x) : x;
    Name h;
    if (odd(8)) {
      const Name z = linear(first, width_, 2 * hidden);
      const std::vector halves = {fresh(), fresh()};
      nodes_ += str("{} = Split<axis = -1>({}, {})\n", join(halves), z, ints({hidden, hidden}));
      h = either_way("Mul", {activation(pick(halves)), pick(halves)});
    } else {
      h = activation(linear(first, width_, hidden));
      if (odd(5)) h = either_way("Mul", {h, linear(first, width_, hidden)});
    }
    const Name y = residual(dropout(linear(dropout(h), hidden, width_)), x);
    return odd(3) ? norm(y) : y;
  }

  Name attention(const Name& x) {
    if (lead_.size() != 2 || lead_[1] == "0") return feed_forward(x);
    const int heads = width_ % 2 == 0 && !odd(4) ? 2 : 1;
    const auto split = [&](const char* order) {
      const Name from = odd(8) ? pick(seen_) : x;
      const Name parts =
          node("Reshape", {linear(from, width_, width_), ints({0, 0, heads, width_ / heads})});
      return node(str("Transpose<perm = [{}]>", order), {parts});
    };
    Name q = split("0, 2, 1, 3");
    const Name k = odd(2) ? split("0, 2, 3, 1")
                          : node("Transpose<perm = [0, 1, 3, 2]>", {split("0, 2, 1, 3")});
    const Name v = split("0, 2, 1, 3");
    if (odd(3)) q = either_way("Mul", {q, constant(type_, {}, {0.5})});
    Name scores = node("MatMul", {q, k});
    if (!odd(3)) scores = node(pick({"Div", "Mul"}), {scores, number(1.5)});
    const auto mask = [&] {
      return input(
          pick<Axes>({{lead_[0], "1", "1", lead_[1]}, {lead_[1], lead_[1]}, {lead_[1], "1"}, {}}));
    };
    if (odd(4))
      scores =
          node("Where", {node("Less", {mask(), constant(type_, {}, {0.5})}), scores, number(-100)});
    if (odd(2)) scores = either_way("Add", {scores, mask()});
    const Name weights = dropout(node(str("Softmax<axis = {}>", odd(12) ? 2 : -1), {scores}));
    const Name mixed = node("Transpose<perm = [0, 2, 1, 3]>", {node("MatMul", {weights, v})});
    return residual(linear(node("Reshape", {mixed, ints({0, 0, width_})}), width_, width_), x);
  }

  Name convolution(const Name& x) {
    if (lead_.size() != 2 || lead_[1] == "0") return layout(x);
    const Name planes = node("Transpose<perm = [0, 2, 1]>", {x});
    const int groups = odd(3) ? width_ : 1;
    const int taps = pick({1, 3});
    std::vector operands = {planes, weight({width_, width_ / groups, taps})};
    if (odd(2)) operands.push_back(weight({width_}));
    Name y = node(str("{0}<group = {1}, pads = [{2}, {2}]>", odd(5) ? "ConvTranspose" : "Conv",
                      groups, taps / 2),
                  operands);
    if (odd(2))
      y = node("BatchNormalization",
               {y, weight({width_}), weight({width_}), weight({width_}), weight({width_}, 0.5)});
    if (odd(2)) y = either_way("Add", {y, odd(4) ? weight({width_, 1}) : planes});
    if (odd(4))
      y = node("Clip", {y, constant(type_, {}, {pick({0.0, 1.0})}), constant(type_, {}, {0.5})});
    if (odd(2)) y = activation(y);
    return node("Transpose<perm = [0, 2, 1]>", {y});
  }

  /// There and back again, with something to do on the way.
  Name layout(const Name& x) {
    const auto midway = [&](const Name& v) { return odd(2) ? v : activation(v); };
    switch (random_() % 5) {
      case 0: {
        Ints order(lead_.size() + 1);
        std::iota(order.begin(), order.end(), 0);
        for (size_t i = 1; i < order.size(); ++i) std::swap(order[i], order[random_() % (i + 1)]);
        Ints back = order;
        for (size_t i = 0; i < order.size(); ++i) back[order[i]] = static_cast<int64_t>(i);
        const Name turned = midway(node(str("Transpose<perm = {}>", list_text(order)), {x}));
        return node(str("Transpose<perm = {}>", list_text(back)), {turned});
      }
      case 1: {
        if (opset_ < 14 && lead_.back() == "0") return node("Identity", {x});
        Name flat = node("Reshape", {x, ints({-1, width_})});
        if (odd(2))
          flat = node("Add", {node("MatMul", {flat, weight({width_, width_})}), weight({width_})});
        flat = midway(flat);
        return node(opset_ >= 14 ? "Reshape<allowzero = 1>" : "Reshape",
                    {flat, node("Shape", {pick(seen_)})});
      }
      case 2: {
        const Name axis = ints({pick({0, 1, -1})});
        return node("Squeeze", {midway(node("Unsqueeze", {x, axis})), axis});
      }
      case 3: {
        const int own = type_ == "float" ? 1 : (type_ == "double" ? 11 : 10);
        const Name other = node(str("Cast<to = {}>", pick({1, 11, 11, 6})), {x});
        return node(str("Cast<to = {}>", own), {other});
      }
      default:
        return node("Expand", {node(pick({"Mul", "Div"}), {x, number(1)}),
                               odd(2) ? ints({1}) : node("Shape", {x})});
    }
  }

  Name elementwise(Name x) {
    for (int count = pick({2, 3, 9}); count > 0; --count) {
      if (odd(3)) {
        x = node(pick({"Neg", "Tanh", "Sigmoid", "Abs", "Relu", "Identity", "Erf"}), {x});
      } else {
        const std::string op = pick({"Add", "Sub", "Mul", "Max", "Min", "Sum"});
        x = either_way(op, {x, odd(2) ? pick(seen_) : (odd(4) ? x : per_column(width_))});
      }
    }
    return x;
  }

  Name block(const Name& x) {
    switch (random_() % 11) {
      case 0:
      case 1:
      case 2: return feed_forward(x);
      case 3:
      case 4: return attention(x);
      case 5: return convolution(x);
      case 6: return layout(x);
      case 7: return elementwise(x);
      case 8: return odd(2) ? norm(x) : dropout(activation(linear(x, width_, width_)));
      case 9: return norm(residual(dropout(linear(x, width_, width_)), x));
      default: {
        // The same block twice, as far as its weights are shared.
        const std::mt19937_64 again = random_;
        const Name first = activation(linear(x, width_, width_));
        random_ = again;
        return either_way("Add", {first, activation(linear(x, width_, width_))});
      }
    }
  }

  std::mt19937_64 random_;
  int opset_ = 0;
  int width_ = 0;
  int count_ = 0;
  std::string type_, nodes_;
  Axes lead_;
  std::vector<std::string> inputs_, constants_;
  std::vector<Name> computed_;
  std::vector<Name> seen_;  // Those of the blocks' own shape.
  std::map<std::pair<Ints, double>, std::vector<Name>> weights_;
};

}  // namespace

Text random_graph(uint64_t seed) { return Writer(seed).write(); }

}  // namespace solder::test
