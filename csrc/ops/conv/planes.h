// Depthwise convolutions along the planes of images with channels first, so nothing is transposed.
//
// The kernels' lanes are then 16 neighbouring positions, which all meet the same weight. Each
// column of taps reads its own copy of the rows, shifted and padded with zeros.
#pragma once

#include "gemm/matrix.h"
#include "ops/conv/geometry.h"

namespace mp {

// Whether the walks keep the rows' width, with no stride, over planes that are not tiny.
bool suits_planes(const ConvShape& shape, const std::vector<Walks>& phases);

// `filters` is [channel][tap], as is `sums`.
void filter_planes(const Context& context, const ConvShape& shape, const Walks& walks,
                   const Values& images, const float* filters, const Output& out);
void correlate_planes(const Context& context, const ConvShape& shape, const Values& gradient,
                      const Values& input, float* sums);

}  // namespace mp
