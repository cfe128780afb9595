#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "solder/ir/error.h"
#include "solder/ir/tensor.h"

// Running a model inside another program. Each mistake throws `solder::Error`, which says what was
// expected and what was given, and leaves the predictor usable.

namespace solder {

struct Config {
  std::filesystem::path model_path;
  /// Or else the bytes of an `.onnx` file and, if it has external data, of its data file. They are
  /// needed only until `create_predictor` returns.
  std::string_view model_buffer, weights_buffer;

  std::string device = "cpu";  ///< Or "cuda", or "reference".
  int device_id = 0;
  int threads = 0;  ///< On the CPU. 0 is one for each core.
  /// For one predictor's inputs and activations; weights do not count. A limit of 0 is none.
  size_t initial_pool_bytes = 0;
  size_t memory_limit_bytes = 0;

  std::string precision = "fp32";  ///< Or "fp16", "bf16", "fp8", "bf16+fp8".
  bool optimize = true;
  std::vector<std::string> skipped_passes;
  std::vector<std::string> extra_passes;  ///< Registered ones, to run among the default ones.
  /// In place of the sizes that the model declares for these inputs. -1 is a dynamic axis.
  std::map<std::string, Ints, std::less<>> input_sizes;
  bool profile = false;  ///< Waits for each kernel, and times it.
};

/// A dense row-major array on some device.
struct ExternalData {
  const void* data = nullptr;
  DType dtype = DType::undefined;
  Ints sizes;
  std::string device = "cpu";  ///< Or "cuda", where `data` must be on a 256-byte boundary.
  int device_id = 0;
  std::shared_ptr<const void> owner;  ///< Keeps what `Handle::in_place` gives from being freed.
};

/// The bits of a 16-bit float.
enum class Float16 : uint16_t {};
enum class Bfloat16 : uint16_t {};

// clang-format off
template <class T> inline constexpr DType kDTypeOf = DType::undefined;
template <> inline constexpr DType kDTypeOf<float> = DType::float32;
template <> inline constexpr DType kDTypeOf<double> = DType::float64;
template <> inline constexpr DType kDTypeOf<Float16> = DType::float16;
template <> inline constexpr DType kDTypeOf<Bfloat16> = DType::bfloat16;
template <> inline constexpr DType kDTypeOf<int8_t> = DType::int8;
template <> inline constexpr DType kDTypeOf<uint8_t> = DType::uint8;
template <> inline constexpr DType kDTypeOf<int32_t> = DType::int32;
template <> inline constexpr DType kDTypeOf<int64_t> = DType::int64;
template <> inline constexpr DType kDTypeOf<bool> = DType::boolean;
// clang-format on

template <class R>
concept Elements =
    std::ranges::contiguous_range<R> && kDTypeOf<std::ranges::range_value_t<R>> != DType::undefined;

struct PredictorState;

/// An input or an output. It keeps its predictor's memory alive.
class Handle {
 public:
  const std::string& name() const;
  DType dtype() const;
  /// As last set or computed, and before that as declared, with -1 for a dynamic axis. Throws if
  /// even the rank is open.
  Ints shape() const;

  /// Of an input. With other sizes than before, it must then be filled again.
  void reshape(const Ints& sizes);
  void copy_from_cpu(DType dtype, const void* elements, size_t count);
  template <Elements R>
  void copy_from_cpu(const R& elements) {
    copy_from_cpu(kDTypeOf<std::ranges::range_value_t<R>>, std::ranges::data(elements),
                  std::ranges::size(elements));
  }
  /// Each run reads the input from there, until it is set in another way. On a GPU, the caller's
  /// writes to it must have finished by then, or `Predictor::stream` must wait for them.
  void share_external_data(const ExternalData& external);
  /// Makes an input unset, so that it takes what is carried, or its default if it has one.
  void reset();

  /// An output of the last run, or an input.
  void copy_to_cpu(DType dtype, void* elements, size_t count) const;
  template <Elements R>
  void copy_to_cpu(R&& elements) const {
    copy_to_cpu(kDTypeOf<std::ranges::range_value_t<R>>, std::ranges::data(elements),
                std::ranges::size(elements));
  }
  /// The same, into the caller's memory on the host or on the predictor's device.
  void copy_to(const ExternalData& target) const;
  /// The same where it lies, for reading until the next run. A cache that grows is copied.
  ExternalData in_place() const;

 private:
  friend class Predictor;
  Handle(std::shared_ptr<PredictorState> state, size_t port)
      : state_(std::move(state)), port_(port) {}

  void check_target(const ExternalData& target, DType dtype, const Ints& sizes) const;

  std::shared_ptr<PredictorState> state_;
  size_t port_;
};

/// One thread at a time may use a predictor and its handles.
class Predictor {
 public:
  struct Timing {
    std::string op, node;
    double seconds = 0;
  };

  Predictor(Predictor&&) noexcept = default;
  Predictor& operator=(Predictor&&) noexcept = default;

  /// Those with a default are left out, but can be set.
  std::vector<std::string> input_names() const;
  /// Those that are carried are left out, but can be read.
  std::vector<std::string> output_names() const;
  Handle input(std::string_view name) const;
  Handle output(std::string_view name) const;

  /// The `cudaStream_t` on which this predictor reads its inputs, and so the `stream` to give a
  /// DLPack producer. It waits for no other, not even the default stream, unless it is made to, as
  /// by `cudaStreamWaitEvent` before `run`. Null unless the device is "cuda".
  void* stream() const;

  /// From now on each of these outputs is that input of the next run, and stays on the device. An
  /// input that is set holds for one run, and so starts it again. Both handles read what is
  /// carried. An attention's cache that grows by a Concat grows in place.
  void carry(const std::map<std::string, std::string>& inputs_by_output);

  /// Returns when the outputs are ready. One that throws leaves what is carried as it was. Throws
  /// if a tensor overflows the `Config`'s precision.
  void run() { run_into({}); }
  /// The same, and those outputs are written to the caller's memory, as by `Handle::copy_to`.
  void run_into(const std::map<std::string, ExternalData>& targets);
  /// Each kernel of the last run, if the `Config` asked for that.
  const std::vector<Timing>& profile() const;
  /// Another predictor with the same weights, unset inputs and nothing carried. Any thread may call
  /// this at any time.
  Predictor clone() const;

 private:
  friend Predictor create_predictor(const Config& config);
  explicit Predictor(std::shared_ptr<PredictorState> state) : state_(std::move(state)) {}

  std::shared_ptr<PredictorState> state_;
};

Predictor create_predictor(const Config& config);

}  // namespace solder
