#include "gemm/matrix.h"

#include "base/arithmetic.h"
#include "base/formats.h"

namespace mp {

void SharedAmax::raise(float amax) {
  for (float seen = amax_; amax > seen && !amax_.compare_exchange_weak(seen, amax);) {
  }
}

float Values::divisor() const { return is_divided || is_fp8(type) ? 1.0F : scale; }

bool Values::is_rounded() const { return holds(format, type) && divisor() == 1.0F; }

mp_convert_args Values::conversion(mp_dtype dst_type) const {
  mp_convert_args args{};
  args.src_type = type;
  args.format = is_rounded() ? dst_type : format;
  args.dst_type = dst_type;
  args.divisor = divisor();
  args.multiplier = 1.0F;
  return args;
}

void Values::widen(const mp_backend& backend, int64_t first, int64_t rows, int64_t cols,
                   int64_t stride, float* to, int64_t to_stride) const {
  mp_convert_args args = conversion(MP_F32);
  args.src = advance(data, first * size_of(type));
  args.dst = to;
  args.rows = rows;
  args.cols = cols;
  args.src_stride = stride;
  args.dst_stride = to_stride;
  backend.convert(&args);
}

Traits Values::traits(bool transposed) const {
  Traits traits{format, MP_F32, transposed};
  traits.stored_type = type;
  traits.rescales = blocks.data != nullptr;
  if (is_rounded() && !traits.rescales) traits.cheapest_type = type;
  return traits;
}

MatrixSource::MatrixSource(const Values& values, int64_t row_stride, int64_t k_stride,
                           const int64_t* batch_offsets)
    : Source(values.traits(k_stride != 1)),
      values_(values),
      row_stride_(row_stride),
      k_stride_(k_stride),
      batch_offsets_(batch_offsets) {
  const BlockScales& blocks = values.blocks;
  in_place = values.is_rounded() && !rescales;
  has_codes = rescales && !transposed && (blocks.stride == 1 || blocks.cols % 32 == 0);
  if (rescales && format == MP_BF16 && !blocks.are_powers) {
    factor_depth = transposed ? blocks.rows : blocks.cols;
  }
}

mp_few_rows_scaled_args MatrixSource::codes(const Window& window) const {
  const BlockScales& blocks = values_.blocks;
  mp_few_rows_scaled_args args{};
  args.product.w = {address(window), window.rows, window.depth, row_stride_, values_.type, 0};
  args.scales = blocks.data;
  args.scales_stride = blocks.stride;
  args.block_rows = blocks.rows;
  args.block_depth = round_up(blocks.cols, 32);
  args.first_row = offset(window) / row_stride_;
  args.first_k = window.k;
  return args;
}

int64_t MatrixSource::offset(const Window& window) const {
  return (batch_offsets_ != nullptr ? batch_offsets_[window.batch] : 0) + window.row * row_stride_ +
         window.k * k_stride_;
}

const char* MatrixSource::address(const Window& window) const {
  return advance(values_.data, offset(window) * size_of(values_.type));
}

Bytes MatrixSource::memory(const Window& window) const {
  const int64_t bytes = size_of(values_.type);
  const int64_t lines = transposed ? window.depth : window.rows;
  const int64_t length = (transposed ? window.rows : window.depth) * bytes;
  if (line_stride() * bytes == length) return {address(window), 1, lines * length, 0};
  return {address(window), lines, length, line_stride() * bytes};
}

mp_block MatrixSource::read(const mp_backend& backend, const Window& window, mp_dtype type,
                            void* staging) const {
  const void* start = address(window);
  const int64_t stride = line_stride();
  if (in_place && type == cheapest_type)
    return {start, window.rows, window.depth, stride, type, transposed ? 1 : 0};

  mp_convert_args args = values_.conversion(type);
  args.src = start;
  args.dst = staging;
  args.rows = transposed ? window.depth : window.rows;
  args.cols = transposed ? window.rows : window.depth;
  args.src_stride = stride;
  args.dst_stride = staging_stride(args.cols);
  if (rescales) {
    const int64_t first = offset(window);
    values_.blocks.apply(backend, args, first / stride, first % stride);
    return {staging, window.rows, window.depth, args.dst_stride, type, transposed ? 1 : 0};
  }
  if (stride == args.cols && args.cols <= 256) {  // short lines that touch are one long run
    args.dst_stride = stride;
    args.cols *= args.rows;
    args.rows = 1;
  }
  float amax = 0.0F;
  if (values_.amax != nullptr) args.amax = &amax;
  backend.convert(&args);
  if (values_.amax != nullptr) values_.amax->raise(amax);
  return {staging, window.rows, window.depth, args.dst_stride, type, transposed ? 1 : 0};
}

const float* MatrixSource::factors(const Window& window, float* room) const {
  const int64_t row = offset(window) / line_stride();
  const int64_t col = offset(window) % line_stride();
  transposed ? values_.blocks.along(row, col, window.rows, room)
             : values_.blocks.down(row, col, window.rows, room);
  for (int64_t i = 0; i < window.rows; ++i) room[i] /= power_of_two_in(room[i]);
  return room;
}

}  // namespace mp
