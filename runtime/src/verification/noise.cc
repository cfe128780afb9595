#include "verification/noise.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "solder/ir/op.h"

namespace solder {
namespace {

/// The same number always moves the same way, as it would round the same way. One whose last bits
/// are 0 is most likely exact, such as a count or a mask, and stays.
template <class Bits>
void shake_bits(Bits* elements, int64_t count, uint64_t seed, Bits infinity) {
  constexpr int kReach = sizeof(Bits) == 2 ? 1 : 2;
  constexpr Bits kLastBits = sizeof(Bits) == 2 ? 0x3 : 0xff;
  for (Bits& x : std::span(elements, count)) {
    const auto size = static_cast<Bits>(x << 1) >> 1;
    if ((x & kLastBits) == 0 || size <= kReach || size + kReach >= infinity) continue;
    uint64_t hash = (size + seed * 0x632be59bd9b4e019) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    x += static_cast<Bits>((hash >> 32) % (2 * kReach + 1) - kReach);
  }
}

void shake(void* data, DType dtype, int64_t count, uint64_t seed) {
  switch (dtype) {
    case DType::float64:
      return shake_bits(static_cast<uint64_t*>(data), count, seed, uint64_t{0x7ff} << 52);
    case DType::float32: return shake_bits(static_cast<uint32_t*>(data), count, seed, 0xffU << 23);
    case DType::float16:
      return shake_bits(static_cast<uint16_t*>(data), count, seed, uint16_t{0x7c00});
    case DType::bfloat16:
      return shake_bits(static_cast<uint16_t*>(data), count, seed, uint16_t{0x7f80});
    default: return;
  }
}

bool rounds(const Node& node) {
  static const std::set<std::string_view> kExact = {"Abs",       "Clip", "Max",  "MaxPool",
                                                    "Min",       "Neg",  "Relu", "ReduceMax",
                                                    "ReduceMin", "TopK", "Where"};
  return !node.def()->moves_data && !kExact.contains(node.op());
}

bool has_infinity(const void* halves, int64_t count) {
  constexpr uint16_t kInfinity = 0x7c00;
  return std::ranges::count(std::span(static_cast<const uint16_t*>(halves), count), kInfinity) > 0;
}

/// The CPU, with worse rounding.
class ShakyDevice final : public Device {
 public:
  ShakyDevice(uint64_t seed, bool& overflows) : seed_(seed), overflows_(&overflows) {}

  std::string name() const override { return cpu_->name(); }
  std::optional<Exprs> rewrite(Builder& builder, const Node& node) override {
    return cpu_->rewrite(builder, node);
  }
  Kernel compile(KernelContext& context) override {
    return shaken(cpu_->compile(context), context);
  }
  Kernel fall_back(KernelContext& context) override {
    return shaken(cpu_->fall_back(context), context);
  }

 private:
  Kernel shaken(const Kernel& kernel, KernelContext& context) const {
    if (!kernel || !rounds(context.node())) return kernel;
    std::vector<Kernel> parts = {kernel};
    for (const Value* output : context.node().outputs()) {
      if (!output) continue;
      parts.emplace_back([y = context.output(output->slot()), seed = seed_, overflows = overflows_,
                          count = element_count(output->type().sizes())] {
        if (y.dtype() == DType::float16 && has_infinity(y.get(), count)) *overflows = true;
        shake(y.get(), y.dtype(), count, seed);
      });
    }
    return in_sequence(std::move(parts));
  }

  std::shared_ptr<Device> cpu_ = make_device("cpu");
  uint64_t seed_;
  bool* overflows_;
};

}  // namespace

NoiseMeter::NoiseMeter(const Graph& graph, const Tensors& inputs, const ExecutorOptions& options)
    : graph_(graph), inputs_(inputs), options_(options) {
  constexpr size_t kRuns = 4;
  while (runs_.size() < kRuns) runs_.push_back(start_run());
}

Noise NoiseMeter::measure(int step, const Tensors& expected) {
  Noise noise;
  for (Executor& run : runs_) {
    for (int done = steps_; done <= step; ++done) run.step();
    record(noise, run, expected);
  }
  steps_ = step + 1;
  return noise;
}

void NoiseMeter::refine(Noise& noise, const Tensors& expected) {
  Executor run = start_run();
  for (int done = 0; done < steps_; ++done) run.step();
  record(noise, run, expected);
}

Executor NoiseMeter::start_run() {
  ++seed_;
  Tensors shaken;
  for (const auto& [name, tensor] : inputs_) {
    Tensor& copy = shaken[name] = {tensor.dtype(), tensor.sizes(), std::string(tensor.bytes())};
    shake(copy.mutable_data(), copy.dtype(), copy.size(), seed_);
  }
  Executor run(graph_, std::make_shared<ShakyDevice>(seed_, overflows_), options_);
  run.set_inputs(shaken);
  return run;
}

void NoiseMeter::record(Noise& noise, Executor& run, const Tensors& expected) const {
  // Two graphs stray from the true result, each in its own direction.
  constexpr double kMargin = 2;
  for (const auto& [name, tensor] : expected) {
    const double moved = compare({{name, tensor}}, {{name, run.output(name)}}).largest;
    noise[name] = overflows_ ? INFINITY : std::max(noise[name], kMargin * moved);
  }
}

}  // namespace solder
