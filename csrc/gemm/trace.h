// Describes a finished product for `report`.
#pragma once

#include "gemm/plan.h"
#include "gemm/product.h"

namespace mp {

// `redone` is the share of outputs that were computed again with FMA.
Trace trace_product(const Backend& backend, const Product& product, const Plan& plan,
                    double redone);

}  // namespace mp
