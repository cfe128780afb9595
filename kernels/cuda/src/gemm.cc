#include "gemm.h"

#include <numeric>
#include <utility>

#include "tuning.h"

namespace solder::cuda {
namespace {

// The library checks each attribute's exact size, so callers spell the type.
template <class T>
void set(const Owned<cublasLtMatmulDesc_t>& object, cublasLtMatmulDescAttributes_t name,
         std::type_identity_t<T> value) {
  check(
      cublasLtMatmulDescSetAttribute(object.get(), name, static_cast<void*>(&value), sizeof value),
      "cublasLtMatmulDescSetAttribute");
}
template <class T>
void set(const Owned<cublasLtMatrixLayout_t>& object, cublasLtMatrixLayoutAttribute_t name,
         std::type_identity_t<T> value) {
  check(cublasLtMatrixLayoutSetAttribute(object.get(), name, &value, sizeof value),
        "cublasLtMatrixLayoutSetAttribute");
}
template <class T>
void set(const Owned<cublasLtMatmulPreference_t>& object, cublasLtMatmulPreferenceAttributes_t name,
         std::type_identity_t<T> value) {
  check(cublasLtMatmulPreferenceSetAttribute(object.get(), name, &value, sizeof value),
        "cublasLtMatmulPreferenceSetAttribute");
}

cublasLtEpilogue_t epilogue_of(Gemm::Ending ending) {
  switch (ending) {
    case Gemm::Ending::bias: return CUBLASLT_EPILOGUE_BIAS;
    case Gemm::Ending::gelu: return CUBLASLT_EPILOGUE_GELU;
    case Gemm::Ending::bias_gelu: return CUBLASLT_EPILOGUE_GELU_BIAS;
    case Gemm::Ending::sum_a_rows: return CUBLASLT_EPILOGUE_BGRADB;
    case Gemm::Ending::sum_b_rows: return CUBLASLT_EPILOGUE_BGRADA;
    default: return CUBLASLT_EPILOGUE_DEFAULT;
  }
}

cudaDataType type_of(DType dtype) {
  switch (dtype) {
    case DType::float16: return CUDA_R_16F;
    case DType::bfloat16: return CUDA_R_16BF;
    case DType::float8e4m3: return CUDA_R_8F_E4M3;
    case DType::float8e5m2: return CUDA_R_8F_E5M2;
    default: return CUDA_R_32F;
  }
}

/// How many of `count` products go into one call. Some algorithms put the batch on a grid's z axis.
int32_t batch_per_call(int64_t count) {
  int32_t batch = static_cast<int32_t>(std::min<int64_t>(count, 65535));
  while (count % batch != 0) --batch;
  return batch;
}

/// The loops of a batch, with strides in a, b and the result.
Loops batch_loops(const Product& p) {
  Loops loops = p.batch;
  for (int64_t& stride : loops.strides.emplace_back(dense_strides(loops.sizes)))
    stride *= p.m * p.n;
  return loops.merged();
}

}  // namespace

std::optional<Gemm> Gemm::plan(const Gpu& gpu, const Product& product, Types types, Ending ending) {
  Gemm gemm(gpu, product, types, ending);
  if (gpu.is_on_paper()) return gemm;
  gemm.describe();
  if (!gemm.choose_algorithm()) return std::nullopt;
  return gemm;
}

Gemm Gemm::plain(const Gpu& gpu, const Product& p, Types types) {
  std::optional<Gemm> gemm = plan(gpu, p, types, Ending::none);
  if (!gemm)
    fail("cuBLASLt has no algorithm for a product of {3}[{0},{2}] and {4}[{2},{1}]", p.m, p.n, p.k,
         types.a, types.b);
  return *std::move(gemm);
}

int64_t Gemm::calls_for(const Product& product) {
  const Ints sizes = batch_loops(product).sizes;
  return element_count(sizes) / batch_per_call(sizes.back());
}

Gemm::Gemm(const Gpu& gpu, const Product& product, Types types, Ending ending)
    : gpu_(&gpu),
      product_(product),
      types_(types),
      ending_(ending),
      calls_(batch_loops(product)),
      batch_(batch_per_call(calls_.sizes.back())) {
  calls_.sizes.back() /= batch_;
  size_t operand = 0;
  for (const DType dtype : {types.a, types.b, types.y}) {
    Ints& strides = calls_.strides[operand];
    batch_strides_[operand++] = std::exchange(strides.back(), strides.back() * batch_);
    for (int64_t& step : strides) step *= bits(dtype) / 8;
  }
}

void Gemm::describe() {
  const Product& p = product_;
  operation_ =
      make_owned("cublasLtMatmulDescCreate", cublasLtMatmulDescDestroy, cublasLtMatmulDescCreate,
                 gpu_->allows_tf32() && types_.a == DType::float32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                   : CUBLAS_COMPUTE_32F,
                 CUDA_R_32F);
  const auto layout = [&](size_t operand, DType dtype, int64_t rows, int64_t columns,
                          bool transposed, int64_t row_stride) {
    if (transposed) std::swap(rows, columns);
    auto result = make_owned("cublasLtMatrixLayoutCreate", cublasLtMatrixLayoutDestroy,
                             cublasLtMatrixLayoutCreate, type_of(dtype), columns, rows, row_stride);
    if (batch_ > 1) {
      set<int32_t>(result, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch_);
      set<int64_t>(result, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_strides_[operand]);
    }
    return result;
  };
  a_ = layout(0, types_.a, p.m, p.k, p.a_transposed, p.a_row_stride());
  b_ = layout(1, types_.b, p.k, p.n, p.b_transposed, p.b_row_stride());
  y_ = layout(2, types_.y, p.m, p.n, false, p.n);
  set<int32_t>(operation_, CUBLASLT_MATMUL_DESC_TRANSA, p.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<int32_t>(operation_, CUBLASLT_MATMUL_DESC_TRANSB, p.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  set<uint32_t>(operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue_of(ending_));
  // The query reads only these pointers' alignment, which all buffers share.
  if (const auto* any = static_cast<const float*>(gpu_->workspace()); is_float8(types_.a))
    set_scales(any, any);
  if (ending_ != Ending::none && ending_ != Ending::gelu)
    set<const void*>(operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, gpu_->workspace());
}

bool Gemm::choose_algorithm() {
  const auto preference =
      make_owned("cublasLtMatmulPreferenceCreate", cublasLtMatmulPreferenceDestroy,
                 cublasLtMatmulPreferenceCreate);
  set<uint64_t>(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, gpu_->workspace_bytes());
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  const auto alignment = [&](size_t operand) {
    size_t bytes = Device::kAlignment;
    for (size_t axis = 0; axis < calls_.sizes.size(); ++axis) {
      if (calls_.sizes[axis] > 1)
        bytes = std::gcd(bytes, static_cast<size_t>(calls_.strides[operand][axis]));
    }
    return static_cast<uint32_t>(bytes);
  };
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(1));
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(0));
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(2));
  set<uint32_t>(preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(2));

