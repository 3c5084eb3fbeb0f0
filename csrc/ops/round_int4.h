// Rounds weights to 4 bits: w = scale * (code - zero / 16).
#pragma once

#include "ops/cast.h"

namespace mp {

// Dense rows of results. Scales are bf16 values.
struct Int4Rows {
  uint8_t* codes;
  float* scales;
  uint8_t* zeros;
  float* errors;  // two for each row: the weighted sums of squares of its errors and its weights
};

// Each group first spans its values and zero. With an `importance` for each column, its scale and
// zero are then refitted, by least squares with those weights. A group that is not finite gets a
// scale of NaN. The results are the same on every CPU.
void round_to_int4(const Context& context, const Array& weights, int64_t depth, int64_t group_depth,
                   const float* importance, const Int4Rows& out);

}  // namespace mp
