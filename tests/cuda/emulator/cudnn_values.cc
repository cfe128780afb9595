// The values of cuDNN's graphs, from their descriptions alone.
#include <algorithm>
#include <bit>

#include "cudnn_objects.h"
#include "emulator.h"
#include "solder/kernels/layout.h"
#include "tally.h"

namespace solder::emulator {
namespace {

/// Dense, with its axes in the order in which they are described.
struct Array {
  Ints sizes;
  std::vector<double> values;
};

class GraphRun {
 public:
  explicit GraphRun(const std::map<int64_t, void*>& addresses) : addresses_(addresses) {}

  void run(const Described& op) {
#define NAMES(OP, X, W, Y)                                                                    \
  {                                                                                           \
    CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_##X, CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_##W, \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_##Y,                                          \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_CONV_DESC,                                    \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_ALPHA,                                        \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_BETA                                          \
  }
    switch (op.kind) {
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
        return convolve(op, 0, NAMES(BWD_DATA, DX, W, DY));
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
        return convolve(op, 1, NAMES(BWD_FILTER, X, DW, DY));
      case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
        return convolve(op, 2, NAMES(FORWARD, X, W, Y));
      default: return pointwise(op);
    }
  }

 private:
  using Names = std::array<cudnnBackendAttributeName_t, 6>;

  /// One of x, w and y gains the product of the other two, wherever the three meet.
  void convolve(const Described& op, size_t result, const Names& names) {
    require(op.number(names[4]) == std::bit_cast<int32_t>(1.0F) && op.number(names[5]) == 0,
            cudaErrorNotSupported, "the emulator has no other alpha and beta than 1 and 0");
    std::array<Array, 3> all;
    for (size_t i = 0; i < all.size(); ++i)
      all[i] = i == result ? zeros(op.link(names[i])) : load(op.link(names[i]));
    const auto& [x, w, y] = all;
    const auto plane = [](const Array& a) { return element_count(std::span(a.sizes).subspan(2)); };
    const int64_t depth = w.sizes[1];
    const int64_t width = w.sizes[0] / (x.sizes[1] / depth);
    const std::array planes = {plane(x), plane(w), plane(y)};
    const std::vector<std::array<int64_t, 3>> pairs = meetings(op.link(names[3]), all);
    const auto [a, b] = std::pair((result + 1) % 3, (result + 2) % 3);
    for (int64_t i = 0; i < y.sizes[0] * y.sizes[1] * depth; ++i) {
      const auto [image, filter] = std::pair(i / depth / y.sizes[1], i / depth % y.sizes[1]);
      const std::array first = {image * x.sizes[1] + filter / width * depth + i % depth,
                                filter * depth + i % depth, i / depth};
      const auto start = [&](size_t k) { return all[k].values.data() + first[k] * planes[k]; };
      double* const to = start(result);
      const auto [left, right] = std::pair(start(a), start(b));
      for (const std::array<int64_t, 3>& at : pairs) to[at[result]] += left[at[a]] * right[at[b]];
    }
    if (setting("CUDNN") == "is_wrong") std::ranges::reverse(all[result].values);
    store(op.link(names[result]), std::move(all[result]));
  }