  constexpr int kWanted = 8;
  cublasLtMatmulHeuristicResult_t results[kWanted] = {};
  int count = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(gpu_->blas(), operation_.get(), b_.get(), a_.get(), y_.get(),
                                     y_.get(), preference.get(), kWanted, results, &count);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  check(status, "cublasLtMatmulAlgoGetHeuristic");
  std::vector<cublasLtMatmulAlgo_t> candidates;
  for (const cublasLtMatmulHeuristicResult_t& result : std::span(results, count)) {
    if (result.state == CUBLAS_STATUS_SUCCESS) candidates.push_back(result.algo);
  }
  if (candidates.empty()) return false;
  algorithm_ = candidates[gpu_->tunes() ? fastest(candidates) : 0];
  return true;
}

// One call stands for all of a batch's.
size_t Gemm::fastest(const std::vector<cublasLtMatmulAlgo_t>& candidates) const {
  const Product& p = product_;
  const std::string key =
      str("cuBLASLt {} {} {} {} {} {} {}", cublasLtGetVersion(), types_.a, types_.b, types_.y,
          static_cast<int>(ending_), gpu_->allows_tf32(),
          list_text(Ints{p.m, p.n, p.k, p.a_transposed, p.b_transposed, p.a_row_stride(),
                         p.b_row_stride(), batch_, batch_strides_[0], batch_strides_[1]}));
  const auto operand = [&](size_t which, DType dtype, int64_t count) {
    return made_up_operand(*gpu_, ((batch_ - 1) * batch_strides_[which] + count) * bits(dtype) / 8);
  };
  return fastest_of(*gpu_, key, candidates.size(), [&](size_t i) -> Kernel {
    Gemm trial = *this;
    trial.algorithm_ = candidates[i];
    std::ranges::fill(trial.calls_.sizes, 1);
    const bool has_vector = ending_ != Ending::none && ending_ != Ending::gelu;
    return [trial, a = operand(0, types_.a, (p.a_transposed ? p.k : p.m) * p.a_row_stride()),
            b = operand(1, types_.b, (p.b_transposed ? p.n : p.k) * p.b_row_stride()),
            y = operand(2, types_.y, p.m * p.n),
            vector = has_vector
                         ? made_up_operand(*gpu_, std::max(p.m, p.n) * sizeof(float))
                         : nullptr] { trial(a.get(), b.get(), nullptr, y.get(), vector.get()); };
  });
}

