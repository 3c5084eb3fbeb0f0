// The three passes of a convolution. A transposed convolution is the same three in other roles.
#pragma once

#include "conv/geometry.h"
#include "gemm/matrix.h"

namespace mp {

// Each multiplies `out.scale` by the scales of its operands. In the first two, `out.col_bias`
// is a bias for each channel of the result, and the weight may have a scale for each filter.
void conv_forward(const Context& context, const ConvShape& shape, const Values& input,
                  const Values& weight, Output out);
void conv_input_gradient(const Context& context, const ConvShape& shape, const Values& gradient,
                         const Values& weight, Output out);
void conv_weight_gradient(const Context& context, const ConvShape& shape, const Values& gradient,
                          const Values& input, Output out);

}  // namespace mp
