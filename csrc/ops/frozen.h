// Layers whose weights are frozen at 8 bits, or at 4.
#pragma once

#include <optional>

#include "gemm/weight.h"
#include "ops/cast.h"
#include "ops/conv/geometry.h"

namespace mp {

// Dense rows or images, and how they are rounded. With int8 weights and a coding, the product is an
// integer one, and no size may be 0. With fp8 weights, a coding rounds each sample to their format,
// with the given scale or else its own. Without a coding, the product takes them as they are.
struct FrozenInput {
  Array values;
  int64_t samples;
  std::optional<Coding> coding;
};

// Beside weights without scales, the input is int8 codes too, and the output int32.
void frozen_linear(const Context& context, const FrozenInput& input, const Weight& weight,
                   Output out);

// If it `rotates`, the product is that of int8 training.
void frozen_linear_gradient(const Context& context, const Array& gradient, int64_t rows,
                            const Weight& weight, bool rotates, const Output& out);

// The weight has one scale for each row, and is in the images' memory format, or channels last for
// an integer product. If `transposed`, `shape` is the mirrored convolution's.
void frozen_convolution(const Context& context, const ConvShape& shape, bool transposed,
                        const FrozenInput& input, const Weight& weight, Output out);

// A scale is its row's amax / 127, or 1 for zeros. A row that is not finite gets NaN, and zeros.
void round_weights(const Context& context, const Array& weights, int64_t rows, int8_t* codes,
                   float* scales);

}  // namespace mp
