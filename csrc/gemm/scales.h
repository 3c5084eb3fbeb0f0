// Scales that vary within an operand or a result.
#pragma once

#include "mixprec/kernels.h"
#include "runtime/scratch.h"

namespace mp {

// One scale for each block of a matrix, whose rows are the lines that it is stored in.
struct BlockScales {
  const float* data = nullptr;
  int64_t rows = 0, cols = 0;  // of a block, and at most the matrix's
  int64_t stride = 0;          // the number of blocks along a row

  // Converts and scales the part of the matrix that starts at this row and column.
  void apply(const mp_backend& backend, const mp_convert_args& part, int64_t row,
             int64_t col) const;
};

// Factors for the sums of each sample (a row or an image) and of each channel. Either may be null.
struct SumScales {
  const float* samples = nullptr;
  const float* channels = nullptr;

  [[nodiscard]] bool any() const { return samples != nullptr || channels != nullptr; }
  [[nodiscard]] const float* samples_from(int64_t first) const {
    return samples == nullptr ? nullptr : samples + first;
  }
  [[nodiscard]] const float* channels_from(int64_t first) const {
    return channels == nullptr ? nullptr : channels + first;
  }
};

// Entries `first` to `first + count` of the list that has each value `times` times, in `room`.
const float* repeated(const float* values, int64_t times, int64_t first, int64_t count,
                      float* room);

// Points `args` at a scaled copy of its sums.
void scale_sums(const mp_backend& backend, mp_epilogue_args& args, const float* row_scales,
                const float* col_scales, Scratch& scratch);

}  // namespace mp
