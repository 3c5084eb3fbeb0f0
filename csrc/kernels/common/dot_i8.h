// The int8 kernel for units that add four byte products to a 32-bit lane in one step.
//
// A Unit has `add_quads(sum, a, b)`, with `b` signed and `a` unsigned if `kHasUnsigned`. Beside
// signed codes the weights are then the unsigned side: 128 too large, which `prepare` makes up for.
#pragma once

#include "kernels/common/tiles_i8.h"

namespace mp {
namespace {

template <class Unit, int64_t Lanes, int64_t Channels>
struct DotKernel {
  // What each row's sum starts from.
  static constexpr int64_t kNoteBytes = round_up(4 * Lanes, 64);

  static MP_INLINE uint32_t flip(const mp_int8_panels& input) {
    return Unit::kHasUnsigned && input.is_unsigned == 0 ? kSignBits : 0;
  }

  static void prepare(const mp_int8_panels* input) {
    const U32 excess = splat<U32>(flip(*input));
    for (int64_t panel = 0; panel * Lanes < input->rows; ++panel) {
      const Int8Tile tile = panel_at<Lanes, kNoteBytes>(*input, panel);
      for (int64_t lane = 0; lane < Lanes; lane += kLanes) {
        U32 start{};
        for (int64_t group = 0; group < tile.groups && excess[0] != 0; ++group) {
          U32 sum{};
          for (int64_t word = group * kGroupWords; word < (group + 1) * kGroupWords; ++word) {
            sum = Unit::add_quads(sum, excess, load<U32>(tile.codes + 4 * (word * Lanes + lane)));
          }
          if (tile.multipliers != nullptr)
            sum *= load<U32>(tile.multipliers + group * Lanes + lane);
          start -= sum;
        }
        store(advance(tile.notes, 4 * lane), start);
      }
    }
  }

  template <int64_t Vectors, bool IsUnsigned, bool IsGrouped>
  __attribute__((noinline)) static void multiply_tile(const Int8Tile* given) {
    const Int8Tile tile = *given;
    const auto out = [&](int64_t c, int64_t v) {
      return tile.sums + c * tile.sums_stride + v * kLanes;
    };
    U32 sums[Channels][Vectors];
    for_each_sum<Channels, Vectors>([&](int64_t c, int64_t v) MP_INLINE_LAMBDA {
      sums[c][v] = load<U32>(advance(tile.notes, v * kVectorBytes));
      if (tile.accumulate) sums[c][v] += load<U32>(out(c, v));
      // Each group needs the registers for itself.
      if constexpr (IsGrouped) store(out(c, v), sums[c][v]);
    });
    for (int64_t group = 0; group < tile.groups; ++group) {
      tile.prefetch_weights<Channels>(group);
      if constexpr (IsGrouped) {
        for_each_sum<Channels, Vectors>([&](int64_t c, int64_t v) { sums[c][v] = U32{}; });
      }
      MP_UNROLL
      for (int64_t word = 0; word < kGroupWords; ++word) {
        for_each_product<Lanes, Channels, Vectors>(
            tile.codes + group * MP_INT8_GROUP * Lanes, tile.weights + group * MP_INT8_GROUP, word,
            [&](int64_t c, int64_t v, U32 codes, U32 weights) MP_INLINE_LAMBDA {
              sums[c][v] = IsUnsigned ? Unit::add_quads(sums[c][v], codes, weights)
                                      : Unit::add_quads(sums[c][v], weights, codes);
            });
      }
      if constexpr (IsGrouped) {
        U32 multipliers[Vectors];
        for_each_sum<1, Vectors>([&](int64_t, int64_t v) MP_INLINE_LAMBDA {
          multipliers[v] = load<U32>(tile.multipliers + group * Lanes + v * kLanes);
        });
        for_each_sum<Channels, Vectors>([&](int64_t c, int64_t v) MP_INLINE_LAMBDA {
          store(out(c, v), load<U32>(out(c, v)) + sums[c][v] * multipliers[v]);
        });
      }
    }
    if constexpr (!IsGrouped) {
      for_each_sum<Channels, Vectors>([&](int64_t c, int64_t v)
                                          MP_INLINE_LAMBDA { store(out(c, v), sums[c][v]); });
    }
  }

  template <bool IsUnsigned, bool IsGrouped>
  static void multiply_tiles(const mp_multiply_i8_args& args) {
    for_each_int8_tile<Lanes, Channels, kNoteBytes>(
        args, flip(args.input), [](const Int8Tile& tile, int64_t rows) {
          if (rows > kLanes) return multiply_tile<Lanes / kLanes, IsUnsigned, IsGrouped>(&tile);
          multiply_tile<1, IsUnsigned, IsGrouped>(&tile);
        });
  }

  static void multiply(const mp_multiply_i8_args* args) {
    if constexpr (Unit::kHasUnsigned) {
      if (args->input.is_unsigned != 0) return multiply_tiles<true, false>(*args);
    }
    if (args->input.multipliers != nullptr) return multiply_tiles<false, true>(*args);
    multiply_tiles<false, false>(*args);
  }

  static constexpr mp_int8_kernel table(const char* name) {
    return {name,          Lanes,   kNoteBytes, Unit::kHasUnsigned, prepare, multiply,
            gemv_i8<Unit>, nullptr, nullptr};
  }
};

// In plain vector arithmetic, for CPUs with no instruction for it.
struct PlainInt8Unit {
  using I16 = int16_t __attribute__((vector_size(MP_VECTOR_BYTES)));
  static constexpr bool kHasUnsigned = false;

  static MP_INLINE I32 low_halves(U32 words) { return as<I32>(words << 16) >> 16; }
  static MP_INLINE I32 high_halves(U32 words) { return as<I32>(words) >> 16; }

  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) {
    return sum + as<U32>(low_halves(a) * low_halves(b)) + as<U32>(high_halves(a) * high_halves(b));
  }

  static MP_INLINE U32 add_quads(U32 sum, U32 a, U32 b) {
    const auto even = [](U32 bytes) { return as<U16>(as<I16>(as<U16>(bytes) << 8) >> 8); };
    const auto odd = [](U32 bytes) { return as<U16>(as<I16>(bytes) >> 8); };
    // Two products lie from -32512 to 32768, so one less fits int16.
    const U32 pairs = as<U32>(even(a) * even(b) + odd(a) * odd(b) - 1);
    return sum + as<U32>(low_halves(pairs) + high_halves(pairs) + 2);
  }
};

}  // namespace
}  // namespace mp
