// A strict stand-in for cuBLASLt's float32, 16-bit and FP8 products. Each algorithm that it offers
// depends on all that the query promised: the problem, the alignments and the workspace.
#include <cublasLt.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <numbers>
#include <numeric>
#include <vector>

#include "emulator.h"
#include "hopper_sums.h"
#include "solder/ir/tensor.h"
#include "tally.h"

namespace solder::emulator {
namespace {

constexpr int kInvalid = CUBLAS_STATUS_INVALID_VALUE;
constexpr int kUnsupported = CUBLAS_STATUS_NOT_SUPPORTED;

struct Layout {
  cudaDataType type;
  int64_t rows, columns, ld;
  int32_t batch = 1;
  int64_t batch_stride = 0;

  bool operator==(const Layout&) const = default;
  DType dtype() const {
    switch (type) {
      case CUDA_R_32F: return DType::float32;
      case CUDA_R_16F: return DType::float16;
      case CUDA_R_16BF: return DType::bfloat16;
      case CUDA_R_8F_E4M3: return DType::float8e4m3;
      case CUDA_R_8F_E5M2: return DType::float8e5m2;
      default: throw Refusal{kUnsupported, "that type is not emulated"};
    }
  }
  int64_t width() const { return bits(dtype()) / 8; }
  size_t bytes() const {
    return ((batch - 1) * batch_stride + (columns - 1) * ld + rows) * width();
  }
};

struct Operation {
  cublasComputeType_t compute;
  cudaDataType scale;
  int32_t transa = CUBLAS_OP_N;
  int32_t transb = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
  const float* a_scale = nullptr;
  const float* b_scale = nullptr;

  bool operator==(const Operation&) const = default;
  bool has(cublasLtEpilogue_t part) const { return (epilogue & part) != 0; }
};

struct Preference {
  uint64_t workspace = 0;
  uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint32_t alignment[4] = {256, 256, 256, 256};
};

struct Problem {
  Operation op;
  Layout a, b, c, d;