  /// The places in a plane of x, of w and of y.
  static std::vector<std::array<int64_t, 3>> meetings(const Described& geometry,
                                                      const std::array<Array, 3>& all) {
    std::vector<std::array<int64_t, 3>> found = {{0, 0, 0}};
    for (size_t axis = 0; axis + 2 < all[0].sizes.size(); ++axis) {
      const auto setting = [&](cudnnBackendAttributeName_t name) {
        return geometry.numbers.at(name)[axis];
      };
      const int64_t stride = setting(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
      const int64_t dilation = setting(CUDNN_ATTR_CONVOLUTION_DILATIONS);
      const int64_t before = setting(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
      const auto [inputs, taps, outputs] =
          std::tuple(all[0].sizes[axis + 2], all[1].sizes[axis + 2], all[2].sizes[axis + 2]);
      for (const auto& [x, w, y] : std::exchange(found, {})) {
        for (int64_t i = 0; i < outputs * taps; ++i) {
          const int64_t at = i / taps * stride + i % taps * dilation - before;
          if (at >= 0 && at < inputs)
            found.push_back({x * inputs + at, w * taps + i % taps, y * outputs + i / taps});
        }
      }
    }
    return found;
  }

  void pointwise(const Described& op) {
    const int64_t mode =
        op.link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR).number(CUDNN_ATTR_POINTWISE_MODE);
    Array x = load(op.link(CUDNN_ATTR_OPERATION_POINTWISE_XDESC));
    if (mode == CUDNN_POINTWISE_ADD) {
      const Array b = load(op.link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC));
      const Ints strides = broadcast_strides(b.sizes, x.sizes);
      for (int64_t i = 0; i < std::ssize(x.values); ++i)
        x.values[i] += b.values[offset_of(i, x.sizes, strides)];
    } else {
      require(mode == CUDNN_POINTWISE_RELU_FWD, cudaErrorNotSupported,
              "the emulator has no such function");
      const bool loses_nan = setting("CUDNN") == "loses_nan";
      for (double& value : x.values) value = (loses_nan ? value > 0 : !(value < 0)) ? value : 0;
    }
    store(op.link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC), std::move(x));
  }

  static Array zeros(const Described& tensor) {
    const Ints& sizes = tensor.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS);
    return {sizes, std::vector<double>(element_count(sizes))};
  }
  static DType dtype_of(const Described& tensor) {
    const int64_t type = tensor.number(CUDNN_ATTR_TENSOR_DATA_TYPE);
    return type == CUDNN_DATA_FLOAT ? DType::float32
                                    : (type == CUDNN_DATA_HALF ? DType::float16 : DType::bfloat16);
  }

  /// Checks it, and counts it as read or written.
  void* memory_of(const Described& tensor, bool is_written) {
    const auto found = addresses_.find(tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID));
    require(found != addresses_.end(), cudaErrorInvalidValue, "a tensor has no address");
    const auto first = reinterpret_cast<uintptr_t>(found->second);
    const size_t bytes =
        byte_size(dtype_of(tensor), tensor.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS));
    require(memory::holds(found->second, bytes), cudaErrorIllegalAddress,
            "an operand of a convolution is not within device memory");
    require(first % tensor.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT) == 0,
            cudaErrorMisalignedAddress,
            "an operand of a convolution is less aligned than was promised");
    for (const auto& [low, high] : read_)
      require(!is_written || first >= high || first + bytes <= low, cudaErrorLaunchFailure,
              "the result of a convolution overlaps an operand");
    read_.emplace_back(first, first + bytes);
    (is_written ? tally::wrote : tally::read)(found->second, bytes);
    return found->second;
  }

  Array load(const Described& tensor) {
    if (tensor.number(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != 0)
      return inner_.at(tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID));
    Array array = zeros(tensor);
    const void* memory = memory_of(tensor, false);
    const Ints& strides = tensor.numbers.at(CUDNN_ATTR_TENSOR_STRIDES);
    const DType dtype = dtype_of(tensor);
    for (int64_t i = 0; i < std::ssize(array.values); ++i)
      array.values[i] = read_element<double>(memory, dtype, offset_of(i, array.sizes, strides));
    return array;
  }
  void store(const Described& tensor, Array array) {
    if (tensor.number(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != 0) {
      inner_[tensor.number(CUDNN_ATTR_TENSOR_UNIQUE_ID)] = std::move(array);
      return;
    }
    void* memory = memory_of(tensor, true);
    const Ints& strides = tensor.numbers.at(CUDNN_ATTR_TENSOR_STRIDES);
    const DType dtype = dtype_of(tensor);
    for (int64_t i = 0; i < std::ssize(array.values); ++i)
      write_element(memory, dtype, offset_of(i, array.sizes, strides), array.values[i]);
  }

  const std::map<int64_t, void*>& addresses_;
  std::map<int64_t, Array> inner_;
  std::vector<std::pair<uintptr_t, uintptr_t>> read_;
};

}  // namespace

void compute_graph(const Described& graph, const std::map<int64_t, void*>& addresses) {
  GraphRun run(addresses);
  for (const std::shared_ptr<Described>& op : graph.links.at(CUDNN_ATTR_OPERATIONGRAPH_OPS))
    run.run(*op);
}

}  // namespace solder::emulator
