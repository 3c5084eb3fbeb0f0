// Products with few rows, which read the other operand once and pack nothing.
#pragma once

#include "gemm/product.h"

namespace mp {

void multiply_few_rows(const Context& context, const Product& product);

}  // namespace mp
