// The int8 kernel on vpmaddubsw, which adds two byte products into an int16 lane and saturates.
//
// `prepare` finds for each group of a panel how many words' products can share an int16 lane
// whatever the weights are: 8, 4, 2 or 1. Small codes so save most of the widening steps. A group
// in which even one pair might saturate is multiplied twice, with one code of each pair cleared.
//
// The Unit is that of kernels/x86/integer_units.h.
#pragma once

#include "kernels/common/tiles_i8.h"

namespace mp {
namespace {

template <class Unit, int64_t Lanes, int64_t Channels>
struct MaddKernel {
  using I16 = int16_t __attribute__((vector_size(MP_VECTOR_BYTES)));
  // Level 0 is the halved groups. Level n takes 2^(n - 1) words between widenings.
  static constexpr int kLevels = 5;

  struct alignas(64) Notes {
    uint32_t start[Lanes];  // makes up for weights that are 128 too large beside signed codes
    uint32_t multipliers[kPanelGroups][Lanes];  // in both halves
    uint8_t groups[kLevels][kPanelGroups];
    uint8_t counts[kLevels];
  };

  // Raises `largest` to each level's reach: twice the most that same-signed codes add up to.
  template <bool IsUnsigned>
  static MP_INLINE I16 measure_group(const uint8_t* codes, I16 (&largest)[kLevels - 1]) {
    const U32 ones = splat<U32>(0x01010101U);
    I16 sums[kGroupWords];
    I16 magnitudes[kGroupWords];
    MP_UNROLL
    for (int64_t word = 0; word < kGroupWords; ++word) {
      const U32 bytes = load<U32>(codes + 4 * word * Lanes);
      magnitudes[word] =
          as<I16>(Unit::multiply_bytes(IsUnsigned ? bytes : Unit::byte_magnitudes(bytes), ones));
      sums[word] = IsUnsigned ? I16{} : as<I16>(Unit::multiply_bytes(ones, bytes));
    }
    MP_UNROLL
    for (int level = 0; level < kLevels - 1; ++level) {
      MP_UNROLL
      for (int64_t i = 0; i < kGroupWords >> level; ++i) {
        if (level > 0) {
          sums[i] = sums[2 * i] + sums[2 * i + 1];
          magnitudes[i] = magnitudes[2 * i] + magnitudes[2 * i + 1];
        }
        largest[level] = lane_max(largest[level], magnitudes[i] + lane_max(sums[i], -sums[i]));
      }
    }
    return sums[0];
  }

  template <bool IsUnsigned>
  static void prepare_panel(const Int8Tile& tile, int64_t rows) {
    // 255 x 128 fits int16 with either sign, and so does -128 x 256 or 127 x 256.
    constexpr int16_t kMaxReach = 256;
    Notes& notes = *static_cast<Notes*>(tile.notes);
    __builtin_memset(notes.counts, 0, sizeof(notes.counts));
    __builtin_memset(notes.start, 0, sizeof(notes.start));
    for (int64_t group = 0; group < tile.groups; ++group) {
      I16 largest[kLevels - 1] = {};
      for (int64_t lane = 0; lane < min(rows, Lanes); lane += kLanes) {
        const I16 sum = measure_group<IsUnsigned>(
            tile.codes + group * MP_INT8_GROUP * Lanes + 4 * lane, largest);
        U32 multiplier = tile.multipliers != nullptr
                             ? load<U32>(tile.multipliers + group * Lanes + lane)
                             : splat<U32>(1U);
        multiplier |= multiplier << 16;
        store(notes.multipliers[group] + lane, multiplier);
        const U32 excess = Unit::add_pairs(U32{}, as<U32>(sum), multiplier) << 7;
        store(notes.start + lane, load<U32>(notes.start + lane) - excess);
      }
      int level = 0;
      MP_UNROLL
      for (const I16 reach : largest) level += Unit::any(as<U32>(reach > kMaxReach)) ? 0 : 1;
      notes.groups[level][notes.counts[level]++] = static_cast<uint8_t>(group);
    }
  }

  static void prepare(const mp_int8_panels* input) {
    for (int64_t panel = 0; panel * Lanes < input->rows; ++panel) {
      const Int8Tile tile = panel_at<Lanes, sizeof(Notes)>(*input, panel);
      const int64_t rows = input->rows - panel * Lanes;
      input->is_unsigned != 0 ? prepare_panel<true>(tile, rows) : prepare_panel<false>(tile, rows);
    }
  }

  template <int64_t Vectors, bool IsUnsigned>
  struct Tile {
    static MP_INLINE U32 multiply(U32 codes, U32 weights) {
      return IsUnsigned ? Unit::multiply_bytes(codes, weights)
                        : Unit::multiply_bytes(weights, codes);
    }

    // Calls body(codes, weights, multipliers) for each group of a level.
    template <class Body>
    static MP_INLINE void for_each_group(const Int8Tile& tile, int level, Body body) {
      const Notes& notes = *static_cast<const Notes*>(tile.notes);
      const uint8_t* const end = notes.groups[level] + notes.counts[level];
      for (const uint8_t* next = notes.groups[level]; next < end; ++next) {
        const int64_t group = *next;
        tile.prefetch_weights<Channels>(group);
        U32 multipliers[Vectors];
        for_each_sum<1, Vectors>([&](int64_t, int64_t v) MP_INLINE_LAMBDA {
          multipliers[v] = load<U32>(notes.multipliers[group] + v * kLanes);
        });
        body(tile.codes + group * MP_INT8_GROUP * Lanes, tile.weights + group * MP_INT8_GROUP,
             multipliers);
      }
    }

