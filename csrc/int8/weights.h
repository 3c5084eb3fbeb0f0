// Rounds float weights to int8, with a scale for each row.
#pragma once

#include "formats/cast.h"

namespace mp {

// A scale is its row's amax / 127, or 1 for zeros. A row that is not finite gets NaN, and zeros.
void round_weights(const Context& context, const Array& weights, int64_t rows, int8_t* codes,
                   float* scales);

}  // namespace mp
