// Judges whether one scale is fine enough for an image, from the codes that it gave. All counts
// are integers, so the verdict depends on neither the backend nor the order of the work.
#pragma once

#include <cstdint>

#include "mixprec/kernels.h"

namespace mp {

// An image is judged in stretches of this many positions, over the channels of one group.
constexpr int64_t kStretch = 64;

struct Tally {
  int64_t values = 0;  // that are not zero
  int64_t codes = 0;   // that are not zero
  int64_t energy = 0;  // the sum of the codes' squares

  Tally& operator+=(const Tally& other);

  // Quiet moments and regions fail the first test, which holds the rounding error to about 6% of
  // the stretch's norm. Loud channels can supply that norm alone, and then fail the second.
  // ResNet-50 on photographs fails the first in up to 6% of its work, and never the second.
  [[nodiscard]] bool is_fine_enough() const {
    return energy >= values * 5 * 5 && 4 * codes >= 3 * values;
  }
};

// Counts up to kStretch values in each row, and their codes, which are padded to whole groups.
Tally tally(const mp_block& values, const uint8_t* codes, int64_t codes_stride);

}  // namespace mp
