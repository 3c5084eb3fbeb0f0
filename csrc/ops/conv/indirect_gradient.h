// The gradient of a few filters, from images with channels last. The unit multiplies pairs along
// the sum, and here a pair is the same pixel of two images. So every tap reads one copy of the
// input, and nothing is transposed.
#pragma once

#include "gemm/matrix.h"
#include "ops/conv/geometry.h"

namespace mp {

// Stores nothing and returns false if the layer does not suit, or a subnormal could be flushed.
bool indirect_weight_gradient(const Context& context, const ConvShape& shape,
                              const Values& gradient, const Values& input, const Sink& filters);

}  // namespace mp
