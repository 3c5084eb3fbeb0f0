// Convolutions with one filter for each channel. They have too little to sum for a matrix
// kernel, so direct ones work across channels, on a band of rows at a time.
#pragma once

#include "gemm/matrix.h"
#include "ops/conv/geometry.h"

namespace mp {

bool is_depthwise(const ConvShape& shape);

// The forward pass or the input's gradient, by the walks that `phases` holds.
void depthwise(const Context& context, const ConvShape& shape, const std::vector<Walks>& phases,
               const Values& images, const Values& weight, const Output& out);

void depthwise_weight_gradient(const Context& context, const ConvShape& shape,
                               const Values& gradient, const Values& input, const Output& out);

}  // namespace mp
