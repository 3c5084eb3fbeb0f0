// The input's gradient of a layer with few input channels.
//
// Gathering would copy the wide gradient once for each tap, to fill a few channels. Here one
// product gives each position's share for every tap, and the shares are added into the image.
#pragma once

#include "gemm/matrix.h"
#include "ops/conv/geometry.h"

namespace mp {

bool prefers_scatter(const ConvShape& shape);

void scatter_input_gradient(const Context& context, const ConvShape& shape, const Values& gradient,
                            const Values& weight, const Output& out);

}  // namespace mp
