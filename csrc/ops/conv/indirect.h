// Convolutions that read bf16 images with channels last where they lie, and gather no patches.
#pragma once

#include "ops/conv/direct.h"

namespace mp {

bool prefers_indirect(const Backend& backend, const Correlation& work);

// `product` is the same work, for the bands in which the unit could flush a subnormal.
void correlate_indirectly(const Context& context, const Correlation& work, const Output& out,
                          const Product& product);

// The same two for depthwise layers. `filters` are rounded, as [channel][tap].
bool filters_indirectly(const Backend& backend, const ConvShape& shape,
                        const std::vector<Walks>& phases, const Values& images);

void filter_indirectly(const Context& context, const ConvShape& shape,
                       const std::vector<Walks>& phases, const Values& images, const float* filters,
                       const Output& out);

Trace indirect_trace(const Backend& backend);

}  // namespace mp
