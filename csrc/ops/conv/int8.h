// Convolutions on int8 weights, which are channels last whatever the images are.
#pragma once

#include "gemm/weight.h"
#include "ops/cast.h"
#include "ops/conv/geometry.h"

namespace mp {

// Whether the input extends along one axis at most.
bool is_signal(const ConvShape& shape);

// Rounds each patch as a Linear rounds a row. Neither the output nor the weights may be empty.
void convolve_patches(const Context& context, const ConvShape& shape, const Array& input,
                      const Coding& coding, const Weight& weight, const Output& out);

// Unless the coding gives a scale, an image has one scale if that is fine enough for all of it.
// Other images, and all signals, go patch by patch.
void int8_convolution(const Context& context, const ConvShape& shape, const Array& input,
                      const Coding& coding, const Weight& weight, const Output& out);

}  // namespace mp
