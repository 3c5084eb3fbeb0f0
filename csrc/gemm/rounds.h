// Runs a plan that packs its operands.
#pragma once

#include "gemm/plan.h"
#include "gemm/product.h"

namespace mp {

// Computes `region` of each of `batches` entries, from the region's own on. Returns how many
// outputs were computed again with FMA.
int64_t run_rounds(const Backend& backend, const Plan& plan, const Product& product,
                   const Tile& region, int64_t batches);

}  // namespace mp
