#include "gemm/matrix.h"

#include <cmath>

#include "formats/formats.h"
#include "runtime/arithmetic.h"

namespace mp {

float Values::divisor() const { return is_fp8(type) ? 1.0F : scale; }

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

MatrixSource::MatrixSource(const Values& values, int64_t row_stride, int64_t k_stride,
                           const int64_t* batch_offsets)
    : Source(values.format,
             values.is_rounded() && values.blocks.data == nullptr ? values.type : MP_F32,
             k_stride != 1),
      values_(values),
      row_stride_(row_stride),
      k_stride_(k_stride),
      batch_offsets_(batch_offsets) {}

bool MatrixSource::in_place(mp_dtype type) const {
  return type == values_.type && values_.is_rounded() && !rescales();
}

bool MatrixSource::has_codes() const {
  return rescales() && !transposed && (values_.blocks.stride == 1 || values_.blocks.cols % 32 == 0);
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
  if (transposed ? k_stride_ != window.rows : row_stride_ != window.depth) return {};
  const char* start = address(window);
  return {start, start + window.rows * window.depth * size_of(values_.type)};
}

mp_block MatrixSource::read(const mp_backend& backend, const Window& window, mp_dtype type,
                            void* staging) const {
  const void* start = address(window);
  const int64_t stride = transposed ? k_stride_ : row_stride_;
  if (in_place(type)) return {start, window.rows, window.depth, stride, type, transposed ? 1 : 0};

  mp_convert_args args = values_.conversion(type);
  args.src = start;
  args.dst = staging;
  args.rows = transposed ? window.depth : window.rows;
  args.cols = transposed ? window.rows : window.depth;
  args.src_stride = stride;
  args.dst_stride = staging_stride(args.cols);
  if (rescales()) {
    const int64_t first = offset(window);
    values_.blocks.apply(backend, args, first / stride, first % stride);
    return {staging, window.rows, window.depth, args.dst_stride, type, transposed ? 1 : 0};
  }
  if (stride == args.cols && args.cols <= 256) {  // short lines that touch are one long run
    args.dst_stride = stride;
    args.cols *= args.rows;
    args.rows = 1;
  }
  backend.convert(&args);
  return {staging, window.rows, window.depth, args.dst_stride, type, transposed ? 1 : 0};
}

mp_epilogue_args Output::epilogue() const {
  mp_epilogue_args args{};
  args.dst_type = type;
  args.row_bias = row_bias;
  args.col_bias = col_bias;
  args.scale[0] = 1.0F;
  args.scale[1] = static_cast<float>(scale);
  if (scale != 0.0 && !std::isnormal(args.scale[1]) && std::isfinite(scale)) {
    args.scale[0] = std::ldexp(1.0F, std::ilogb(scale) / 2);
    args.scale[1] = static_cast<float>(scale / args.scale[0]);
  }
  return args;
}

MatrixSink::MatrixSink(const Output& output, int64_t row_stride, int64_t batch_stride)
    : data_(output.data),
      epilogue_(output.epilogue()),
      factors_(output.factors),
      batch_stride_(batch_stride) {
  epilogue_.dst_stride = row_stride;
}

char* MatrixSink::address(const Tile& tile) const {
  const int64_t offset = tile.batch * batch_stride_ + tile.row * epilogue_.dst_stride + tile.col;
  return advance(data_, offset * size_of(epilogue_.dst_type));
}

void MatrixSink::store(const mp_backend& backend, const Tile& tile, const float* sums,
                       int64_t stride) const {
  mp_epilogue_args args = epilogue_;
  args.sums = sums;
  args.sums_stride = stride;
  args.dst = address(tile);
  args.rows = tile.rows;
  args.cols = tile.cols;
  if (args.row_bias != nullptr) args.row_bias += tile.row;
  if (args.col_bias != nullptr) args.col_bias += tile.col;
  if (!rescales()) return backend.epilogue(&args);
  Scratch scratch;
  scale_sums(backend, args, factors_.samples_from(tile.row), factors_.channels_from(tile.col),
             scratch);
  backend.epilogue(&args);
}

Sink::Hint MatrixSink::hint(const Tile& tile) const {
  const int64_t bytes = size_of(epilogue_.dst_type);
  return {address(tile), epilogue_.dst_stride * bytes, bytes};
}

void TransposingSink::store(const mp_backend& backend, const Tile& tile, const float* sums,
                            int64_t stride) const {
  constexpr int64_t kSide = 64;
  alignas(64) float flipped[kSide * kSide];
  for (int64_t row = 0; row < tile.rows; row += kSide) {
    for (int64_t col = 0; col < tile.cols; col += kSide) {
      const int64_t rows = min(kSide, tile.rows - row);
      const int64_t cols = min(kSide, tile.cols - col);
      const mp_transpose_args args{
          sums + row * stride + col, flipped, rows, cols, stride, kSide, 4};
      backend.transpose(&args);
      target_.store(backend, {tile.batch, tile.col + col, cols, tile.row + row, rows}, flipped,
                    kSide);
    }
  }
}

}  // namespace mp
