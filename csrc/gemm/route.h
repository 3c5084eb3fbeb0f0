// Which unit a product gets, and on which sides its operands go. Neither depends on the threads.
#pragma once

#include "gemm/plan.h"

namespace mp {

struct Choice {
  Route route;
  bool swaps;
};

Choice choose_route(const Backend& backend, const Problem& problem);

// With A and B exchanged.
Problem swapped(Problem problem);

inline Entry gemv_entry(const Traits& weights) {
  return weights.has_codes ? Entry::few_rows_scaled : Entry::few_rows;
}

}  // namespace mp
