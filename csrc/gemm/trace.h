// Describes a finished product for `report`.
#pragma once

#include "gemm/route.h"

namespace mp {

// `redone` is the share of outputs that were computed again with FMA.
Trace trace_product(const Backend& backend, const Product& product, const Route& route,
                    double redone);

}  // namespace mp
