// What the steps of a product cost on a unit, in cycles. They are estimates that only have to rank
// plans. The vector work was timed on Zen 3 with AVX2, and other backends scale it by their rates.
#pragma once

#include "gemm/plan.h"

namespace mp {

struct Costs {
  Costs(const Rates& rates, const Route& route, const Problem& problem);

  double product;         // one multiply-add
  double sum;             // one sum, for each block of K
  double pack_a, pack_b;  // one value
  double fetch;           // one packed value that is not in the L2 cache
  int64_t depth;          // of a block of K
};

// Of a product that packs each value once.
double least_cycles(const Rates& rates, const Route& route, const Problem& problem);

// Of one that reads the weights, which are B, in place or through a small buffer.
double gemv_cycles(const Rates& rates, const Problem& problem);

}  // namespace mp
