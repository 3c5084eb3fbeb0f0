// GEMV, and products with a few more rows: they read the other operand once and pack nothing.
#pragma once

#include "gemm/product.h"

namespace mp {

void multiply_gemv(const Context& context, const Product& product);

}  // namespace mp
