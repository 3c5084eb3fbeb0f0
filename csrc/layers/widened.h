// Layers with frozen 8-bit weights that multiply in floating point.
//
// A scale is split in two. Its power of two goes into the values, which then still fit bf16 and
// have nearly their real size, as the guard needs. The rest, from 1 to 2, goes on the sums.
#pragma once

#include <optional>

#include "conv/geometry.h"
#include "formats/cast.h"
#include "gemm/matrix.h"

namespace mp {

// Dense int8 or fp8 codes, as a matrix with a row for each index of dimension 0.
struct FrozenWeight {
  const void* codes;
  mp_dtype type;
  int64_t rows, cols;
  BlockScales scales;
};

// Dense rows or images. If `rounds`, they are rounded to the weight's fp8 format, with the given
// scale or else each with its own.
struct FrozenInput {
  Array values;
  int64_t samples;
  bool rounds;
  std::optional<float> scale;
};

void widened_linear(const Context& context, const FrozenInput& input, const FrozenWeight& weight,
                    Output out);
void widened_linear_gradient(const Context& context, const Array& gradient, int64_t rows,
                             const FrozenWeight& weight, const Output& out);

// The weight has one scale for each row. If `transposed`, `shape` is the mirrored convolution's.
void widened_convolution(const Context& context, const ConvShape& shape, bool transposed,
                         const FrozenInput& input, const FrozenWeight& weight, Output out);

}  // namespace mp
