// What convolutions and pooling share with their gradients.
#pragma once

#include "common.h"

namespace solder::ops {

enum class Slide : uint8_t { convolution, transposed, pooling };

/// What the attributes say of one axis, whatever the input's size. With no weight, it is a pooling.
WindowAxis declared_axis(const Attributes& a, const Type* weight, size_t rank, size_t i);
/// The same with its sizes and automatic padding. The input's size must be static.
WindowAxis sized_axis(const Signature& call, Slide slide, size_t i);
bool pads_to_fit(const Attributes& a);

Exprs convolution_gradient(const GradCall& c);
Exprs transposed_convolution_gradient(const GradCall& c);
Exprs max_pool_gradient(const GradCall& c);
Exprs average_pool_gradient(const GradCall& c);
Exprs lp_pool_gradient(const GradCall& c);

}  // namespace solder::ops
