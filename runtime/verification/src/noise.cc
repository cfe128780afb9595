#include "noise.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "onnxruntime.h"
#include "solder/ir/op.h"

namespace solder {
namespace {

// Two graphs stray from the true result, each in its own direction.
constexpr double kMargin = 2;

struct Shaking {
  uint64_t seed;
  /// A number whose last bits are 0 is most likely exact, such as a count or a mask.
  bool spares_round_numbers = true;
};

/// The same number always moves the same way, as it would round the same way.
template <class Bits>
void shake_bits(Bits* elements, int64_t count, Shaking how, Bits infinity) {
  constexpr int kReach = sizeof(Bits) == 2 ? 1 : 2;
  constexpr Bits kLastBits = sizeof(Bits) == 2 ? 0x3 : 0xff;
  for (Bits& x : std::span(elements, count)) {
    const auto size = static_cast<Bits>(x << 1) >> 1;
    if ((how.spares_round_numbers && (x & kLastBits) == 0) || size <= kReach ||
        size + kReach >= infinity)
      continue;
    uint64_t hash = (size + how.seed * 0x632be59bd9b4e019) * 0x9e3779b97f4a7c15;
    hash = (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
    x += static_cast<Bits>((hash >> 32) % (2 * kReach + 1) - kReach);
  }
}

void shake(void* data, DType dtype, int64_t count, Shaking how) {
  switch (dtype) {
    case DType::float64:
      return shake_bits(static_cast<uint64_t*>(data), count, how, uint64_t{0x7ff} << 52);
    case DType::float32: return shake_bits(static_cast<uint32_t*>(data), count, how, 0xffU << 23);
    case DType::float16:
      return shake_bits(static_cast<uint16_t*>(data), count, how, uint16_t{0x7c00});
    case DType::bfloat16:
      return shake_bits(static_cast<uint16_t*>(data), count, how, uint16_t{0x7f80});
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
  ShakyDevice(Shaking how, bool* overflows) : how_(how), overflows_(overflows) {}

  std::string name() const override { return cpu_->name(); }
  DeviceTraits traits() const override { return cpu_->traits(); }
  Device& on_paper() override { return cpu_->on_paper(); }
  Kernel move(const Move& move, int64_t width, Buffer<const char> x, Buffer<char> y) override {
    return cpu_->move(move, width, x, y);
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
      parts.emplace_back([y = context.output(output->slot()), how = how_, overflows = overflows_,
                          count = element_count(output->type().sizes())] {
        if (y.dtype() == DType::float16 && has_infinity(y.get(), count)) *overflows = true;
        shake(y.get(), y.dtype(), count, how);
      });
    }
    return in_sequence(std::move(parts));
  }

  std::shared_ptr<Device> cpu_ = make_device("cpu");
  Shaking how_;
  bool* overflows_;
};

Tensor shaken(const Tensor& tensor, uint64_t seed) {
  Tensor copy(tensor.dtype(), tensor.sizes(), std::string(tensor.bytes()));
  shake(copy.mutable_data(), copy.dtype(), copy.size(), {seed});
  return copy;
}

Tensors shaken(Tensors tensors, uint64_t seed) {
  for (auto& [name, tensor] : tensors) tensor = shaken(tensor, seed);
  return tensors;
}

/// One last bit may decide a quantizer's step.
bool quantizes(const Node* node) {
  return node->op().find("Quantize") != std::string::npos && node->input(0) &&
         is_float(node->input(0)->dtype()) && !node->input(0)->constant();
}

/// For a runtime whose kernels are out of reach: with its weights shaken, and with each quantizer's
/// input moved, up or down, by a tenth of the usual tolerance.
Graph shaken(Graph graph, uint64_t seed) {
  for (Value* source : graph.sources()) {
    if (source->origin() != Origin::literal && source->stored() && is_float(source->dtype()))
      graph.store(source, shaken(*source->stored(), seed));
  }
  const double nudge = Tolerance().relative / (seed % 2 == 0 ? 10 : -10);
  Builder builder(graph);
  for (Node* node : graph.nodes()) {
    if (!quantizes(node)) continue;
    const Expr x = builder(node->input(0));
    const Expr moved = x + emit("ReduceMax", {emit("Abs", {x})}, {{"keepdims", 0}}) * nudge;
    if (!graph.redirect({node, 0}, moved.value())) fail("cannot move the input of {}", *node);
  }
  return graph;
}

}  // namespace

NoiseMeter::NoiseMeter(const Graph& graph, const Tensors& inputs, const VerifyOptions& options,
                       bool may_use_onnxruntime)
    : graph_(graph),
      inputs_(inputs),
      options_(options),
      roles_(Roles::of(graph, graph)),
      may_use_onnxruntime_(may_use_onnxruntime),
      uses_onnxruntime_(may_use_onnxruntime && std::ranges::any_of(graph.nodes(), quantizes)) {}

Noise NoiseMeter::measure(int step) {
  constexpr uint64_t kRuns = 4;
  step_ = step;
  if (const auto failure = failure_of([&] { steady_ = outputs_of(0, true); })) {
    if (uses_onnxruntime_ || !may_use_onnxruntime_) throw Error(failure->reason);
    uses_onnxruntime_ = true;
    runs_.clear();
    steady_ = outputs_of(0, true);
  }
  Noise noise;
  for (last_seed_ = 0; last_seed_ < kRuns;) record(noise, outputs_of(++last_seed_, true));
  return noise;
}

void NoiseMeter::refine(Noise& noise) { record(noise, outputs_of(++last_seed_, false)); }

std::unique_ptr<Runner> NoiseMeter::start(uint64_t seed) {
  if (!uses_onnxruntime_) {
    return own_runner(
        graph_,
        seed == 0 ? make_device("cpu") : std::make_shared<ShakyDevice>(Shaking{seed}, &overflows_),
        options_.seed);
  }
  const Graph graph = seed == 0 ? graph_ : shaken(graph_, seed);
  return std::make_unique<OnnxRuntime>(examine(ModelFile::from_graph(graph)), graph);
}

Tensors NoiseMeter::outputs_of(uint64_t seed, bool is_needed_again) {
  Run& run = runs_[seed];
  if (!run.runner) run.runner = start(seed);
  const Tensors inputs = seed == 0 ? inputs_ : shaken(inputs_, seed);
  Tensors outputs;
  while (run.steps <= step_) outputs = run.runner->step(run.steps++, inputs);
  if (!is_needed_again || run.steps == options_.steps) runs_.erase(seed);
  return outputs;
}

void add_noise_of(Runner& runner, const Tensors& inputs, const Tensors& steady, Noise& noise) {
  constexpr uint64_t kRuns = 8;
  for (uint64_t seed = 1; seed <= kRuns; ++seed) {
    for (const auto& output : runner.step(0, shaken(inputs, seed))) {
      const std::string& name = output.first;
      if (!steady.contains(name)) continue;
      const double moved = compare({{name, steady.at(name)}}, {output}, {}, Roles()).largest;
      if (std::isfinite(moved)) noise[name] = std::max(noise[name], kMargin * moved);
    }
  }
}

bool is_within_rounding(Graph graph, const Tensors& inputs, const Tensors& others, uint64_t seed) {
  constexpr uint64_t kMostRuns = 16;
  constexpr double kReach = 8;  // Among many elements, some hardly move in a few runs.
  const Tensors steady = own_runner(graph, make_device("cpu"), seed)->step(0, inputs);
  std::map<std::string, std::vector<int64_t>> strays;
  for (const auto& [name, right] : steady) {
    const Tensor& other = others.at(name);
    if (other.sizes() != right.sizes()) return false;
    for (int64_t i = 0, count = right.size(); i < count; ++i) {
      const double a = right.at(i), b = other.at(i);
      if (a != b && !(std::isnan(a) && std::isnan(b))) strays[name].push_back(i);
    }
  }
  bool overflows = false;
  for (uint64_t run = 1; run <= kMostRuns && !strays.empty(); ++run) {
    graph.remove_outputs(
        [&](const Graph::Output& output) { return !strays.contains(output.name); });
    // Among many elements, some are round by chance.
    const Shaking how{run, run <= kMostRuns / 4};
    const Tensors moved = own_runner(graph, std::make_shared<ShakyDevice>(how, &overflows), seed)
                              ->step(0, shaken(inputs, run));
    for (auto& entry : strays) {
      const Tensor &right = steady.at(entry.first), &other = others.at(entry.first),
                   &near = moved.at(entry.first);
      if (near.sizes() != right.sizes()) continue;
      std::erase_if(entry.second, [&](int64_t i) {
        return std::abs(other.at(i) - right.at(i)) <= kReach * std::abs(near.at(i) - right.at(i));
      });
    }
    std::erase_if(strays, [](const auto& entry) { return entry.second.empty(); });
  }
  return strays.empty();
}

void NoiseMeter::record(Noise& noise, const Tensors& outputs) const {
  for (const auto& [name, tensor] : steady_) {
    const auto other = outputs.find(name);
    const double moved = other == outputs.end() || overflows_
                             ? INFINITY
                             : compare({{name, tensor}}, {*other}, {}, roles_).largest;
    noise[name] = std::max(noise[name], kMargin * moved);
  }
}

}  // namespace solder
