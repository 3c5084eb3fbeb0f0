// The three products of a Linear layer.
#pragma once

#include "formats/cast.h"
#include "gemm/matrix.h"

namespace mp {

// Inputs, outputs and their gradients are dense rows. The weight and its gradient are dense
// [out_features, in_features], or the transpose of that in memory.
struct LinearShape {
  int64_t rows, in_features, out_features;
  bool weight_is_transposed;
};

// Each multiplies `out.scale` by the scales of its operands.
void linear_forward(const Context& context, const LinearShape& shape, const Values& input,
                    const Values& weight, Output out);
void linear_input_gradient(const Context& context, const LinearShape& shape, const Values& gradient,
                           const Values& weight, Output out);
void linear_weight_gradient(const Context& context, const LinearShape& shape,
                            const Values& gradient, const Values& input, Output out);

// The fp32 sums of the columns of a dense matrix, with no rounding: the bias's gradient.
void column_sums(const Context& context, const Array& matrix, int64_t cols, float* sums);

}  // namespace mp
