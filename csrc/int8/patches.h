// Convolutions that round each patch of the input as a Linear rounds a row.
#pragma once

#include "conv/geometry.h"
#include "int8/product.h"

namespace mp {

// The coding chooses its own scales. The input, the output and the weights may not be empty.
void multiply_patches(const Context& context, const ConvShape& shape, const void* input,
                      mp_dtype input_type, const Coding& coding, const Int8Layer& layer,
                      const Int8Output& output);

}  // namespace mp
