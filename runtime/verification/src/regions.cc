// Verifying rewrites one by one, where the model as a whole cannot run.
#include <unordered_map>

#include "blame.h"
#include "inputs.h"

namespace solder {
namespace {

/// Sizes that fit each other: a region's may be products of symbols, and its inputs may hold them.
VerifyOptions sizes_for(const Graph& part, const Ints& choices) {
  std::unordered_map<Dim, int64_t, Dim::Hash> symbols;
  const auto numbers = [&](const Shape& shape) {
    Ints sizes;
    for (const Dim& dim : shape) {
      sizes.push_back(dim.evaluate([&](const Dim& symbol) {
        const Dim key = symbol.name().empty() ? symbol : Dim::named(symbol.name());
        return symbols.try_emplace(key, choices[symbols.size() % choices.size()]).first->second;
      }));
    }
    return sizes;
  };
  VerifyOptions options;
  for (const Value* input : part.inputs()) {
    if (input->stored()) continue;
    const Type& type = input->type();
    const Ints sizes = numbers(type.dims());
    if (type.contents) {
      const Ints elements = numbers(*type.contents);
      options.inputs[input->name()] =
          Tensor::of(type.dtype, sizes, {elements.begin(), elements.end()});
    } else {
      options.sizes[input->name()] = sizes;
    }
  }
  return options;
}

}  // namespace

Verdict verify_region(const Region& region, const OptimizeOptions& options) {
  Verdict verdict;
  std::optional<VerifyOptions> last;
  for (const Ints& choices : {AxisSizes().choices, Ints{1}}) {
    try {
      const VerifyOptions how = sizes_for(region.before, choices);
      if (last && how.sizes == last->sizes && how.inputs == last->inputs) break;
      last = how;
      const Verdict trial = Appraisal(region.before, options).in_memory(region.after, how);
      if (trial.kind == Verdict::Kind::differ) return trial;
      if (trial.kind == Verdict::Kind::agree) verdict = trial;
    } catch (const DeviceFailure&) {
      throw;
    } catch (const Error&) {
      continue;  // Too little is known of its inputs to make them up.
    }
  }
  return verdict;
}

void verify_regions(const Graph& original, const OptimizeOptions& options, OptimizeReport& report) {
  Graph graph = original;
  Pipeline(graph, options, [&](const Pipeline::Step& step) {
    if (!step.change) return;
    ++report.regions;
    if (report.culprit) return;
    const Region region = Region::of(graph, *step.change);
    const Verdict verdict = verify_region(region, options);
    if (verdict.kind == Verdict::Kind::agree) ++report.regions_verified;
    if (verdict.kind != Verdict::Kind::differ) return;
    report.verdict = {
        .kind = verdict.kind, .difference = verdict.difference, .judge_name = verdict.judge_name};
    report.culprit = culprit_at(step);
    report.culprit->difference = verdict.difference;
    report.culprit->reproducer = as_reproducer(region.before, verdict.inputs, options);
  }).run();
}

}  // namespace solder
