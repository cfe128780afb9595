#include "operands.h"

namespace solder {

In Operands::input(size_t slot) {
  const In stored = context_.optional_input<float>(slot);
  if (!must_widen(context_.node().input(slot))) return stored;
  Out& wide = inputs_[slot];
  if (!wide) {
    const int64_t count = element_count(context_.input_sizes(slot));
    before_.push_back(steps_.convert(stored, wide = scratch(count), count));
  }
  return wide;
}

Out Operands::output(size_t slot) {
  const Out stored = context_.output<float>(slot);
  if (!must_widen(context_.node().output(slot))) return stored;
  Out& wide = outputs_[slot];
  if (!wide) {
    const int64_t count = element_count(context_.output_sizes(slot));
    after_.push_back(steps_.convert(wide = scratch(count), stored, count));
  }
  return wide;
}

Out Operands::scratch(int64_t count) {
  return context_.scratch(steps_.takes_halves() ? context_.input_type(0).dtype : DType::float32,
                          count);
}

Out Operands::scratch_after(size_t input) {
  if (!must_widen(context_.node().input(input))) return context_.scratch_after<float>(input);
  this->input(input);
  return inputs_.at(input);
}

Kernel Operands::around(const std::vector<Kernel>& work) {
  std::vector<Kernel> all = before_;
  all.insert(all.end(), work.begin(), work.end());
  all.insert(all.end(), after_.begin(), after_.end());
  return in_sequence(std::move(all));
}

}  // namespace solder
