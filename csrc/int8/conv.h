// Convolutions on int8 weights, which are channels first whatever the images are.
#pragma once

#include "conv/geometry.h"
#include "int8/product.h"

namespace mp {

// Neither the output nor the weights may be empty.
void int8_convolution(const Context& context, const ConvShape& shape, const void* input,
                      mp_dtype input_type, const Coding& coding, const Int8Layer& layer,
                      const Int8Output& output);

}  // namespace mp
