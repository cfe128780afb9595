// Convolutions as graphs of cuDNN's C interface.
#include "convolution/cudnn.h"

#include <cudnn_graph.h>

#include <algorithm>
#include <memory>

#include "solder/kernels/device.h"
#include "solder/kernels/layout.h"

namespace solder::cuda {
namespace {

#define SOLDER_CUDNN(function) reinterpret_cast<decltype(&(function))>(cudnn_function(#function))

struct Api {
  decltype(&cudnnGetVersion) version = SOLDER_CUDNN(cudnnGetVersion);
  decltype(&cudnnGetErrorString) error_string = SOLDER_CUDNN(cudnnGetErrorString);
  decltype(&cudnnCreate) open = SOLDER_CUDNN(cudnnCreate);
  decltype(&cudnnDestroy) close = SOLDER_CUDNN(cudnnDestroy);
  decltype(&cudnnSetStream) set_stream = SOLDER_CUDNN(cudnnSetStream);
  decltype(&cudnnBackendCreateDescriptor) create = SOLDER_CUDNN(cudnnBackendCreateDescriptor);
  decltype(&cudnnBackendDestroyDescriptor) destroy = SOLDER_CUDNN(cudnnBackendDestroyDescriptor);
  decltype(&cudnnBackendSetAttribute) set = SOLDER_CUDNN(cudnnBackendSetAttribute);
  decltype(&cudnnBackendGetAttribute) get = SOLDER_CUDNN(cudnnBackendGetAttribute);
  decltype(&cudnnBackendFinalize) finalize = SOLDER_CUDNN(cudnnBackendFinalize);
  decltype(&cudnnBackendExecute) execute = SOLDER_CUDNN(cudnnBackendExecute);
};

struct Library : Api {
  cudnnHandle_t handle = nullptr;

  Library() { require(open(&handle), "cudnnCreate"); }
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library() { close(handle); }

  void require(cudnnStatus_t status, const char* call) const {
    if (status != CUDNN_STATUS_SUCCESS)
      throw DeviceFailure(str("{} failed: {}", call, error_string(status)));
  }
};
using Cudnn = std::shared_ptr<const Library>;
using Name = cudnnBackendAttributeName_t;

/// One of the library's objects. Copies share it, and it keeps alive those that it refers to.
class Object {
 public:
  Object(const Cudnn& cudnn, cudnnBackendDescriptorType_t kind)
      : own_(std::make_shared<Own>(cudnn)) {
    cudnn->require(cudnn->create(kind, &own_->it), "cudnnBackendCreateDescriptor");
  }

  cudnnBackendDescriptor_t it() const { return own_->it; }

  Object set(Name name, cudnnBackendAttributeType_t type, const void* values, size_t count) const {
    api().require(api().set(it(), name, type, static_cast<int64_t>(count), values),
                  "cudnnBackendSetAttribute");
    return *this;
  }
  template <class T>
  Object one(Name name, cudnnBackendAttributeType_t type, T value) const {
    return set(name, type, static_cast<const void*>(&value), 1);
  }
  Object ints(Name name, const Ints& values) const {
    return set(name, CUDNN_TYPE_INT64, values.data(), values.size());
  }
  Object link(Name name, const std::vector<Object>& others) const {
    std::ranges::copy(others, std::back_inserter(own_->linked));
    const std::vector<cudnnBackendDescriptor_t> all = descriptors_of(others);
    return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, static_cast<const void*>(all.data()),
               all.size());
  }

  /// False if the library does not support it.
  bool finalize() const { return api().finalize(it()) == CUDNN_STATUS_SUCCESS; }
  Object done() const {
    api().require(api().finalize(it()), "cudnnBackendFinalize");
    return *this;
  }

  /// Returns how many values there are, and gives as many as `room`.
  int64_t get(Name name, cudnnBackendAttributeType_t type, void* values, int64_t room) const {
    int64_t count = 0;
    api().require(api().get(it(), name, type, room, &count, values), "cudnnBackendGetAttribute");
    return count;
  }
  int64_t number(Name name) const {
    int64_t value = 0;
    get(name, CUDNN_TYPE_INT64, &value, 1);
    return value;
  }
  template <class Note>
  std::vector<Note> notes(Name name, cudnnBackendAttributeType_t type) const {
    constexpr int64_t kMostNotes = 64;
    std::vector<Note> all(kMostNotes);
    all.resize(get(name, type, all.data(), kMostNotes));
    return all;
  }
  /// The caller makes the objects that the library fills in.
  std::vector<Object> objects(Name name, cudnnBackendDescriptorType_t kind, int64_t room) const {
    std::vector<Object> found;
    while (std::ssize(found) < room) found.emplace_back(own_->cudnn, kind).own_->linked = {*this};
    std::vector<cudnnBackendDescriptor_t> all = descriptors_of(found);
    const int64_t count =
        get(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, static_cast<void*>(all.data()), room);
    found.erase(found.begin() + std::min(count, room), found.end());
    return found;
  }

