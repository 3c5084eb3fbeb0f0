// Convolutions on int8 weights, which are channels first whatever the images are.
#pragma once

#include "conv/geometry.h"
#include "int8/product.h"

namespace mp {

// Whether the input extends along one axis at most.
bool is_signal(const ConvShape& shape);

// Unless the coding gives a scale, an image has one scale if that is fine enough for all of it.
// Other images, and all signals, are rounded patch by patch.
// Neither the output nor the weights may be empty.
void int8_convolution(const Context& context, const ConvShape& shape, const void* input,
                      mp_dtype input_type, const Coding& coding, const Int8Layer& layer,
                      const Int8Output& output);

}  // namespace mp
