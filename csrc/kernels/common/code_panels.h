// Packs the operands of `gemm_codes`.
//
// A unit multiplies bytes. The values that it cannot take, the outliers, are zeros there, and are
// listed apart. A panel with too many of them is wide: it holds 16 bits of every value.
#pragma once

#include "kernels/common/pack.h"

namespace mp {
namespace {

constexpr uint32_t kSignBits = 0x80808080;

// One value times one weight of each channel, in the form that takes a kernel the fewest steps.
struct Outlier {
  uint32_t offset;    // of the weights' word in their panel
  uint32_t selector;  // 1 in the weight's byte of that word
  uint32_t value;     // in both halves
};

// Two planes follow this header, each [chunk of 64 values][row][64 bytes]. The first holds the
// bytes, and the second the outliers, row by row. A wide panel has value = first + 256 * second in
// signed bytes or, for a unit that saturates, the even values and the odd ones as int16.
struct CodeHeader {
  uint32_t start[64];  // of each row's sums: it makes up for weights that are 128 too large
  uint32_t ends[64];   // of each row's outliers
  bool is_wide;
};
constexpr int64_t kCodeHeaderBytes = MP_CODE_PANEL_BYTES(0, 0);
static_assert(sizeof(CodeHeader) <= kCodeHeaderBytes);

// What a unit needs of its panels. `Rows` is `mr`.
//   kSaturates:     two neighbours may not add up to more than 128 in magnitude
//   kSignedWeights: it takes the 128 off the weights itself, though not for outliers
//   kValuesPerOutlier: at least 12. With more outliers than that, a wide panel is faster.
template <class Unit, int64_t Rows>
class CodePacker {
 public:
  static void pack(const mp_pack_codes_args* args) {
    const CodePacker packer(*args);
    const bool fits =
        args->src.type == MP_I8 ? packer.pack_bytes<MP_I8>() : packer.pack_bytes<MP_I16>();
    packer.header_.is_wide = !fits;
    if (!fits) args->src.type == MP_I8 ? packer.pack_wide<MP_I8>() : packer.pack_wide<MP_I16>();
  }

 private:
  using HalfBytes = int8_t __attribute__((vector_size(MP_VECTOR_BYTES / 2)));

  explicit CodePacker(const mp_pack_codes_args& args)
      : src_(args.src),
        zero_(static_cast<int16_t>(args.zero)),
        header_(*static_cast<CodeHeader*>(args.dst)),
        first_(advance(args.dst, kCodeHeaderBytes)),
        second_(first_ + Rows * round_up(src_.depth, kChunkBytes)) {}

  static MP_INLINE int64_t place(int64_t row, int64_t chunk) {
    return chunk * Rows + row * kChunkBytes;
  }

  static MP_INLINE void store_bytes(void* to, I16 values) {
    store(to, __builtin_convertvector(values, HalfBytes));
  }

  // kPair values, with zeros past the depth.
  template <mp_dtype Type>
  [[nodiscard]] MP_INLINE I16 read(int64_t row, int64_t k) const {
    const auto widen = [&](const void* from) MP_INLINE_LAMBDA {
      return (Type == MP_I8 ? as<I16>(load_widened_i8(from)) : load<I16>(from)) - zero_;
    };
    const char* from = advance(src_.data, (row * src_.stride + k) * size_of(Type));
    const int64_t count = src_.depth - k;
    if (count >= kPair) return widen(from);
    const U32 rest = load_partial(from, count * size_of(Type));
    I16 lane;
    MP_UNROLL
    for (int i = 0; i < kPair; ++i) lane[i] = static_cast<int16_t>(i);
    return widen(&rest) & (lane < static_cast<int16_t>(count));
  }

  static MP_INLINE I16 find_outliers(I16 values) {
    const I16 large = as<U16>(values) + 128 > 255;
    if constexpr (!Unit::kSaturates) return large;
    // Each pair's sum lands in its second lane, and a sum that is too large evicts that value.
    const U16 kept = as<U16>(values & ~large);
    const U16 sums = kept + as<U16>(as<U32>(kept) << 16);
    return large | (sums + 128 > 256);
  }

