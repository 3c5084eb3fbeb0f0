#include "gemm/sink.h"

#include <cmath>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "gemm/legacy.h"

namespace mp {
namespace {

Tile transposed(const Tile& tile) { return {tile.batch, tile.col, tile.cols, tile.row, tile.rows}; }

bool only_copies(const mp_sink_args& args) {
  return args.dst_type == MP_F32 && args.scale[0] == 1.0F && args.scale[1] == 1.0F &&
         args.row_scales == nullptr && args.col_scales == nullptr && args.row_bias == nullptr &&
         args.col_bias == nullptr && args.addend == nullptr;
}

}  // namespace

void skip_rows(mp_sink_args& args, int64_t rows) {
  args.dst = advance(args.dst, rows * args.dst_stride * size_of(args.dst_type));
  if (args.row_scales != nullptr) args.row_scales += rows;
  if (args.row_bias != nullptr) args.row_bias += rows;
  if (args.addend != nullptr) args.addend += rows * args.addend_stride;
}

mp_sink_args Output::arguments() const {
  mp_sink_args args{};
  args.dst_type = type;
  args.scale[0] = 1.0F;
  args.scale[1] = static_cast<float>(scale);
  if (scale != 0.0 && !std::isnormal(args.scale[1]) && std::isfinite(scale)) {
    args.scale[0] = std::ldexp(1.0F, std::ilogb(scale) / 2);
    args.scale[1] = static_cast<float>(scale / args.scale[0]);
  }
  return args;
}

void Output::store(const Backend& backend, const mp_sink_args& args) const {
  epilogue != nullptr ? epilogue->store(backend, args) : run_sink(backend, args);
}

mp_hint Output::hint(const mp_sink_args& args) const {
  const auto* const place = static_cast<const char*>(args.dst);
  return {{place, epilogue != nullptr ? epilogue->operand_at(place) : nullptr},
          args.dst_stride * size_of(type),
          size_of(type)};
}

MatrixSink::MatrixSink(const Output& output, int64_t row_stride, int64_t batch_stride)
    : Sink(output.sample_factors != nullptr),
      output_(output),
      whole_(output.arguments()),
      batch_stride_(batch_stride) {
  whole_.dst = output.data;
  whole_.dst_stride = row_stride;
  whole_.row_scales = output.sample_factors;
  whole_.col_bias = output.bias;
}

mp_sink_args MatrixSink::place_of(const Tile& tile) const {
  mp_sink_args args = whole_;
  const int64_t offset = tile.batch * batch_stride_ + tile.row * args.dst_stride + tile.col;
  args.dst = advance(args.dst, offset * size_of(args.dst_type));
  args.rows = tile.rows;
  args.cols = tile.cols;
  if (output_.adds) {
    args.addend = static_cast<const float*>(args.dst);
    args.addend_stride = args.dst_stride;
  }
  if (args.row_scales != nullptr) args.row_scales += tile.row;
  if (args.col_bias != nullptr) args.col_bias += tile.col;
  return args;
}

bool MatrixSink::describe(const Tile& tile, mp_sink_args& args) const {
  args = place_of(tile);
  return output_.epilogue == nullptr;
}

mp_hint MatrixSink::hint(const Tile& tile) const { return output_.hint(place_of(tile)); }

void MatrixSink::store(const Backend& backend, const Tile& tile, const float* sums,
                       int64_t stride) const {
  mp_sink_args args = place_of(tile);
  args.sums = sums;
  args.sums_stride = stride;
  output_.store(backend, args);
}

Bytes TransposingSink::memory(const Tile& tile) const {
  mp_sink_args place;
  if (!target_.describe(transposed(tile), place)) return {};
  const int64_t bytes = size_of(place.dst_type);
  return {static_cast<const char*>(place.dst), place.rows, place.cols * bytes,
          place.dst_stride * bytes};
}

void TransposingSink::store(const Backend& backend, const Tile& tile, const float* sums,
                            int64_t stride) const {
  mp_sink_args place;
  if (may_copy_ && target_.describe(transposed(tile), place) && only_copies(place)) {
    const mp_transpose_args args{sums,   place.dst,        tile.rows, tile.cols,
                                 stride, place.dst_stride, 4};
    return backend.transpose(&args);
  }
  constexpr int64_t kSide = 64;
  alignas(64) float flipped[kSide * kSide];
  for (int64_t col = 0; col < tile.cols; col += kSide) {
    const int64_t cols = min(kSide, tile.cols - col);
    // Few columns leave room for longer lines.
    const int64_t length = kSide * (kSide / cols);
    for (int64_t row = 0; row < tile.rows; row += length) {
      const int64_t rows = min(length, tile.rows - row);
      const mp_transpose_args args{
          sums + row * stride + col, flipped, rows, cols, stride, length, 4};
      backend.transpose(&args);
      target_.store(backend, {tile.batch, tile.col + col, cols, tile.row + row, rows}, flipped,
                    length);
    }
  }
}

}  // namespace mp
