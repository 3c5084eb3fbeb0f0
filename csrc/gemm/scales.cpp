#include "gemm/scales.h"

#include <algorithm>

#include "formats/formats.h"
#include "runtime/arithmetic.h"

namespace mp {

void BlockScales::apply(const mp_backend& backend, const mp_convert_args& part, int64_t row,
                        int64_t col) const {
  Scratch scratch;
  mp_rescale_args args{part.src,        part.dst,      part.rows,     part.cols, part.src_stride,
                       part.dst_stride, part.src_type, part.dst_type, nullptr,   nullptr};
  if (stride == 1) {
    args.row_scales = repeated(data, rows, row, part.rows, scratch.take<float>(part.rows));
    return backend.rescale(&args);
  }
  auto* room = scratch.take<float>(part.cols);
  for (int64_t done = 0; done < part.rows; done += args.rows) {
    args.src = advance(part.src, done * part.src_stride * size_of(part.src_type));
    args.dst = advance(part.dst, done * part.dst_stride * size_of(part.dst_type));
    args.rows = min(rows - (row + done) % rows, part.rows - done);
    args.col_scales = repeated(data + (row + done) / rows * stride, cols, col, part.cols, room);
    backend.rescale(&args);
  }
}

const float* repeated(const float* values, int64_t times, int64_t first, int64_t count,
                      float* room) {
  if (times == 1) return values + first;
  const float* value = values + first / times;
  for (int64_t done = 0, run = times - first % times; done < count; done += run, run = times) {
    std::fill_n(room + done, min(run, count - done), *value++);
  }
  return room;
}

void scale_sums(const mp_backend& backend, mp_epilogue_args& args, const float* row_scales,
                const float* col_scales, Scratch& scratch) {
  const int64_t stride = round_up(args.cols, 16);
  auto* scaled = scratch.take<float>(args.rows * stride);
  const mp_rescale_args scaling{args.sums, scaled, args.rows, args.cols,  args.sums_stride,
                                stride,    MP_F32, MP_F32,    row_scales, col_scales};
  backend.rescale(&scaling);
  args.sums = scaled;
  args.sums_stride = stride;
}

}  // namespace mp