  bool operator==(const Problem&) const = default;
  int64_t depth() const { return op.transa == CUBLAS_OP_N ? a.columns : a.rows; }
  bool is_fp8() const { return is_float8(a.dtype()) || is_float8(b.dtype()); }
  DType bias_type() const { return is_fp8() && d.type == CUDA_R_32F ? DType::bfloat16 : d.dtype(); }
  int64_t bias_length() const {
    if (op.has(CUBLASLT_EPILOGUE_BGRADB)) return d.columns;
    return op.has(CUBLASLT_EPILOGUE_BIAS) || op.has(CUBLASLT_EPILOGUE_BGRADA) ? d.rows : 0;
  }
};

struct Algorithm {
  Problem problem;
  Preference preference;
};

/// An algorithm is a place in its handle's list.
struct Handle {
  std::vector<Algorithm> algorithms;
};

template <class T>
T& object(void* pointer) {
  require(pointer != nullptr, kInvalid, "a handle or descriptor is null");
  return *static_cast<T*>(pointer);
}

template <class T, class Opaque>
void create(Opaque** pointer, T value) {
  *pointer = reinterpret_cast<Opaque*>(new T(std::move(value)));
}

template <class T>
void assign(T& field, const void* value, size_t bytes) {
  require(value && bytes == sizeof field, kInvalid, "an attribute has the wrong size");
  std::memcpy(static_cast<void*>(&field), value, bytes);
}

cublasStatus_t blas_call(std::string_view name, const std::function<void()>& body) {
  return static_cast<cublasStatus_t>(answer(name, CUBLAS_STATUS_INTERNAL_ERROR, body));
}

size_t alignment_of(const void* address) {
  return size_t{1} << std::countr_zero(reinterpret_cast<uintptr_t>(address) | 256);
}

void check_types(const Problem& p) {
  const bool is_wide = p.d.type == CUDA_R_32F;
  const bool inputs_fit = p.is_fp8()
                              ? is_float8(p.a.dtype()) && is_float8(p.b.dtype()) &&
                                    (p.a.type == CUDA_R_8F_E4M3 || p.b.type == CUDA_R_8F_E4M3) &&
                                    (is_wide || is_half(p.d.dtype()))
                              : p.a.dtype() == p.b.dtype() && (is_wide || p.d.type == p.a.type);
  const bool compute_fits =
      p.op.compute == CUBLAS_COMPUTE_32F ||
      (p.op.compute == CUBLAS_COMPUTE_32F_FAST_TF32 && p.a.type == CUDA_R_32F);
  require(inputs_fit && p.c.type == p.d.type && compute_fits && p.op.scale == CUDA_R_32F,
          kUnsupported, "that combination of types is not supported");
  require(p.is_fp8() || (!p.op.a_scale && !p.op.b_scale), kInvalid,
          "only FP8 matrices take a scale");
}

void check_fp8(const Problem& p) {
  require(capability() >= 89, kUnsupported, "FP8 needs compute capability 8.9");
  require(p.op.transa == CUBLAS_OP_T && p.op.transb == CUBLAS_OP_N, kUnsupported,
          "FP8 needs A transposed and B plain");
  require(p.depth() % 16 == 0 && p.d.rows * p.d.width() % 16 == 0, kUnsupported,
          "FP8 needs k and a column of C to be multiples of 16 bytes");
  for (const Layout& x : {p.a, p.b, p.c, p.d})
    require(x.ld * x.width() % 16 == 0 && x.batch_stride * x.width() % 16 == 0, kUnsupported,
            "FP8 needs strides that are multiples of 16 bytes");
  require(alignment_of(p.op.a_scale) >= 16 && alignment_of(p.op.b_scale) >= 16, kUnsupported,
          "a scale is not on a 16-byte boundary");
}

Problem checked_problem(void* operation, void* a, void* b, void* c, void* d) {
  const Problem p{object<Operation>(operation), object<Layout>(a), object<Layout>(b),
                  object<Layout>(c), object<Layout>(d)};
  for (const Layout& x : {p.a, p.b, p.c, p.d}) {
    require(x.rows > 0 && x.columns > 0 && x.batch > 0, kInvalid, "a matrix is empty");
    require(x.ld >= x.rows, kInvalid, "a leading dimension is less than the rows");
    require(std::max({x.rows, x.columns, x.ld}) <= INT32_MAX, kUnsupported, "a size exceeds int32");
    require(x.batch == p.d.batch, kInvalid, "the batch counts differ");
    require(x.batch_stride >= 0, kInvalid, "a batch stride is negative");
  }
  check_types(p);
  if (p.is_fp8()) check_fp8(p);
  const bool plain_a = p.op.transa == CUBLAS_OP_N;
  const bool plain_b = p.op.transb == CUBLAS_OP_N;
  require((plain_a ? p.a.rows : p.a.columns) == p.d.rows &&
              (plain_b ? p.b.columns : p.b.rows) == p.d.columns &&
              (plain_b ? p.b.rows : p.b.columns) == p.depth() && p.c.rows == p.d.rows &&
              p.c.columns == p.d.columns,
          kInvalid, "the sizes of the matrices do not fit each other");
  require(p.d.batch == 1 || p.d.batch_stride >= p.d.ld * (p.d.columns - 1) + p.d.rows, kInvalid,
          "the results of a batch overlap");
  switch (p.op.epilogue) {
    case CUBLASLT_EPILOGUE_DEFAULT:
    case CUBLASLT_EPILOGUE_BIAS:
    case CUBLASLT_EPILOGUE_GELU:
    case CUBLASLT_EPILOGUE_GELU_BIAS: break;
    case CUBLASLT_EPILOGUE_BGRADA: require(plain_a, kUnsupported, "BGRADA needs a plain A"); break;
    case CUBLASLT_EPILOGUE_BGRADB:
      require(!plain_b, kUnsupported, "BGRADB needs B transposed");
      break;
    default: throw Refusal{kUnsupported, "that epilogue is not emulated"};
  }
  require(p.bias_length() == 0 || p.op.bias, kInvalid, "the epilogue has no bias pointer");
  return p;
}

/// One matrix of op(X), with each of its rows adjacent, rounded as the compute type rounds it.
std::vector<float> gather(const Problem& p, const void* x, int64_t item, const Layout& layout,
                          bool by_rows) {
  const uint32_t dropped = p.op.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? 0x1fff : 0;
  const DType dtype = layout.dtype();
  std::vector<float> lines(layout.rows * layout.columns);
  for (int64_t column = 0; column < layout.columns; ++column) {
    for (int64_t row = 0; row < layout.rows; ++row) {
      const auto bits = std::bit_cast<uint32_t>(static_cast<float>(
          read_element<double>(x, dtype, item * layout.batch_stride + column * layout.ld + row)));
      lines[by_rows ? row * layout.columns + column : column * layout.rows + row] =
          std::bit_cast<float>((bits + dropped / 2) & ~dropped);
    }
  }
  return lines;
}

__attribute__((no_sanitize("address", "undefined"))) double dot(const float* a, const float* b,
                                                                int64_t count) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (int64_t i = 0; i < count; ++i) total += double{a[i]} * b[i];
  return total;
}

struct Operands {
  float alpha, beta;
  const void *a, *b, *c;
  void* d;
};

void multiply(const Problem& p, const Operands& x, int64_t item) {
  const int64_t k = p.depth();
  const auto a = gather(p, x.a, item, p.a, p.op.transa == CUBLAS_OP_N);
  const auto b = gather(p, x.b, item, p.b, p.op.transb != CUBLAS_OP_N);
  const double alpha =
      double{x.alpha} * (p.op.a_scale ? *p.op.a_scale : 1) * (p.op.b_scale ? *p.op.b_scale : 1);
  const DType dtype = p.d.dtype();
  const bool truncates = p.is_fp8() && setting("FP8_SUMS") == "hopper";
  for (int64_t j = 0; j < p.d.columns; ++j) {
    for (int64_t i = 0; i < p.d.rows; ++i) {
      double z =
          alpha * (truncates ? hopper_dot({&a[i * k], p.a.dtype()}, {&b[j * k], p.b.dtype()}, k)
                             : dot(&a[i * k], &b[j * k], k));
      if (x.beta != 0)
        z += x.beta * read_element<double>(x.c, dtype, item * p.c.batch_stride + j * p.c.ld + i);
      if (p.op.has(CUBLASLT_EPILOGUE_BIAS)) z += read_element<double>(p.op.bias, p.bias_type(), i);
      if (p.op.has(CUBLASLT_EPILOGUE_GELU))
        z *= (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (z + 0.044715 * z * z * z))) / 2;
      write_element(x.d, dtype, item * p.d.batch_stride + j * p.d.ld + i, z);
    }
  }
  if (!p.op.has(CUBLASLT_EPILOGUE_BGRADA) && !p.op.has(CUBLASLT_EPILOGUE_BGRADB)) return;
  const std::vector<float>& summed = p.op.has(CUBLASLT_EPILOGUE_BGRADA) ? a : b;
  for (int64_t i = 0; i < p.bias_length(); ++i)
    write_element(p.op.bias, p.bias_type(), i,
                  std::accumulate(&summed[i * k], &summed[i * k] + k, 0.0));
}