  // One bit for each of a chunk's flags.
  static MP_INLINE uint64_t gather_flags(const uint64_t (&flags)[8]) {
    uint64_t bits = 0;
    MP_UNROLL
    for (int i = 0; i < 8; ++i)
      bits |= (flags[i] & 0x8040201008040201) * 0x0101010101010101 >> 56 << 8 * i;
    return bits;
  }

  // Returns false if there are too many outliers.
  template <mp_dtype Type>
  [[nodiscard]] bool pack_bytes() const {
    const int64_t limit = src_.rows * round_up(src_.depth, kChunkBytes) / Unit::kValuesPerOutlier;
    const U32 ones = splat<U32>(0x00010001U);
    int64_t count = 0;
    for (int64_t row = 0; row < src_.rows; ++row) {
      U32 totals{};
      uint32_t outlier_total = 0;
      for (int64_t chunk = 0; chunk < src_.depth; chunk += kChunkBytes) {
        alignas(64) int16_t values[kChunkBytes];
        alignas(64) uint64_t flags[8];
        MP_UNROLL
        for (int64_t i = 0; i < kChunkBytes; i += kPair) {
          const I16 some = read<Type>(row, chunk + i);
          const I16 is_outlier = find_outliers(some);
          store(values + i, some);
          store_bytes(advance(flags, i), is_outlier);
          store_bytes(first_ + place(row, chunk) + i, some & ~is_outlier);
          if constexpr (!Unit::kSignedWeights)
            totals = Unit::add_pairs(totals, as<U32>(some), ones);
        }
        for (uint64_t bits = gather_flags(flags); bits != 0; bits &= bits - 1) {
          if (count == limit) return false;
          const int64_t i = __builtin_ctzll(bits);
          outlier_total += values[i];
          store(second_ + count++ * sizeof(Outlier),
                Outlier{static_cast<uint32_t>((chunk + i) / 4 * kChunkBytes), 1U << i % 4 * 8,
                        static_cast<uint16_t>(values[i]) * 0x00010001U});
        }
      }
      header_.start[row] = -((Unit::kSignedWeights ? outlier_total : sum_lanes(totals)) << 7);
      header_.ends[row] = static_cast<uint32_t>(count);
    }
    return true;
  }

  template <mp_dtype Type>
  void pack_wide() const {
    for (int64_t row = 0; row < src_.rows; ++row) {
      U32 totals{};
      for (int64_t chunk = 0; chunk < src_.depth; chunk += kChunkBytes) {
        for (int64_t i = 0; i < kChunkBytes; i += kPair) {
          const I16 values = read<Type>(row, chunk + i);
          const int64_t at = place(row, chunk) + i;
          if constexpr (!Unit::kSignedWeights) {
            totals = Unit::add_pairs(totals, as<U32>(values), splat<U32>(0x00010001U));
          }
          if constexpr (Unit::kSaturates) {
            store_even_and_odd(values, at);
          } else {
            store_bytes(first_ + at, values);
            store_bytes(second_ + at, (values + 128) >> 8);
          }
        }
      }
      header_.start[row] = -(sum_lanes(totals) << 7);
      header_.ends[row] = 0;
    }
  }

  MP_INLINE void store_even_and_odd(I16 values, int64_t at) const {
    using HalfWords = uint16_t __attribute__((vector_size(MP_VECTOR_BYTES / 2)));
    store(first_ + at, __builtin_convertvector(as<U32>(values), HalfWords));
    store(second_ + at, __builtin_convertvector(as<U32>(values) >> 16, HalfWords));
  }

  const mp_block src_;
  const int16_t zero_;
  CodeHeader& header_;
  char* const first_;
  char* const second_;
};

// The layout is the interface's own: see MP_PANEL_COLS.
inline void pack_weights(const mp_pack_args* args) {
  WordReader<1> reader(args->src);
  const int64_t words = round_up(reader.words(), kChunkWords);
  for (int64_t col = 0; col < round_up(args->src.rows, MP_PANEL_COLS); col += kLanes) {
    char* start =
        advance(args->dst, col / MP_PANEL_COLS * args->panel_bytes + col % MP_PANEL_COLS * 4);
    for (int64_t word = 0; word < words; word += kLanes) {
      U32 square[kLanes];
      read_flipped<false>(reader, col, word, square);
      MP_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) {
        store(start + (word + i) * kChunkBytes, square[i] ^ kSignBits);
      }
    }
  }
}

}  // namespace
}  // namespace mp
