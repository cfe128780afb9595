#include "solder/models/feed_forward.h"

#include <cmath>
#include <random>

#include "solder/ir/builder.h"

namespace solder::models {

std::vector<FeedForward> FeedForward::variants() {
  std::vector<FeedForward> all;
  for (const NormPlace place : {NormPlace::pre, NormPlace::post, NormPlace::none}) {
    for (int parts = 7; parts >= 0; --parts)
      all.push_back({place, (parts & 4) != 0, (parts & 2) != 0, (parts & 1) != 0});
  }
  return all;
}

std::string FeedForward::name() const {
  const char* place = norm == NormPlace::none ? "none" : (norm == NormPlace::pre ? "pre" : "post");
  return str("feedforward-{}-res{:d}-drop{:d}{:d}", place, residual, dropout1, dropout2);
}

Graph FeedForward::build() const {
  if (input.empty()) fail("the input needs at least one axis");
  Graph graph;
  graph.header().name = "feedforward";
  graph.header().opset = 20;
  Builder builder(graph);
  std::mt19937_64 random(seed);
  const int64_t width = input.back();

  const auto weight = [&](const std::string& name, const Ints& sizes, double centre,
                          double spread) {
    Tensor tensor(DType::float32, sizes);
    for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
      tensor.set(i, centre + spread * (static_cast<double>(random() >> 11) * 0x1p-52 - 1));
    }
    return builder(graph.add_initializer(name, tensor));
  };
  const auto linear = [&](const std::string& name, Expr x, int64_t out) {
    const int64_t in = x.type().sizes().back();
    const double spread = 1 / std::sqrt(std::max<int64_t>(in, 1));
    const Expr product = emit("MatMul", {x, weight(name + ".weight", {in, out}, 0, spread)});
    return product + weight(name + ".bias", {out}, 0, spread);
  };
  const auto layer_norm = [&](Expr x) {
    return emit("LayerNormalization",
                {x, weight("norm.weight", {width}, 1, 0.2), weight("norm.bias", {width}, 0, 0.2)});
  };
  const auto dropout = [&](Expr x) {
    return emit("Dropout", {x, x.scalar(ratio), x.literal(Tensor::scalar(DType::boolean, 1))});
  };

  const Expr x =
      linear("fc1", builder(graph.add_input("x", {DType::float32, to_shape(input)})), width);
  Expr h = norm == NormPlace::pre ? layer_norm(x) : x;
  h = emit("Gelu", {linear("fc2", h, hidden)});
  if (dropout1) h = dropout(h);
  h = linear("fc3", h, width);
  if (dropout2) h = dropout(h);
  if (residual) h = h + x;
  if (norm == NormPlace::post) h = layer_norm(h);
  graph.add_output("loss",
                   emit("ReduceMean", {linear("fc4", h, width)}, {{"keepdims", 0}}).value());
  return graph;
}

}  // namespace solder::models
