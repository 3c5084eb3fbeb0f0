// Arguments for a sink, and what it must make of given sums.
#pragma once

#include "backends/verify/grid.h"

namespace mp {

class SinkCase {
 public:
  // `options` has a bit each for column scales, row scales, an addend, a column bias and, without
  // that, a row bias.
  static constexpr int kOptions = 32;

  SinkCase(Trial& trial, mp_dtype type, int64_t rows, int64_t cols, int options);

  // `sum` is an integer modulo 2^32 if the type is MP_I32.
  void expect(int64_t row, int64_t col, double sum) const;

  mp_sink_args args{};  // short of the sums

 private:
  Trial& trial_;
  const Grid dst_;
  Grid addend_, of_cols_, of_rows_;  // the last two hold scales and biases
};

}  // namespace mp
