// GEMV, and products with a few more rows: they read the other operand once and pack nothing.
#pragma once

#include "gemm/plan.h"
#include "gemm/product.h"

namespace mp {

// The few rows are A's. The arguments are those of run_rounds.
void run_gemv(const Backend& backend, const Plan& plan, const Product& product, const Tile& region,
              int64_t batches);

}  // namespace mp
