#pragma once

#include <algorithm>

#include "solder/kernels/layout.h"

namespace solder::reference {

void add_cast_kernels(KernelTable& table);
void add_detection_kernels(KernelTable& table);
void add_determinant_kernel(KernelTable& table);
void add_elementwise_kernels(KernelTable& table);
void add_movement_kernels(KernelTable& table);
void add_packed_blocks_kernel(KernelTable& table);
void add_random_kernels(KernelTable& table);
void add_ranking_kernels(KernelTable& table);
void add_recurrence_kernel(KernelTable& table);
void add_resize_kernel(KernelTable& table);
void add_spectral_kernels(KernelTable& table);
void add_summing_kernels(KernelTable& table);
void add_window_kernels(KernelTable& table);

/// An input of any numeric type, read as double or int64_t.
template <class T>
class Reader {
 public:
  Reader(KernelContext& context, size_t slot)
      : buffer_(context.optional_input(slot)),
        dtype_(buffer_ ? context.input_type(slot).dtype : DType::undefined) {}
  explicit operator bool() const { return static_cast<bool>(buffer_); }
  T operator[](int64_t index) const { return read_element<T>(buffer_.get(), dtype_, index); }

 private:
  Buffer<const void> buffer_;
  DType dtype_;
};

/// An output of any numeric type. Writing to an absent one does nothing.
class Writer {
 public:
  explicit Writer(KernelContext& context, size_t slot = 0)
      : buffer_(context.output(slot)),
        dtype_(buffer_ ? context.output_type(slot).dtype : DType::undefined) {}
  template <class T>
  void set(int64_t index, T value) const {
    if (buffer_) write_element(buffer_.get(), dtype_, index, value);
  }

 private:
  Buffer<void> buffer_;
  DType dtype_;
};

/// Calls `body(first, length)` for each pass of the innermost of the loops.
template <class Body>
void for_rows(const Loops& loops, Body body) {
  const int64_t length = loops.sizes.back();
  for (int64_t first = 0, count = element_count(loops.sizes); first < count; first += length)
    body(first, length);
}

inline bool is_all_numeric(const Node& node) {
  const auto numeric = [](const Value* value) { return !value || is_numeric(value->dtype()); };
  return std::ranges::all_of(node.inputs(), numeric) &&
         std::ranges::all_of(node.outputs(), numeric);
}

/// A factory that calls `make(context, T{})`, where T is double if any input is floating-point,
/// else int64_t. It declines uint64, whose upper half int64_t would compare and divide wrongly.
template <class Make>
KernelTable::Factory by_number_kind(Make make) {
  return [make](KernelContext& context) -> Kernel {
    if (!is_all_numeric(context.node())) return {};
    bool real = false;
    for (const Value* input : context.node().inputs()) {
      if (input && input->dtype() == DType::uint64) return {};
      real = real || (input && is_float(input->dtype()));
    }
    return real ? Kernel(make(context, double{})) : Kernel(make(context, int64_t{}));
  };
}

// Integers wrap, where C++ would leave overflow undefined.
inline double plus(double a, double b) { return a + b; }
inline double times(double a, double b) { return a * b; }
inline int64_t plus(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + b);
}
inline int64_t times(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * b);
}

// NaN wins.
template <class T>
T least(T a, T b) {
  return a < b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}
template <class T>
T greatest(T a, T b) {
  return a > b || a != a ? a : b;  // NOLINT(misc-redundant-expression)
}

}  // namespace solder::reference
