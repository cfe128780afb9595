#include "totals.h"

namespace solder {

Totals::Totals(Graph counting, std::shared_ptr<Device> device)
    : graph_(std::move(counting)), executor_(graph_, std::move(device)) {}

void Totals::add(const Tensors& part) {
  last_ = executor_.run(part);
  for (const auto& [name, count] : last_) {
    std::vector<double>& sum = sums_[name];
    sum.resize(count.size());
    for (int64_t i = 0; i < count.size(); ++i) sum[i] += count.at(i);
  }
}

Tensors Totals::take(Collective* collective, const std::function<Tensors()>& any_part) {
  if (sums_.empty()) last_ = executor_.run(any_part());
  Tensors totals;
  for (const auto& [name, count] : last_) {
    std::vector<double>& sum = sums_[name];
    sum.resize(count.size());
    if (collective) {
      std::vector<float> numbers(sum.begin(), sum.end());
      collective->sum(numbers);
      sum.assign(numbers.begin(), numbers.end());
    }
    totals[name] = Tensor::of(count.dtype(), count.sizes(), sum);
  }
  sums_.clear();
  return totals;
}

}  // namespace solder
