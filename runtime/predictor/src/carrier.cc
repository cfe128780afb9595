#include "carrier.h"

#include <algorithm>

#include "lowering.h"
#include "solder/ir/op.h"
#include "solder/passes/sequences.h"

namespace solder {

Carrier::Carrier(const Graph& graph, const TensorNames& own_halves, std::shared_ptr<Device> device,
                 ExecutorOptions options)
    : graph_(graph),
      device_(std::move(device)),
      options_(std::move(options)),
      overflow_(graph, own_halves, device_, options_),
      general_(overflow_.graph(), device_, options_) {}

void Carrier::carry(const std::vector<CarriedPair>& pairs) {
  // What the last run gave is carried already.
  HeldInputs given;
  for (const auto& [output, input] : last_->has_outputs() ? pairs : std::vector<CarriedPair>()) {
    const Tensor result = last_->output_in_place(output);
    given.emplace(input, Held::like(result, {}, general_)).first->second.fill(result, *device_);
  }
  device_->synchronize();
  held_.merge(given);
  pairs_.insert(pairs_.end(), pairs.begin(), pairs.end());
}

const Held* Carrier::held(std::string_view input) const {
  const auto found = held_.find(input);
  return found == held_.end() ? nullptr : &found->second;
}

void Carrier::run(const Tensors& lent, const std::function<void(Executor&)>& step) {
  last_ = &general_;
  if (pairs_.empty()) return run_with(nullptr, lent, held_, step);
  // What starts again replaces what is carried only once the run has succeeded.
  HeldInputs restarted;
  for (const auto& [output, input] : pairs_) {
    if (lent.contains(input)) restarted.emplace(input, lent.at(input));
  }
  const bool restarts = !restarted.empty();
  if (restarts) restarted.insert(held_.begin(), held_.end());
  HeldInputs& held = restarts ? restarted : held_;
  RunSizes sizes;
  for (const Value* input : graph_.inputs()) {
    const auto carried = held.find(input->name());
    sizes.push_back(carried != held.end() ? carried->second.sizes()
                                          : lent.at(input->name()).sizes());
  }
  Series* series = series_for(sizes);
  bool is_done = false;
  if (series && series->decoder) {
    try {
      run_with(series->decoder.get(), lent, held, step);
      is_done = true;
    } catch (const DeviceFailure&) {
      throw;
    } catch (const Error&) {
      // The model as it is tells whether the inputs are at fault.
      for (auto& [input, cache] : held_) cache.spoil_room();
    }
  }
  if (!is_done) run_with(nullptr, lent, held, step);
  if (!is_done && series) series->decoder = nullptr;
  if (restarts) held_ = std::move(restarted);
  last_sizes_ = std::move(sizes);
}

void Carrier::run_with(Decoder* decoder, Tensors lent, HeldInputs& held,
                       const std::function<void(Executor&)>& step) {
  std::vector<const CarriedPair*> copied;
  for (const CarriedPair& pair : pairs_) {
    if (decoder && decoder->grows(pair.input)) continue;
    copied.push_back(&pair);
    lent[pair.input] = dense(held.at(pair.input));
  }
  Executor& executor = decoder ? decoder->main() : general_;
  decoder ? decoder->prepare(lent, held) : executor.set_inputs({}, lent);
  step(executor);
  decoder ? decoder->check_for_overflow() : overflow_.after_step(executor, {}, lent);

  // All that can fail comes before anything is overwritten.
  std::vector<Tensor> results;
  for (const CarriedPair* pair : copied) results.push_back(executor.output_in_place(pair->output));
  std::vector<Held> next;
  for (size_t i = 0; i < copied.size(); ++i)
    next.push_back(Held::like(results[i], held.at(copied[i]->input), general_));
  for (size_t i = 0; i < copied.size(); ++i) {
    next[i].fill(results[i], *device_);
    held.at(copied[i]->input) = next[i];
  }
  if (!copied.empty()) device_->synchronize();
  if (decoder) decoder->finish(held);
  last_ = &executor;
}

Carrier::Series* Carrier::series_for(const RunSizes& sizes) {
  constexpr size_t kMostSeries = 4;
  const auto known =
      std::ranges::find_if(series_, [&](const Series& x) { return x.growth.fits(sizes); });
  if (known != series_.end()) {
    series_.splice(series_.begin(), series_, known);
    return &*known;
  }
  const Values& inputs = graph_.inputs();
  for (const CarriedPair& pair : pairs_) {
    const size_t cache = std::ranges::find(inputs, pair.input, &Value::name) - inputs.begin();
    const std::optional<Growth> growth = Growth::between(last_sizes_, sizes, cache);
    if (!growth) continue;
    if (series_.size() == kMostSeries) series_.pop_back();
    return &series_.emplace_front(*growth, new_decoder(*growth));
  }
  return nullptr;
}

std::unique_ptr<Decoder> Carrier::new_decoder(const Growth& growth) {
  // Each executor counts its own steps for random draws.
  const auto draws = [](const Node* node) { return node->def() && !is_pure(*node); };
  if (std::ranges::any_of(all_nodes(graph_), draws)) return nullptr;
  const Dim length = Dim::named("length of the cache");
  Arguments assumed;
  for (const Value* input : graph_.inputs())
    assumed.push_back({{input->dtype(), growth.shape_of(assumed.size(), length)}});
  try {
    const PlanTarget target{*device_, graph_.registry(), options_.most_trips};
    Graph graph = Lowering(graph_, assumed, target).graph;
    const std::vector caches =
        grow_in_place(graph, pairs_, length, growth.rows(), options_.skipped);
    if (caches.empty()) return nullptr;
    std::string alarm;
    if (!overflow_.alarm().empty()) {
      const OverflowCheck check(std::move(graph), {}, device_, options_);
      graph = check.graph();
      alarm = check.alarm();
    }
    std::optional<GrowingStep> step = GrowingStep::of(std::move(graph), caches);
    if (!step) return nullptr;
    return std::make_unique<Decoder>(*std::move(step), growth.rows(), alarm, general_, device_,
                                     options_);
  } catch (const DeviceFailure&) {
    throw;
  } catch (const Error&) {
    return nullptr;
  } catch (const ValueNeeded&) {
    return nullptr;
  }
}

}  // namespace solder
