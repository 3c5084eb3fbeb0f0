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
  uint32_t value;  // in both halves. With kClamps, one that fits a byte trades places with that 1.
};

// Two planes follow this header, each [chunk of 64 values][row][64 bytes]. The first holds the
// bytes, and the second the outliers, row by row. A wide panel has value = first + 256 * second in
// signed bytes or, for a unit that saturates, the even values and the odd ones as int16.
struct CodeHeader {
  uint32_t start[64];  // of each row's sums: it makes up for weights that are 128 too large
  uint32_t ends[64];   // of each row's outliers
  bool is_wide;
  bool has_large;  // outliers that did not trade places
};
constexpr int64_t kCodeHeaderBytes = MP_CODE_PANEL_BYTES(0, 0);
static_assert(sizeof(CodeHeader) <= kCodeHeaderBytes);

// What a unit needs of its panels. `Rows` is `mr`.
//   kSaturates:     two neighbours may not add up to more than 128 in magnitude
//   kClamps:        an outlier leaves the nearest byte behind, so that most of them fit one too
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

  // Stores the bytes of kVectorBytes values, and returns a bit for each outlier.
  template <mp_dtype Type>
  MP_INLINE uint64_t store_ordinary(int64_t row, int64_t k, char* to, U32& totals) const {
    U8 bytes;
    U8 is_outlier{};
    if (Type == MP_I8 && zero_ == 0) {
      bytes = as<U8>(load_partial(advance(src_.data, row * src_.stride + k), src_.depth - k));
    } else {
      const I16 low = read<Type>(row, k);
      const I16 high = read<Type>(row, k + kPair);
      is_outlier = narrow_to_i8(as<U16>(low) + 128 > 255, as<U16>(high) + 128 > 255);
      bytes = narrow_to_i8(low, high);
      if constexpr (!Unit::kClamps) bytes &= ~is_outlier;
    }
    const U32 ones = splat<U32>(0x01010101U);
    if constexpr (Unit::kSaturates) {
      // A pair whose sum is too large loses its second value.
      const U16 sums = as<U16>(Unit::multiply_bytes(ones, as<U32>(bytes)));
      is_outlier |= as<U8>(as<U16>(sums + 128 > 256) & 0xFF00);
      bytes &= ~is_outlier;
    }
    if constexpr (!Unit::kSignedWeights) totals = Unit::add_quads(totals, ones, as<U32>(bytes));
    store(to, bytes);
    return sign_bits(is_outlier);
  }

  // Returns false if there are too many outliers.
  template <mp_dtype Type>
  [[nodiscard]] MP_INLINE bool pack_bytes() const {
    const int64_t limit = src_.rows * round_up(src_.depth, kChunkBytes) / Unit::kValuesPerOutlier;
    int64_t count = 0;
    bool has_large = false;
    for (int64_t row = 0; row < src_.rows; ++row) {
      U32 totals{};
      uint32_t outlier_total = 0;
      for (int64_t chunk = 0; chunk < src_.depth; chunk += kChunkBytes) {
        uint64_t bits = 0;
        MP_UNROLL
        for (int64_t i = 0; i < kChunkBytes; i += kVectorBytes) {
          bits |= store_ordinary<Type>(row, chunk + i, first_ + place(row, chunk) + i, totals) << i;
        }
        for (; bits != 0; bits &= bits - 1) {
          if (count == limit) return false;
          const uint64_t k = chunk + __builtin_ctzll(bits);
          const char* from = advance(src_.data, (row * src_.stride + k) * size_of(Type));
          int value = (Type == MP_I8 ? load<int8_t>(from) : load<int16_t>(from)) - zero_;
          if constexpr (Unit::kClamps) value -= value > 0 ? 127 : -128;
          const bool is_small = Unit::kClamps && value >= -128 && value <= 127;
          has_large = has_large || !is_small;
          outlier_total += value;
          // Field by field: a copy of the whole would stall on the stores that built it.
          auto& outlier = reinterpret_cast<Outlier*>(second_)[count++];
          outlier.offset = static_cast<uint32_t>(k / 4 * kChunkBytes);
          outlier.selector = (is_small ? value & 0xFFU : 1U) << k % 4 * 8;
          outlier.value = static_cast<uint16_t>(is_small ? 1 : value) * 0x00010001U;
        }
      }
      header_.start[row] = -((sum_lanes(totals) + outlier_total) << 7);
      header_.ends[row] = static_cast<uint32_t>(count);
    }
    header_.has_large = has_large;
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
