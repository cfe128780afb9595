#pragma once

#include "solder/ir/io.h"
#include "solder/runtime/predictor.h"
#include "support/support.h"

namespace solder::test {

/// [N,6,64,64] to 3 filters of 3x3, where each weight of filter f is f + 1. An input that is not
/// float32 is cast to bfloat16 first.
inline Graph convolution_model(const std::string& type = "float") {
  const std::string cast = type == "float" ? "" : "h = Cast<to = 16>(x) k = Cast<to = 16>(w)";
  Graph graph =
      parse({type + "[N,6,64,64] x", cast + (cast.empty() ? "y = Conv(x, w)" : " y = Conv(h, k)"),
             str("float[3,6,3,3] w = {{{}}}", join(std::vector<std::string>(162, "0"))), "y", 22});
  Tensor weights(DType::float32, {3, 6, 3, 3});
  for (int64_t i = 0, filter = 0; i < weights.size(); filter = ++i / 54)
    weights.set(i, static_cast<double>(filter + 1));
  graph.store(graph.find("w"), weights);
  return graph;
}

/// The last element of that model's output, which is 162 times `fill`.
inline float convolve(Predictor& predictor, const Ints& sizes, float fill) {
  predictor.input("x").reshape(sizes);
  predictor.input("x").copy_from_cpu(std::vector<float>(element_count(sizes), fill));
  predictor.run();
  std::vector<float> y(element_count(predictor.output("y").shape()));
  predictor.output("y").copy_to_cpu(y);
  return y.back();
}

}  // namespace solder::test