 private:
  struct Own {
    Cudnn cudnn;
    std::vector<Object> linked;
    cudnnBackendDescriptor_t it = nullptr;

    explicit Own(Cudnn cudnn) : cudnn(std::move(cudnn)) {}
    Own(const Own&) = delete;
    Own& operator=(const Own&) = delete;
    ~Own() {
      if (it) cudnn->destroy(it);
    }
  };

  const Library& api() const { return *own_->cudnn; }
  static std::vector<cudnnBackendDescriptor_t> descriptors_of(const std::vector<Object>& objects) {
    std::vector<cudnnBackendDescriptor_t> all;
    for (const Object& object : objects) all.push_back(object.it());
    return all;
  }

  std::shared_ptr<Own> own_;
};

// The parties' ids are their numbers, from kFirstId on.
enum Id : int8_t { kFirstId = 1, kBiasId = 4, kResidualId, kFirstInnerId };

class GraphWriter {
 public:
  GraphWriter(Cudnn cudnn, ConvolutionCall call)
      : cudnn_(std::move(cudnn)), call_(std::move(call)) {
    if (call_.shape.axes.size() == 1)
      call_.shape.axes.insert(call_.shape.axes.begin(), WindowAxis());
  }

  /// Empty if the library does not support it.
  std::optional<Object> write() {
    Ints bias(call_.shape.narrow().size(), 1);
    bias[1] = call_.shape.filters;
    steps_left_ = int{call_.adds_residual} + int{call_.adds_bias} + int{call_.rectifies};
    Object y = next_result();
    std::vector<Object> ops = {convolution(y)};
    const auto then = [&](cudnnPointwiseMode_t mode, const std::vector<Object>& other) {
      const Object x = std::exchange(y, next_result());
      ops.push_back(pointwise(mode, x, other, y));
    };
    if (call_.adds_residual) then(CUDNN_POINTWISE_ADD, {tensor(kResidualId, call_.shape.narrow())});
    if (call_.adds_bias) then(CUDNN_POINTWISE_ADD, {tensor(kBiasId, bias)});
    if (call_.rectifies) then(CUDNN_POINTWISE_RELU_FWD, {});
    const Object graph =
        Object(cudnn_, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
            .one(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, cudnn_->handle)
            .link(CUDNN_ATTR_OPERATIONGRAPH_OPS, ops);
    return graph.finalize() ? std::optional(graph) : std::nullopt;
  }

 private:
  /// Its sizes have the channels second, and its strides say that they lie last.
  Object tensor(int64_t id, const Ints& sizes) const {
    constexpr int64_t kAlignment = 32;
    Ints strides = sizes;
    std::rotate(strides.begin() + 1, strides.begin() + 2, strides.end());
    strides = dense_strides(strides);
    std::rotate(strides.begin() + 1, strides.end() - 1, strides.end());
    const bool is_inner = id >= kFirstInnerId;
    cudnnDataType_t type = CUDNN_DATA_FLOAT;
    if (!is_inner && is_half(call_.dtype))
      type = call_.dtype == DType::float16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
    return Object(cudnn_, CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .one(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
        .ints(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
        .ints(CUDNN_ATTR_TENSOR_STRIDES, strides)
        .ints(CUDNN_ATTR_TENSOR_UNIQUE_ID, {id})
        .ints(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, {kAlignment})
        .one(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_inner)
        .done();
  }
  Object tensor(Party party) const {
    return tensor(kFirstId + static_cast<int>(party), call_.sizes_of(party));
  }
  Object next_result() {
    const int left = steps_left_--;
    return left == 0 ? tensor(Party::narrow) : tensor(kFirstInnerId + left, call_.shape.narrow());
  }

  Object geometry() const {
    const Convolution& shape = call_.shape;
    return Object(cudnn_, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
        .one(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
        .one(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
        .ints(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, {std::ssize(shape.axes)})
        .ints(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, shape.each(&WindowAxis::before))
        .ints(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, shape.each(&WindowAxis::after))
        .ints(CUDNN_ATTR_CONVOLUTION_DILATIONS, shape.each(&WindowAxis::dilation))
        .ints(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, shape.each(&WindowAxis::stride))
        .done();
  }

  Object convolution(const Object& narrow) const {
    struct Names {
      cudnnBackendDescriptorType_t kind;
      Name wide, weights, narrow, geometry, alpha, beta;
    };
#define SOLDER_NAMES(KIND, OP, X, W, Y)                                                           \
  {                                                                                               \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##KIND##_DESCRIPTOR,                                      \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_##X, CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_##W, \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_##Y,                                              \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_CONV_DESC,                                        \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_ALPHA,                                            \
        CUDNN_ATTR_OPERATION_CONVOLUTION_##OP##_BETA                                              \
  }
    constexpr Names kByResult[] = {SOLDER_NAMES(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                                   SOLDER_NAMES(BACKWARD_FILTER, BWD_FILTER, X, DW, DY),
                                   SOLDER_NAMES(FORWARD, FORWARD, X, W, Y)};
    const Names& names = kByResult[static_cast<size_t>(call_.result)];
    return Object(cudnn_, names.kind)
        .link(names.wide, {tensor(Party::wide)})
        .link(names.weights, {tensor(Party::weights)})
        .link(names.narrow, {narrow})
        .link(names.geometry, {geometry()})
        .one(names.alpha, CUDNN_TYPE_FLOAT, 1.0F)
        .one(names.beta, CUDNN_TYPE_FLOAT, 0.0F)
        .done();
  }

  Object pointwise(cudnnPointwiseMode_t mode, const Object& x, const std::vector<Object>& other,
                   const Object& y) const {
    const Object function =
        Object(cudnn_, CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .one(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
            .one(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
    const Object op(cudnn_, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    if (other.empty()) {
      // It is an enum that the header calls deprecated, and no other way says this.
      constexpr int kPropagatesNan = 1;
      function.one(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION,
                   kPropagatesNan);
    } else {
      op.link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, other);
    }
    return op.link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, {function.done()})
        .link(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, {x})
        .link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, {y})
        .done();
  }

  Cudnn cudnn_;
  ConvolutionCall call_;
  int steps_left_ = 0;  // After the tensor that is written next.
};

/// Winograd's method and Fourier's lose digits, and spread a NaN beyond its windows.
bool is_trusted(const Object& engine, bool may_use_tensor_cores) {
  const auto is_bad = [&](cudnnBackendNumericalNote_t note) {
    constexpr cudnnBackendNumericalNote_t kBad[] = {
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, CUDNN_NUMERICAL_NOTE_WINOGRAD,
        CUDNN_NUMERICAL_NOTE_FFT};
    return note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE ? !may_use_tensor_cores
                                                    : std::ranges::count(kBad, note) > 0;
  };
  const auto behaviours = engine.notes<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                                                   CUDNN_TYPE_BEHAVIOR_NOTE);
  return std::ranges::count(behaviours, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0 &&
         std::ranges::none_of(engine.notes<cudnnBackendNumericalNote_t>(
                                  CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE),
                              is_bad);
}

void execute(const Cudnn& cudnn, const Object& plan, const ConvolutionOperands& x) {
  Ints ids;
  std::vector<const void*> addresses;
  int64_t id = kFirstId;
  for (const void* address : {x.parties[0], x.parties[1], x.parties[2], x.bias, x.residual}) {
    if (address) {
      ids.push_back(id);
      addresses.push_back(address);
    }
    ++id;
  }
  const Object pack = Object(cudnn, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                          .ints(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)
                          .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR,
                               static_cast<const void*>(addresses.data()), addresses.size())
                          .one(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, x.workspace)
                          .done();
  cudnn->require(cudnn->execute(cudnn->handle, plan.it(), pack.it()), "cudnnBackendExecute");
}

/// Empty if it is not trusted, or is a guess that the library then refuses.
std::optional<Engine> engine_for(const Cudnn& cudnn, const Object& choice,
                                 bool may_use_tensor_cores) {
  const Object engine =
      choice.objects(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  if (!is_trusted(engine, may_use_tensor_cores)) return std::nullopt;
  const Object plan = Object(cudnn, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
                          .one(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, cudnn->handle)
                          .link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, {choice});
  if (!plan.finalize()) return std::nullopt;
  return Engine{
      str("engine {} of cuDNN {}", engine.number(CUDNN_ATTR_ENGINE_GLOBAL_INDEX), cudnn->version()),
      static_cast<size_t>(plan.number(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)),
      [cudnn, plan](const ConvolutionOperands& x) { execute(cudnn, plan, x); }};
}

}  // namespace

EngineSource open_cudnn(cudaStream_t stream, bool allows_tf32) {
  const Cudnn cudnn = std::make_shared<Library>();
  cudnn->require(cudnn->set_stream(cudnn->handle, stream), "cudnnSetStream");
  return [=](const ConvolutionCall& call, const std::function<bool(Engine)>& take) {
    const std::optional<Object> graph = GraphWriter(cudnn, call).write();
    if (!graph) return;
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      const Object guesses = Object(cudnn, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                                 .link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, {*graph})
                                 .one(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
      if (!guesses.finalize()) continue;
      const int64_t count =
          guesses.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR, nullptr, 0);
      for (const Object& choice : guesses.objects(CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                                  CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)) {
        std::optional<Engine> engine =
            engine_for(cudnn, choice, allows_tf32 || is_half(call.dtype));
        if (engine && take(*std::move(engine))) return;
      }
    }
  };
}

}  // namespace solder::cuda
