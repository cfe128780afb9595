#include "convolution/engines.h"

#include "codegen/cache.h"
#include "convolution/spot_check.h"
#include "tuning.h"

namespace solder::cuda {
namespace {

/// All of a call but its sizes.
std::string kind_of(const ConvolutionCall& call) {
  constexpr const char* kResults[] = {"an input's gradient", "a weight's gradient",
                                      "a convolution"};
  return str("{} in {} over {} axes{}{}{}{}", kResults[static_cast<size_t>(call.result)],
             call.dtype, call.shape.axes.size(), call.shape.groups > 1 ? ", in groups" : "",
             call.adds_residual ? ", with a residual" : "", call.adds_bias ? ", with a bias" : "",
             call.rectifies ? ", with ReLU" : "");
}

std::string key_of(const ConvolutionCall& call) {
  std::string key = kind_of(call) + list_text(call.shape.wide()) + list_text(call.shape.weights());
  for (const WindowAxis& a : call.shape.axes)
    key += list_text(Ints{a.stride, a.dilation, a.before, a.after});
  return key;
}

}  // namespace

// The fast engines want up to a copy of each tensor, with its channels padded to a multiple of 8.
size_t Engines::workspace_for(const ConvolutionCall& call) const {
  constexpr int64_t kMultiple = 8;
  size_t bytes = 1 << 20;
  for (const Party party : {Party::wide, Party::weights, Party::narrow}) {
    Ints sizes = call.sizes_of(party);
    sizes[1] = ceil_div(sizes[1], kMultiple) * kMultiple;
    bytes += byte_size(call.dtype, sizes);
  }
  return std::max(bytes, gpu_.workspace_bytes());
}

const Engine* Engines::choose(const ConvolutionCall& call) {
  const std::string key = key_of(call);
  if (!chosen_.contains(key)) chosen_.emplace(key, find(call, key));
  const std::optional<Engine>& engine = chosen_.at(key);
  return engine ? &*engine : nullptr;
}

std::optional<Engine> Engines::find(const ConvolutionCall& call, const std::string& key) {
  constexpr size_t kMostTimed = 8;
  if (!source_) source_ = open_cudnn(gpu_.stream().handle, gpu_.allows_tf32());
  std::vector<Engine> candidates;
  size_t most_bytes = 0;
  source_(call, [&](Engine engine) {
    if (engine.workspace_bytes > workspace_for(call) || !is_sound(call, engine)) return false;
    most_bytes = std::max(most_bytes, engine.workspace_bytes);
    candidates.push_back(std::move(engine));
    return !gpu_.tunes() || candidates.size() == kMostTimed;
  });
  if (candidates.empty()) return std::nullopt;
  const TrialOperands operands(gpu_, call, most_bytes);
  const auto trial = [&](size_t i) -> Kernel {
    return [&, i] { candidates[i].run(operands.get()); };
  };
  const size_t best =
      fastest_of(gpu_, str("{}, TF32 {}: {}", candidates[0].family, gpu_.allows_tf32(), key),
                 candidates.size(), trial);
  // An engine may load its code when it first runs, which it cannot while a step is recorded.
  trial(best)();
  gpu_.wait();
  return candidates[best];
}

bool Engines::is_sound(const ConvolutionCall& call, const Engine& engine) const {
  const std::string what = str("{} for {} on {}", engine.family, kind_of(call), gpu_.model().name);
  std::optional<std::string> verdict = cached(what);
  if (!verdict) {
    verdict =
        TrialOperands(gpu_, call, engine.workspace_bytes).bear_out(engine) ? "sound" : "wrong";
    keep_in_cache(what, *verdict);
    if (verdict != "sound" && warn_) warn_(str("{} gives wrong results, so it is not used", what));
  }
  return verdict == "sound";
}

}  // namespace solder::cuda
