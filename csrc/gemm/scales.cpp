#include "gemm/scales.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/scratch.h"

namespace mp {
namespace {

// Entries `first` to `first + count` of the list that has each value `times` times.
void repeat(const float* values, int64_t step, int64_t times, int64_t first, int64_t count,
            float* to) {
  const float* value = values + first / times * step;
  if (times == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = value[i * step];
    return;
  }
  for (int64_t done = 0, run = times - first % times; done < count; done += run, run = times) {
    std::fill_n(to + done, min(run, count - done), *value);
    value += step;
  }
}

}  // namespace

float power_of_two_in(float scale) {
  const int32_t exponent = __builtin_bit_cast(int32_t, scale) & 0x7F800000;
  return __builtin_bit_cast(float, std::clamp(exponent, (127 - 110) << 23, (127 + 112) << 23));
}

void BlockScales::down(int64_t row, int64_t col, int64_t count, float* to) const {
  repeat(data + col / cols, stride, rows, row, count, to);
}

void BlockScales::along(int64_t row, int64_t col, int64_t count, float* to) const {
  repeat(data + row / rows * stride, 1, cols, col, count, to);
}

void BlockScales::apply(const mp_backend& backend, const mp_convert_args& part, int64_t row,
                        int64_t col) const {
  // One call for each block along one side, with a scale for each line along the other.
  const bool by_cols =
      ceil_div(col % cols + part.cols, cols) <= ceil_div(row % rows + part.rows, rows);
  const int64_t lines = by_cols ? part.rows : part.cols;
  Scratch scratch;
  auto* const scales = scratch.take<float>(lines);
  mp_rescale_args args{part.src,
                       part.dst,
                       part.rows,
                       part.cols,
                       part.src_stride,
                       part.dst_stride,
                       part.src_type,
                       part.dst_type,
                       by_cols ? scales : nullptr,
                       by_cols ? nullptr : scales};
  for (int64_t done = 0, count = 0; done < (by_cols ? part.cols : part.rows); done += count) {
    if (by_cols) {
      args.cols = count = min(cols - (col + done) % cols, part.cols - done);
      down(row, col + done, lines, scales);
    } else {
      args.rows = count = min(rows - (row + done) % rows, part.rows - done);
      along(row + done, col, lines, scales);
    }
    if (part.dst_type == MP_BF16 && !are_powers)
      std::transform(scales, scales + lines, scales, power_of_two_in);
    args.src = advance(part.src, done * (by_cols ? 1 : part.src_stride) * size_of(part.src_type));
    args.dst = advance(part.dst, done * (by_cols ? 1 : part.dst_stride) * size_of(part.dst_type));
    backend.rescale(&args);
  }
}

}  // namespace mp
