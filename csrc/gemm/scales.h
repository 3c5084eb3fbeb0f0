// Scales that vary within an operand.
//
// A scale is split in two for the fast units. Its power of two goes into the values, which then
// still fit bf16 and have nearly their real size, as the guard needs. The rest, from 1 to 2, is a
// factor for the sums.
#pragma once

#include "mixprec/kernels.h"

namespace mp {

// Within its limits, every 8-bit code times the result is a normal bf16 value.
float power_of_two_in(float scale);

// One scale for each block of a matrix, whose rows are the lines that it is stored in.
struct BlockScales {
  const float* data = nullptr;
  int64_t rows = 0, cols = 0;  // of a block, and at most the matrix's
  int64_t stride = 0;          // the number of blocks along a row
  bool are_powers = false;     // every code times its scale is a bf16 value

  // The scales of `count` values of a column, from this row on, or of a row, from this column on.
  void down(int64_t row, int64_t col, int64_t count, float* to) const;
  void along(int64_t row, int64_t col, int64_t count, float* to) const;

  // Converts and scales the part of the matrix that starts at this row and column. bf16 gets only
  // the powers of two.
  void apply(const mp_backend& backend, const mp_convert_args& part, int64_t row,
             int64_t col) const;
};

}  // namespace mp
