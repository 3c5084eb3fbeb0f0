// The int8 kernel on tiles. Weights are the A side, and a panel of codes is two B tiles wide.
//
// A tile cannot scale a group, so `prepare` multiplies the codes out. Each then has a signed high
// and an unsigned low byte, and two products give the exact sum.
#pragma once

#include "kernels/amx/block.h"
#include "kernels/common/tiles_i8.h"

namespace mp {
namespace {

struct TileKernel {
  static constexpr int64_t kPanelBytes = MP_INT8_BLOCK * kBlockSide;
  static constexpr int64_t kNoteBytes = 2 * kPanelBytes;  // the low bytes, then the high ones

  static void prepare(const mp_int8_panels* input) {
    using I16 = int16_t __attribute__((vector_size(MP_VECTOR_BYTES)));
    if (input->multipliers == nullptr) return;
    for (int64_t panel = 0; panel * kBlockSide < input->rows; ++panel) {
      const Int8Tile tile = panel_at<kBlockSide, kNoteBytes>(*input, panel);
      for (int64_t word = 0; word < tile.groups * kGroupWords; ++word) {
        for (int64_t lane = 0; lane < kBlockSide; lane += kLanes) {
          const int64_t offset = word * kBWordBytes + 4 * lane;
          const U32 multiplier =
              load<U32>(tile.multipliers + word / kGroupWords * kBlockSide + lane);
          const U16 twice = as<U16>(multiplier | multiplier << 16);
          const U16 codes = load<U16>(tile.codes + offset);
          const U16 even = as<U16>(as<I16>(codes << 8) >> 8) * twice;
          const U16 odd = as<U16>(as<I16>(codes) >> 8) * twice;
          store(advance(tile.notes, offset), (even & 0x00FF) | odd << 8);
          store(advance(tile.notes, kPanelBytes + offset), even >> 8 | (odd & 0xFF00));
        }
      }
    }
  }

  // Whatever lies past the depth meets the zeros that pad the weights.
  template <bool IsUnsigned, bool HasBottom, bool HasRight>
  __attribute__((noinline)) static void multiply_bytes(const Int8Tile& tile, const void* panel,
                                                       SumBlock<HasBottom, HasRight> sums,
                                                       bool accumulate) {
    constexpr int64_t kStep = 4 * kTileSide;
    constexpr int64_t kChannels = HasBottom ? kBlockSide : kTileSide;
    sums.begin(accumulate);
    for (int64_t group = 0; group < tile.groups; group += kStep / MP_INT8_GROUP) {
      const uint8_t* const weights = tile.weights + group * MP_INT8_GROUP;
      const char* const codes = advance(panel, group * MP_INT8_GROUP * kBlockSide);
      load_tile<kTop>(weights, MP_INT8_BLOCK);
      load_tile<kLeft>(codes, kBWordBytes);
      multiply_int8_tiles<IsUnsigned, kTopLeft, kTop, kLeft>();
      if constexpr (HasRight) {
        load_tile<kRight>(codes + kStep, kBWordBytes);
        multiply_int8_tiles<IsUnsigned, kTopRight, kTop, kRight>();
      }
      if constexpr (HasBottom) {
        load_tile<kBottom>(weights + kTileSide * MP_INT8_BLOCK, MP_INT8_BLOCK);
        multiply_int8_tiles<IsUnsigned, kBottomLeft, kBottom, kLeft>();
        if constexpr (HasRight) multiply_int8_tiles<IsUnsigned, kBottomRight, kBottom, kRight>();
      }
      if (tile.upcoming_stride == 0) continue;
      tile.prefetch_weights<kChannels>(group);
      tile.prefetch_weights<kChannels>(group + 1);
    }
    sums.end();
  }

  template <bool HasBottom, bool HasRight>
  static void multiply_block(const Int8Tile& tile, bool is_unsigned) {
    using Sums = SumBlock<HasBottom, HasRight>;
    const Sums sums{tile.sums, 4 * tile.sums_stride};
    if (is_unsigned) return multiply_bytes<true>(tile, tile.codes, sums, tile.accumulate);
    if (tile.multipliers == nullptr) {
      return multiply_bytes<false>(tile, tile.codes, sums, tile.accumulate);
    }
    alignas(64) U32 high[kBlockSide][2];
    multiply_bytes<false>(tile, advance(tile.notes, kPanelBytes), Sums{high, kBWordBytes}, false);
    multiply_bytes<true>(tile, tile.notes, sums, tile.accumulate);
    for_each_sum<(HasBottom ? kBlockSide : kTileSide), (HasRight ? 2 : 1)>(
        [&high, corner = tile.sums, stride = tile.sums_stride](int64_t c, int64_t v) {
          int32_t* const out = corner + c * stride + v * kLanes;
          store(out, load<U32>(out) + (high[c][v] << 8));
        });
  }

  static void multiply(const mp_multiply_i8_args* args) {
    const bool is_unsigned = args->input.is_unsigned != 0;
    for_each_int8_tile<kBlockSide, kBlockSide, kNoteBytes>(
        *args, 0, [&](const Int8Tile& tile, int64_t rows) {
          const int64_t channel = (tile.sums - args->sums) / args->sums_stride;
          if (args->channels - channel > kTileSide) {
            rows > kTileSide ? multiply_block<true, true>(tile, is_unsigned)
                             : multiply_block<true, false>(tile, is_unsigned);
          } else {
            rows > kTileSide ? multiply_block<false, true>(tile, is_unsigned)
                             : multiply_block<false, false>(tile, is_unsigned);
          }
        });
  }
};

}  // namespace
}  // namespace mp