void count_traffic(const Problem& p, const Operands& x) {
  const auto columns = [](const Layout& layout, const void* first, auto note) {
    for (int64_t i = 0; i < layout.batch * layout.columns; ++i) {
      const int64_t offset =
          i / layout.columns * layout.batch_stride + i % layout.columns * layout.ld;
      note(static_cast<const char*>(first) + offset * layout.width(), layout.rows * layout.width());
    }
  };
  tally::begin_launch();
  columns(p.a, x.a, tally::read);
  columns(p.b, x.b, tally::read);
  if (x.beta != 0) columns(p.c, x.c, tally::read);
  columns(p.d, x.d, tally::wrote);
  if (p.op.bias) tally::read(p.op.bias, p.bias_length() * bits(p.bias_type()) / 8);
}

void run(const Problem& p, const Operands& x, void* workspace, size_t workspace_bytes) {
  const auto use = [&](const void* address, size_t bytes) {
    require(bytes == 0 || memory::holds(address, bytes), cudaErrorIllegalAddress,
            "an operand of a product is not within device memory");
    const auto first = reinterpret_cast<uintptr_t>(address);
    const auto d = reinterpret_cast<uintptr_t>(x.d);
    return bytes > 0 && first < d + p.d.bytes() && d < first + bytes;
  };
  if (tally::is_counting()) count_traffic(p, x);
  use(x.d, p.d.bytes());
  require(!use(x.a, p.a.bytes()) && !use(x.b, p.b.bytes()) &&
              !use(x.c, x.beta == 0 || x.c == x.d ? 0 : p.c.bytes()) &&
              !use(p.op.bias, p.bias_length() * bits(p.bias_type()) / 8) &&
              !use(p.op.a_scale, p.op.a_scale ? 4 : 0) &&
              !use(p.op.b_scale, p.op.b_scale ? 4 : 0) && !use(workspace, workspace_bytes),
          cudaErrorLaunchFailure, "the result of a product overlaps an operand");
  if (workspace_bytes > 0) std::memset(workspace, 0xff, workspace_bytes);
  for (int64_t item = 0; item < p.d.batch; ++item) multiply(p, x, item);
}

}  // namespace
}  // namespace solder::emulator

