#include "tensor_cores.h"

#include <cmath>
#include <cstdlib>
#include <random>

namespace solder::cuda {
namespace {

using Part = TiledAttention::Part;

const char* name_of(Cores cores) { return cores == Cores::wgmma ? "wgmma" : "mma.sync"; }

/// Every kernel, on two heads that share their keys, with ragged tiles and a bias.
class Trial {
 public:
  Trial(const Gpu& gpu, DType dtype, int size) : gpu_(gpu), dtype_(dtype) {
    a_ = {.batch = 1,
          .heads = 2,
          .kv_heads = 1,
          .queries = 21,
          .keys = 77,
          .size = size,
          .value_size = size,
          .scale = 0.25F};
    for (Heads* x : {&a_.q, &a_.y, &a_.dy, &a_.dq}) *x = random_heads(a_.heads, a_.queries, size);
    for (Heads* x : {&a_.k, &a_.v, &a_.dk, &a_.dv}) *x = random_heads(a_.kv_heads, a_.keys, size);
    a_.dbias = random_heads(1, a_.queries, a_.keys);
    a_.masks.biases[0] = {.x = random_heads(1, a_.queries, a_.keys).x, .row = a_.keys, .column = 1};
    a_.statistics = static_cast<float*>(allocate(2 * sizeof(float) * a_.rows()));
    a_.lines = static_cast<QueryLine*>(allocate(sizeof(QueryLine) * a_.padded_rows()));
  }

  bool agrees_with_plain(Cores cores) {
    constexpr double kAllowed = 0.02;  // In relative L2 error. Rounding to bfloat16 gives 0.004.
    if (plain_.empty()) plain_ = results_on(Cores::plain);
    return std::ranges::equal(results_on(cores), plain_,
                              [](const Tensor& found, const Tensor& right) {
                                double error = 0;
                                double norm = 0;
                                for (int64_t i = 0; i < right.size(); ++i) {
                                  error += std::pow(found.at(i) - right.at(i), 2);
                                  norm += std::pow(right.at(i), 2);
                                }
                                return error <= kAllowed * kAllowed * norm;
                              });
  }

 private:
  void* allocate(size_t bytes) { return memory_.emplace_back(Gpu::allocate(bytes)).get(); }

  Heads random_heads(int64_t heads, int64_t rows, int64_t columns) {
    Tensor values(dtype_, {heads, rows, columns});
    for (int64_t i = 0; i < values.size(); ++i)
      values.set(i, std::uniform_real_distribution(-1.0, 1.0)(random_));
    void* data = allocate(values.byte_size());
    gpu_.copy(data, values.data(), values.byte_size(), cudaMemcpyHostToDevice);
    gpu_.wait();
    return {.x = {data, dtype_}, .head = rows * columns, .row = columns};
  }

  std::vector<Tensor> results_on(Cores cores) {
    const std::pair<Heads, int> results[] = {
        {a_.y, a_.heads}, {a_.dq, a_.heads}, {a_.dk, 1}, {a_.dv, 1}, {a_.dbias, 1}};
    std::vector<Tensor> tensors;
    for (const auto& [x, heads] : results)
      gpu_.zero(x.x.data, tensors.emplace_back(dtype_, Ints{heads * x.head}).byte_size());
    a_.cores = cores;
    for (const Part part : {Part::forward, Part::queries, Part::keys, Part::bias}) {
      fit_shared_memory(gpu_, a_, part);
      launch(gpu_.stream(), a_, part);
    }
    for (size_t i = 0; i < tensors.size(); ++i)
      gpu_.copy(tensors[i].mutable_data(), results[i].first.x.data, tensors[i].byte_size(),
                cudaMemcpyDeviceToHost);
    gpu_.wait();
    return tensors;
  }

  const Gpu& gpu_;
  DType dtype_;
  std::minstd_rand random_;
  std::vector<Memory> memory_;
  TiledAttention a_;
  std::vector<Tensor> plain_;
};

}  // namespace

std::vector<Cores> TensorCores::candidates() const {
  const char* variable = std::getenv("SOLDER_TENSOR_CORES");
  const std::string_view wanted = variable && *variable ? variable : "mma";
  if (wanted == "none") return {};
  if (wanted != "mma" && wanted != "wgmma")
    throw DeviceFailure(str("SOLDER_TENSOR_CORES is mma, wgmma or none, not '{}'", wanted));
  if (wanted == "wgmma" && gpu_.model().capability == 90) return {Cores::wgmma, Cores::mma};
  return {Cores::mma};
}

Cores TensorCores::choose(DType dtype, const TiledAttention& a) {
  const std::vector<Cores> all = candidates();
  if (all.empty() || !is_half(dtype) || a.size % 8 != 0 || a.value_size % 8 != 0)
    return Cores::plain;
  if (gpu_.is_on_paper()) return all.front();
  const std::pair kind(dtype, a.result_panels());
  if (chosen_.contains(kind)) return chosen_.at(kind);
  Trial trial(gpu_, dtype, a.result_panels() * kCoverTile - 8);
  for (const Cores cores : all) {
    if (trial.agrees_with_plain(cores)) return chosen_[kind] = cores;
    if (warn_)
      warn_(str("{} attention on {} gives wrong results on {}, so it is not used", dtype,
                name_of(cores), gpu_.model().name));
  }
  return chosen_[kind] = Cores::plain;
}

bool fit_shared_memory(const Gpu& gpu, TiledAttention& a, Part part) {
  // The plain kernel waits for what it fetches, so a second stage would gain nothing.
  a.stages = a.cores == Cores::plain || part == Part::bias ? 1 : 2;
  if (a.shared_bytes(part) > gpu.model().shared_bytes) a.stages = 1;
  return a.shared_bytes(part) <= gpu.model().shared_bytes;
}

}  // namespace solder::cuda
