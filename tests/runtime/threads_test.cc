// Also run under ThreadSanitizer, which cannot see into OpenMP; so each predictor has one thread.

#include <thread>

#include "support/convolution.h"

namespace solder::test {
namespace {

template <class Work>
void on_four_threads(Work work) {
  std::vector<std::jthread> threads;
  for (int i = 1; i <= 4; ++i) threads.emplace_back(work, i);
}

TEST(Clones, RunSideBySide) {
  const Graph graph = load_model(source_path("models/bert-tiny.onnx"));
  const Predictor first = create_predictor({.model_buffer = serialize_model(graph), .threads = 1});
  const auto result = [&](Predictor& predictor, int seed) {
    const Tensors inputs = generate_inputs(graph, {}, seed);
    for (const auto& [name, x] : inputs)
      predictor.input(name).share_external_data({x.data(), x.dtype(), x.sizes()});
    predictor.run();
    std::vector<float> y(element_count(predictor.output("last_hidden_state").shape()));
    predictor.output("last_hidden_state").copy_to_cpu(y);
    return y;
  };
  std::vector<float> results[5];
  on_four_threads([&](int i) {
    Predictor own = first.clone();
    for (int run = 0; run < 3; ++run) results[i] = result(own, i);
  });
  Predictor alone = first.clone();
  for (int i = 1; i <= 4; ++i) EXPECT_EQ(results[i], result(alone, i));
}

TEST(Clones, ConvolveSideBySide) {
  const Predictor first =
      create_predictor({.model_buffer = serialize_model(convolution_model()), .threads = 1});
  on_four_threads([&](int i) {
    Predictor own = first.clone();
    for (const int batch : {i, 1})
      EXPECT_EQ(convolve(own, {batch, 6, 64, 64}, static_cast<float>(i)), 162 * i);
  });
}

TEST(Clones, ShareTheirWeights) {
  const size_t at_first = heap_bytes_in_use();
  Graph graph = parse({"float[1,1024] x, float[1024,1024] v", "y = MatMul(x, v)"});
  const Tensor weights = generate_inputs(graph).at("v");
  graph.replace_all_uses(graph.find("v"), graph.add_initializer("w", weights));
  if (heap_bytes_in_use() - at_first < weights.byte_size())
    GTEST_SKIP() << "a sanitizer has the heap";
  const auto run = [&](Predictor& predictor) {
    predictor.input("v").share_external_data({weights.data(), DType::float32, weights.sizes()});
    return convolve(predictor, {1, 1024}, 1);
  };
  Predictor first = create_predictor({.model_buffer = serialize_model(graph), .threads = 1});
  const float y = run(first);
  const size_t before = heap_bytes_in_use();
  Predictor second = first.clone();
  EXPECT_EQ(run(second), y);
  EXPECT_LT(heap_bytes_in_use(), before + weights.byte_size() / 2);
}

TEST(Predictors, AreCreatedSideBySide) {
  const std::string bytes = serialize_model(parse({"float[1] x", "r = Relu(x) y = Add(r, x)"}));
  on_four_threads([&](int) {
    Predictor own = create_predictor({.model_buffer = bytes, .threads = 1});
    EXPECT_EQ(convolve(own, {1}, 2), 4);
  });
}

}  // namespace
}  // namespace solder::test

// oneDNN is not instrumented, so the atomics that guard its statics and its cache go unseen.
// NOLINTNEXTLINE(readability-identifier-naming): the sanitizer's name.
extern "C" const char* __tsan_default_suppressions() { return "race:libdnnl.so"; }