    // The int16 sums take the registers, so the int32 ones are in memory.
    template <int Level>
    static MP_INLINE void add_runs(const Int8Tile& tile, U32 (&totals)[Channels][Vectors]) {
      constexpr int64_t kWords = 1 << (Level - 1);
      for_each_group(
          tile, Level, [&](auto codes, auto weights, auto& multipliers) MP_INLINE_LAMBDA {
            for (int64_t first = 0; first < kGroupWords; first += kWords) {
              U32 sums[Channels][Vectors];
              MP_UNROLL
              for (int64_t word = 0; word < kWords; ++word) {
                for_each_product<Lanes, Channels, Vectors>(
                    codes + 4 * first * Lanes, weights + 4 * first, word,
                    [&](int64_t c, int64_t v, U32 inputs, U32 four) MP_INLINE_LAMBDA {
                      const U32 product = multiply(inputs, four);
                      sums[c][v] = word == 0 ? product : Unit::add_halves(sums[c][v], product);
                      if (word == kWords - 1) {
                        Unit::add_pairs_to(totals[c][v], sums[c][v], multipliers[v]);
                      }
                    });
              }
            }
          });
    }

    __attribute__((noinline)) static void run(const Int8Tile* given) {
      const Int8Tile tile = *given;
      const auto out = [&](int64_t c, int64_t v) {
        return tile.sums + c * tile.sums_stride + v * kLanes;
      };
      U32 totals[Channels][Vectors];
      for_each_sum<Channels, Vectors>([&](int64_t c, int64_t v) MP_INLINE_LAMBDA {
        totals[c][v] = load<U32>(static_cast<const Notes*>(tile.notes)->start + v * kLanes);
        if (tile.accumulate) totals[c][v] += load<U32>(out(c, v));
      });
      add_runs<4>(tile, totals);
      add_runs<3>(tile, totals);
      add_runs<2>(tile, totals);

      U32 sums[Channels][Vectors];
      for_each_sum<Channels, Vectors>([&](int64_t c, int64_t v) { sums[c][v] = totals[c][v]; });
      const auto add_word = [&](auto codes, auto weights, auto& multipliers, int64_t word,
                                auto select) MP_INLINE_LAMBDA {
        for_each_product<Lanes, Channels, Vectors>(
            codes, weights, word, [&](int64_t c, int64_t v, U32 inputs, U32 four) MP_INLINE_LAMBDA {
              sums[c][v] =
                  Unit::add_pairs(sums[c][v], multiply(select(inputs), four), multipliers[v]);
            });
      };
      for_each_group(tile, 1, [&](auto codes, auto weights, auto& multipliers) MP_INLINE_LAMBDA {
        MP_UNROLL
        for (int64_t word = 0; word < kGroupWords; ++word) {
          add_word(codes, weights, multipliers, word, [](U32 inputs) { return inputs; });
        }
      });
      for_each_group(tile, 0, [&](auto codes, auto weights, auto& multipliers) MP_INLINE_LAMBDA {
        U32 kept = splat<U32>(0x00FF00FFU);
        for (int64_t half = 0; half < 2 * kGroupWords; ++half, kept = ~kept) {
          add_word(codes, weights, multipliers, half / 2,
                   [&](U32 inputs) { return inputs & kept; });
        }
      });
      for_each_sum<Channels, Vectors>([&](int64_t c, int64_t v)
                                          MP_INLINE_LAMBDA { store(out(c, v), sums[c][v]); });
    }
  };

  template <bool IsUnsigned>
  static void multiply_tiles(const mp_multiply_i8_args& args) {
    for_each_int8_tile<Lanes, Channels, sizeof(Notes)>(
        args, IsUnsigned ? 0 : kSignBits, [](const Int8Tile& tile, int64_t rows) {
          if (rows > kLanes) return Tile<Lanes / kLanes, IsUnsigned>::run(&tile);
          Tile<1, IsUnsigned>::run(&tile);
        });
  }

  static void multiply(const mp_multiply_i8_args* args) {
    args->input.is_unsigned != 0 ? multiply_tiles<true>(*args) : multiply_tiles<false>(*args);
  }

  // Takes a third fewer steps for each row than widening the weights would.
  struct ByteStep {
    static constexpr int64_t kDepth = kVectorBytes;

    static MP_INLINE U32 weights(const void* from) { return load<U32>(from) ^ kSignBits; }
    static MP_INLINE U32 add(U32 sum, U32 weights, const mp_few_rows_i8_args& args, int64_t at) {
      return Unit::add_pairs(sum, Unit::multiply_bytes(weights, load<U32>(args.codes + at)),
                             load<U32>(advance(args.multipliers, at)));
    }
    static MP_INLINE uint32_t excess(const mp_few_rows_i8_args& args, int64_t part) {
      return static_cast<uint32_t>(args.totals[part]) << 7;
    }
  };

  static void gemv(const mp_few_rows_i8_args* args) {
    args->codes != nullptr ? gemv_by_dots<ByteStep>(args) : gemv_i8<Unit>(args);
  }

  static constexpr mp_int8_kernel table(const char* name) {
    return {name, Lanes, sizeof(Notes), 1, prepare, multiply, gemv, nullptr, nullptr};
  }
};

}  // namespace
}  // namespace mp