using namespace solder::emulator;

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) { return last_reason(); }

size_t cublasLtGetVersion() { return CUBLAS_VERSION; }

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return blas_call(__func__, [&] {
    require(!is_capturing(), CUBLAS_STATUS_NOT_INITIALIZED, "a stream is capturing");
    create(handle, Handle{});
  });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return blas_call(__func__, [&] { delete &object<Handle>(handle); });
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t ld) {
  return blas_call(__func__, [&] {
    create(layout, Layout{type, static_cast<int64_t>(rows), static_cast<int64_t>(columns), ld});
  });
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) {
  return blas_call(__func__, [&] { delete &object<Layout>(layout); });
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute,
                                                const void* value, size_t bytes) {
  return blas_call(__func__, [&] {
    auto& x = object<Layout>(layout);
    switch (attribute) {
      case CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: return assign(x.batch, value, bytes);
      case CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: return assign(x.batch_stride, value, bytes);
      default: throw Refusal{kUnsupported, "that attribute is not emulated"};
    }
  });
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation,
                                        cublasComputeType_t compute, cudaDataType_t scale) {
  return blas_call(__func__, [&] { create(operation, Operation{compute, scale}); });
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t operation) {
  return blas_call(__func__, [&] { delete &object<Operation>(operation); });
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  return blas_call(__func__, [&] {
    auto& x = object<Operation>(operation);
    switch (attribute) {
      case CUBLASLT_MATMUL_DESC_TRANSA: return assign(x.transa, value, bytes);
      case CUBLASLT_MATMUL_DESC_TRANSB: return assign(x.transb, value, bytes);
      case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(x.epilogue, value, bytes);
      case CUBLASLT_MATMUL_DESC_A_SCALE_POINTER: return assign(x.a_scale, value, bytes);
      case CUBLASLT_MATMUL_DESC_B_SCALE_POINTER: return assign(x.b_scale, value, bytes);
      case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(x.bias, value, bytes);
      default: throw Refusal{kUnsupported, "that attribute is not emulated"};
    }
  });
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return blas_call(__func__, [&] { create(preference, Preference{}); });
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) {
  return blas_call(__func__, [&] { delete &object<Preference>(preference); });
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t attribute,
                                                    const void* value, size_t bytes) {
  return blas_call(__func__, [&] {
    auto& x = object<Preference>(preference);
    switch (attribute) {
      case CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: return assign(x.workspace, value, bytes);
      case CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK: return assign(x.reductions, value, bytes);
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES: return assign(x.alignment[0], value, bytes);
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES: return assign(x.alignment[1], value, bytes);
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES: return assign(x.alignment[2], value, bytes);
      case CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES: return assign(x.alignment[3], value, bytes);
      default: throw Refusal{kUnsupported, "that attribute is not emulated"};
    }
  });
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  return blas_call(__func__, [&] {
    require(wanted > 0, kInvalid, "no algorithm was asked for");
    require(!is_capturing(), CUBLAS_STATUS_INTERNAL_ERROR, "a stream is capturing");
    const Algorithm algorithm{checked_problem(operation, a, b, c, d),
                              object<Preference>(preference)};
    // The manual allows three ways of having no algorithm.
    const std::string_view offered = setting("HEURISTICS");
    const bool is_plain = algorithm.problem.op.epilogue == CUBLASLT_EPILOGUE_DEFAULT;
    require(offered != "none", kUnsupported, "there is no algorithm");
    const bool is_withheld = offered == "plain" && !is_plain;
    *count = is_withheld && algorithm.problem.op.has(CUBLASLT_EPILOGUE_BIAS) ? 0 : 1;
    if (*count == 0) return;
    results[0] = {.workspaceSize = std::min<size_t>(algorithm.preference.workspace, 4096),
                  .state = is_withheld ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS};
    if (is_withheld) return;
    std::vector<Algorithm>& known = object<Handle>(handle).algorithms;
    known.push_back(algorithm);
    results[0].algo.data[0] = known.size();
    if (wanted > 1) results[(*count)++] = results[0];  // For a caller that tunes.
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algo,
                              void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  return blas_call(__func__, [&] {
    const Problem problem = checked_problem(operation, a_layout, b_layout, c_layout, d_layout);
    const std::vector<Algorithm>& known = object<Handle>(handle).algorithms;
    require(algo && algo->data[0] - 1 < known.size(), kInvalid, "that is not an algorithm");
    Algorithm chosen = known[algo->data[0] - 1];
    require(alignment_of(problem.op.bias) >= alignment_of(chosen.problem.op.bias), kUnsupported,
            "the bias is less aligned than the query promised");
    chosen.problem.op.bias = problem.op.bias;
    chosen.problem.op.a_scale = problem.op.a_scale;
    chosen.problem.op.b_scale = problem.op.b_scale;
    require(chosen.problem == problem, kUnsupported, "the algorithm is for another problem");

    const void* matrices[] = {a, b, c, d};
    for (int i = 0; i < 4; ++i) {
      require(matrices[i] && alignment_of(matrices[i]) >= chosen.preference.alignment[i],
              kUnsupported, "a matrix is less aligned than the query promised");
      require(!problem.is_fp8() || alignment_of(matrices[i]) >= 16, kUnsupported,
              "FP8 needs matrices on 16-byte boundaries");
    }
    require(c != d || problem.c == problem.d, kInvalid, "C is D, but with another layout");
    const size_t needed = std::min<size_t>(chosen.preference.workspace, 4096);
    require(workspace_bytes >= needed && alignment_of(workspace) >= 256, kInvalid,
            "the workspace is too small, or misaligned");
    require(alpha && beta && !memory::holds(alpha, 0) && !memory::holds(beta, 0), kInvalid,
            "alpha and beta must be on the host");
    const Operands operands{
        *static_cast<const float*>(alpha), *static_cast<const float*>(beta), a, b, c, d};
    enqueue(stream, [=] { run(problem, operands, workspace, needed); });
  });
}
