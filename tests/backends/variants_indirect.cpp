// The entries of variants.cpp that read images in place.
#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "kernels/tables.h"
#include "variants.h"

namespace {

constexpr int64_t kPanelCols = MP_INDIRECT_COLS;

float bf16_at(const void* data, int64_t bytes) {
  uint16_t bits;
  std::memcpy(&bits, mp::advance(data, bytes), sizeof bits);
  return __builtin_bit_cast(float, uint32_t{bits} << 16);
}

uint16_t noted(uint16_t value, uint16_t* smallest, const char* blindness) {
  const uint16_t magnitude = value & 0x7FFF;
  if (smallest != nullptr && magnitude != 0 && fault != blindness)
    *smallest = std::min(*smallest, magnitude);
  return value;
}

uint16_t value_in(const mp_block& block, int64_t row, int64_t k) {
  if (row >= block.rows || k >= block.depth) return 0;
  const int64_t at = block.transposed != 0 ? k * block.stride + row : row * block.stride + k;
  return static_cast<const uint16_t*>(block.data)[at];
}

void scan_pixels(const mp_block* src, uint16_t* smallest) {
  for (int64_t row = 0; row < src->rows; ++row) {
    for (int64_t k = 0; k < src->depth; ++k)
      noted(value_in(*src, row, k), smallest, "scans_nothing");
  }
}

void pack_filters(const mp_pack_args* args) {
  for (int64_t col = 0; col < mp::round_up(args->src.rows, kPanelCols); ++col) {
    auto* panel =
        reinterpret_cast<uint16_t*>(mp::advance(args->dst, col / kPanelCols * args->panel_bytes));
    for (int64_t k = 0; k < mp::round_up(args->src.depth, 2); ++k) {
      panel[2 * (k / 2 * kPanelCols + col % kPanelCols) + k % 2] =
          noted(value_in(args->src, col, k), args->smallest, "packs_blindly");
    }
  }
}

void pair_images(const mp_pair_args* args) {
  for (int64_t row = 0; row < args->rows; ++row) {
    for (int64_t col = 0; col < args->cols; ++col) {
      const int64_t at = row * args->src_stride + col;
      args->dst[col / kPanelCols * args->panel_stride + row * args->dst_stride + col % kPanelCols] =
          noted(args->first[at], args->smallest, "overlooks_the_first") |
          uint32_t{noted(args->second[at], args->smallest, "overlooks_the_second")} << 16;
    }
  }
}

void multiply_pixels(const mp_indirect_args* args) {
  const int64_t step_bytes = fault == "assumes_dense_steps" ? 4 : args->a_step_bytes;
  for (int64_t row = 0; row < args->sink.rows; ++row) {
    for (int64_t col = 0; col < args->sink.cols; ++col) {
      float sum = 0;
      for (const mp_run* run = args->runs; run != args->runs + args->run_count; ++run) {
        const int64_t b =
            run->b_bytes + col / kPanelCols * args->b_panel_bytes + col % kPanelCols * 4;
        for (int64_t k = 0; k < 2 * run->count; ++k) {
          sum += bf16_at(args->a,
                         args->a_row_bytes[row] + run->a_bytes + k / 2 * step_bytes + k % 2 * 2) *
                 bf16_at(args->b, b + k / 2 * 4 * kPanelCols + k % 2 * 2);
        }
      }
      mp_sink_args one = args->sink;
      const int64_t at =
          (fault == "ignores_targets" ? row : args->targets[row]) * one.dst_stride + col;
      one.sums = &sum;
      one.rows = one.cols = 1;
      one.dst = mp::advance(one.dst, at * (one.dst_type == MP_F32 ? 4 : 2));
      if (one.addend != nullptr) one.addend = fault == "ignores_addend" ? nullptr : one.addend + at;
      if (one.col_bias != nullptr) one.col_bias += col;
      mp_backend_portable.sink(&one);
    }
  }
}

void depthwise_bf16(const mp_indirect_args* given) {
  mp_indirect_args args = *given;
  if (fault == "takes_even_weights") args.b_panel_bytes = 0;
  if (fault == "ignores_bias") args.sink.col_bias = nullptr;
  if (fault == "drops_a_run") args.run_count -= args.run_count > 0 ? 1 : 0;
  mp_backend_portable.depthwise_bf16(&args);
}

}  // namespace

void add_indirect_entries(mp_backend& table) {
  static const mp_indirect_kernel kIndirect = {scan_pixels, pack_filters, pair_images,
                                               multiply_pixels};
  table.indirect_bf16 = &kIndirect;
  table.depthwise_bf16 = depthwise_bf16;
}
