// The int8 kernel that the NEON units share. All of them multiply signed by signed bytes.
//
// A Unit keeps 16 vectors of sums, in an order of its own, for 8 rows by `kChannels` channels:
//   add(sums, codes, weights)  adds the products of 16 values of K
//   total(sums, channel, v)    gives the sums of rows 4v to 4v + 3
// If `kPairs` is set, it takes both operands with two rows side by side, 8 values of K each.
#pragma once

#include "kernels/common/tiles_i8.h"

namespace mp {
namespace {

constexpr int64_t kPanelRows = 8;
constexpr int64_t kWordBytes = 4 * kPanelRows;
using UnitSums = U32[4][4];

// Without this, the compiler works out every address ahead of the loop, and spills to keep them.
template <class T>
MP_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

struct WideningUnit {
  // Any two products share a lane, since `gemv_i8` adds all the lanes up.
  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) {
    asm("smlal %0.4s, %1.4h, %2.4h\n\tsmlal2 %0.4s, %1.8h, %2.8h" : "+&w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

template <class Unit>
struct NeonKernel {
  static constexpr int64_t kChannels = Unit::kChannels;
  static constexpr int64_t kNoteBytes = Unit::kPairs ? MP_INT8_BLOCK * kPanelRows : 0;

  // The notes are the codes in pairs.
  static void prepare(const mp_int8_panels* input) {
    for (int64_t panel = 0; Unit::kPairs && panel * kPanelRows < input->rows; ++panel) {
      const Int8Tile tile = panel_at<kPanelRows, kNoteBytes>(*input, panel);
      for (int64_t word = 0; word < tile.groups * kGroupWords; word += 2) {
        for (int64_t v = 0; v < 2; ++v) {
          const uint8_t* from = tile.codes + word * kWordBytes + v * kVectorBytes;
          const U32 first = load<U32>(from);
          const U32 second = load<U32>(from + kWordBytes);
          char* to = advance(tile.notes, (word + v) * kWordBytes);
          store(to, vzip1q_u32(first, second));
          store(to + kVectorBytes, vzip2q_u32(first, second));
        }
      }
    }
  }

  // Of each 16 values of two channels, the first one's row gets both first halves.
  static void pair_weights(void* weights, int64_t groups) {
    for (int64_t channel = 0; channel < kChannels; channel += 2) {
      char* const row = advance(weights, channel * MP_INT8_BLOCK);
      for (int64_t k = 0; k < groups * MP_INT8_GROUP; k += kVectorBytes) {
        const U32 first = load<U32>(row + k);
        const U32 second = load<U32>(row + MP_INT8_BLOCK + k);
        store(row + k, join_low_halves(first, second));
        store(row + MP_INT8_BLOCK + k, join_high_halves(first, second));
      }
    }
  }

  // Each run of groups that shares its multipliers is summed in registers.
  template <bool IsGrouped>
  __attribute__((noinline)) static void multiply_tile(const Int8Tile* given) {
    const Int8Tile tile = *given;
    if (!tile.accumulate) {
      for_each_sum<kChannels, 2>([&](int64_t c, int64_t v) MP_INLINE_LAMBDA {
        store(tile.sums + c * tile.sums_stride + v * kLanes, U32{});
      });
    }
    const uint8_t* codes = Unit::kPairs ? static_cast<const uint8_t*>(tile.notes) : tile.codes;
    const uint8_t* weights = tile.weights;
    const int64_t run = IsGrouped ? 1 : tile.groups;
    for (int64_t first = 0; first < tile.groups; first += run) {
      UnitSums sums;
      for_each_sum<4, 4>([&](int64_t i, int64_t j) MP_INLINE_LAMBDA { sums[i][j] = U32{}; });
      for (int64_t group = first; group < first + run; ++group) {
        if (tile.upcoming_stride != 0) tile.prefetch_weights<kChannels>(group);
        MP_UNROLL
        for (int64_t k = 0; k < MP_INT8_GROUP; k += kVectorBytes) {
          Unit::add(sums, codes, weights);
          codes = opaque(codes + kVectorBytes * kPanelRows);
          weights = opaque(weights + kVectorBytes);
        }
      }
      U32 multipliers[2];
      for_each_sum<1, 2>([&](int64_t, int64_t v) MP_INLINE_LAMBDA {
        multipliers[v] = IsGrouped ? load<U32>(tile.multipliers + first * kPanelRows + v * kLanes)
                                   : splat<U32>(1U);
      });
      int32_t* out = opaque(tile.sums);
      for_each_sum<kChannels, 2>([&](int64_t c, int64_t v) MP_INLINE_LAMBDA {
        int32_t* const to = out + v * kLanes;
        store(to, load<U32>(to) + Unit::total(sums, c, v) * multipliers[v]);
        if (v == 1) out += tile.sums_stride;
      });
    }
  }

  static void multiply(const mp_multiply_i8_args* args) {
    for_each_int8_tile<kPanelRows, kChannels, kNoteBytes>(
        *args, 0, [&](const Int8Tile& tile, int64_t rows) {
          // The first panel meets the workspace's copy of the weights when it is new.
          if (Unit::kPairs && rows == args->input.rows) {
            pair_weights(const_cast<uint8_t*>(tile.weights), tile.groups);
          }
          tile.multipliers != nullptr ? multiply_tile<true>(&tile) : multiply_tile<false>(&tile);
        });
  }

  static constexpr mp_int8_kernel table(const char* name) {
    return {name,    kPanelRows, kNoteBytes, 0, prepare, multiply, gemv_i8<WideningUnit>,
            nullptr, nullptr};
  }
};

}  // namespace
}  // namespace mp
