// Finds the keys that attention can skip.
#pragma once

#include "base/arithmetic.h"
#include "mixprec/kernels.h"

namespace mp {

struct Keys {
  int64_t first, end;

  [[nodiscard]] bool is_empty() const { return first >= end; }

  // The least range that holds both.
  [[nodiscard]] Keys with(const Keys& other) const {
    if (is_empty() || other.is_empty()) return is_empty() ? other : *this;
    return {min(first, other.first), max(end, other.end)};
  }
};

// The keys before `end`, without those at either end to which the mask's row leaves no weight.
Keys visible_keys(const char* row, mp_dtype type, int64_t end);

}  // namespace mp