Launch Gemm::cost(bool has_addend) const {
  const Product& p = product_;
  const auto bytes = [&](size_t operand, DType dtype, int64_t count) {
    return (batch_strides_[operand] == 0 ? 1 : batch_) * count * bits(dtype) / 8;
  };
  const int64_t vector = ending_ == Ending::sum_a_rows ? p.m : p.n;
  const bool has_vector = ending_ != Ending::none && ending_ != Ending::gelu;
  return {.kernel = "cublasLtMatmul",
          .bytes = bytes(0, types_.a, p.m * p.k) + bytes(1, types_.b, p.k * p.n) +
                   bytes(2, types_.y, p.m * p.n) * (has_addend ? 2 : 1) +
                   (has_vector ? vector * bits(types_.y) / 8 : 0),
          .kind = Launch::Kind::product,
          .flops = p.flops() / static_cast<double>(element_count(calls_.sizes)),
          .operands = types_.a};
}

void Gemm::set_scales(const float* of_a, const float* of_b) const {
  if (gpu_->is_on_paper()) return;
  set<const void*>(operation_, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, of_b);
  set<const void*>(operation_, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, of_a);
}

void Gemm::operator()(const void* a, const void* b, const void* addend, void* y,
                      const void* vector) const {
  if (std::vector<Launch>* listing = gpu_->stream().listing) {
    listing->insert(listing->end(), element_count(calls_.sizes), cost(addend != nullptr));
    return;
  }
  if (vector) set<const void*>(operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, vector);
  const float alpha = 1;
  const float beta = addend ? 1 : 0;
  for (int64_t call = 0, count = element_count(calls_.sizes); call < count; ++call) {
    const auto offset = [&](size_t operand) {
      return offset_of(call, calls_.sizes, calls_.strides[operand]);
    };
    const auto at = [&](const void* matrix, size_t operand) {
      return static_cast<const char*>(matrix) + offset(operand);
    };
    check(cublasLtMatmul(gpu_->blas(), operation_.get(), &alpha, at(b, 1), b_.get(), at(a, 0),
                         a_.get(), &beta, at(addend ? addend : y, 2), y_.get(),
                         static_cast<char*>(y) + offset(2), y_.get(), &algorithm_,
                         gpu_->workspace(), gpu_->workspace_bytes(), gpu_->stream().handle),
          "cublasLtMatmul");
  }
}

}  // namespace solder::cuda
