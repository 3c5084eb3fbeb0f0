// Where the NEON multiply kernels put their sums.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

MP_INLINE void prefetch_results(const mp_multiply_args& args, int64_t rows, int64_t col,
                                int64_t cols) {
  // The tile's last column: the line of its first came with the tile before.
  const int64_t last = col + cols - 1;
  for (int64_t row = 0; row < rows; ++row) {
    __builtin_prefetch(args.c + row * args.c_stride + last);
    if (args.hint != nullptr) {
      __builtin_prefetch(args.hint + row * args.hint_row_bytes + last * args.hint_col_bytes);
    }
  }
}

// Holds copies of the arguments, which its stores cannot alias.
class Results {
 public:
  MP_INLINE Results(const mp_multiply_args& args, int64_t col)
      : corner_(args.c + col), stride_(args.c_stride), accumulates_(args.accumulate != 0) {}

  MP_INLINE void add(int64_t row, int64_t col, F32 sums) const {
    float* const to = corner_ + row * stride_ + col;
    store(to, accumulates_ ? sums + load<F32>(to) : sums);
  }

 private:
  float* const corner_;
  const int64_t stride_;
  const bool accumulates_;
};

}  // namespace
}  // namespace mp
