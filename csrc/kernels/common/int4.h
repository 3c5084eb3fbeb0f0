// The entries for 4-bit weights. Channels lie along the lanes.
//
// For `multiply_i4`, a unit sums the 32 products of a piece in a `Partial` of its own:
//   add_nibbles(partial, weights, codes)  adds the four products of each lane's bytes
//   total(partial)                        gives each lane's sum as int32
//   kRegistersPerPartial                  what each one takes, with its share of the operands
// Eight products of 15 and 127, twice over, still fit int16, so few units need to widen on the way.
#pragma once

#include "kernels/common/code_tiles.h"
#include "kernels/common/round_i8.h"

namespace mp {
namespace {

constexpr int64_t kPieceLines = 4;
constexpr int64_t kPanelVectors = MP_PANEL_COLS / kLanes;

// Walks along K through one panel.
template <mp_dtype ScaleType>
class NibbleCursor {
 public:
  NibbleCursor(const mp_int4_panels& weights, int64_t panel)
      : groups(ceil_div(weights.depth, weights.group_depth)),
        pieces(ceil_div(weights.depth, 32)),
        group_pieces_(weights.group_depth / 32),
        zeros_(advance(weights.codes, panel * MP_INT4_PANEL_BYTES(groups, weights.depth))),
        lines_(zeros_ + MP_INT4_ZERO_BYTES(groups)),
        scales_(advance(weights.scales, panel * groups * kScaleBytes)) {}

  [[nodiscard]] MP_INLINE U32 line(int64_t v, int64_t index) const {
    return load<U32>(lines_ + v * kVectorBytes + index * kChunkBytes);
  }
  [[nodiscard]] MP_INLINE F32 scale(int64_t v) const {
    return load_vector<ScaleType>(scales_ + v * kLanes * size_of(ScaleType));
  }
  [[nodiscard]] MP_INLINE F32 zero(int64_t v) const {
    return __builtin_convertvector(load_i8_as_i32(zeros_ + v * kLanes) & 0xFF, F32);
  }

  MP_INLINE void prefetch() const {
    constexpr int64_t kAheadBytes = 2048;
    MP_UNROLL
    for (int64_t index = 0; index < kPieceLines; ++index) {
      __builtin_prefetch(lines_ + kAheadBytes + index * kChunkBytes);
    }
    __builtin_prefetch(scales_ + kAheadBytes / 4);
  }

  MP_INLINE void next_group() {
    zeros_ += MP_PANEL_COLS;
    scales_ += kScaleBytes;
  }
  MP_INLINE void next_piece() {
    lines_ += kPieceLines * kChunkBytes;
    if (++done_ < group_pieces_) return;
    done_ = 0;
    next_group();
  }

  const int64_t groups, pieces;

 private:
  static constexpr int64_t kScaleBytes = MP_PANEL_COLS * size_of(ScaleType);

  const int64_t group_pieces_;
  const char *zeros_, *lines_, *scales_;
  int64_t done_ = 0;
};

// A piece's sums of x * code, on an integer unit, for the panel's vectors from `first` on.
template <class Unit>
struct IntegerPiece {
  static constexpr bool kHasSteps = true;
  static constexpr int64_t kMostSums = kRegisters / Unit::kRegistersPerPartial;

  template <int64_t Rows, int64_t Vectors, class Cursor>
  static MP_INLINE void multiply(const mp_multiply_i4_args& args, const Cursor& cursor,
                                 int64_t piece, int64_t first, F32 (&sums)[Rows][Vectors]) {
    typename Unit::Partial partial[Rows][Vectors] = {};
    const char* x = advance(args.x, 32 * piece);
    // Unrolled, a larger tile would have its additions reordered, and run out of registers.
    constexpr int64_t kLines = Rows == 1 && kPieceLines * Vectors <= kMostSums ? kPieceLines : 1;
#pragma GCC unroll 1
    for (int64_t at = 0; at < kPieceLines; at += kLines, x += 8 * kLines) {
      for_each_sum<kLines, 2>([&](int64_t line, int64_t half) MP_INLINE_LAMBDA {
        U32 nibbles[Vectors];
        for_each_sum<1, Vectors>([&](int64_t, int64_t v) MP_INLINE_LAMBDA {
          nibbles[v] = cursor.line(first + v, at + line) >> 4 * half & 0x0F0F0F0F;
        });
        for_each_sum<Rows, Vectors>([&](int64_t row, int64_t v) MP_INLINE_LAMBDA {
          const U32 codes =
              splat<U32>(load<uint32_t>(x + row * args.x_stride + 8 * line + 4 * half));
          partial[row][v] = Unit::add_nibbles(partial[row][v], nibbles[v], codes);
        });
      });
    }
    for_each_sum<Rows, Vectors>([&](int64_t row, int64_t v) MP_INLINE_LAMBDA {
      sums[row][v] = __builtin_convertvector(Unit::total(partial[row][v]), F32);
    });
  }
};

struct FloatPiece {
  static constexpr bool kHasSteps = false;
  static constexpr int64_t kMostSums = kRegisters / 4;

  template <int64_t Rows, int64_t Vectors, class Cursor>
  static MP_INLINE void multiply(const mp_multiply_i4_args& args, const Cursor& cursor,
                                 int64_t piece, int64_t first, F32 (&sums)[Rows][Vectors]) {
    const float* x = static_cast<const float*>(args.x) + 32 * piece;
#pragma GCC unroll 1
    for (int64_t line = 0; line < kPieceLines; ++line, x += 8) {
      const float* rows[Rows];  // or GCC keeps an offset for each value on the stack
      for_each_sum<Rows, 1>([&](int64_t row, int64_t)
                                MP_INLINE_LAMBDA { rows[row] = x + row * args.x_stride; });
      for_each_sum<8, Vectors>([&](int64_t k, int64_t v) MP_INLINE_LAMBDA {
        const U32 code = cursor.line(first + v, line) >> (k % 4 * 8 + k / 4 * 4) & 15;
        const F32 weight = __builtin_convertvector(as<I32>(code), F32);
        for_each_sum<Rows, 1>([&](int64_t row, int64_t) MP_INLINE_LAMBDA {
          sums[row][v] = multiply_add(weight, splat<F32>(rows[row][k]), sums[row][v]);
          keep_in_register(sums[row][v]);
        });
      });
    }
  }
};

// A panel is read in as many passes as its sums need to stay in registers.
template <class Piece, int64_t Rows, mp_dtype ScaleType>
__attribute__((noinline)) void multiply_nibbles(const mp_multiply_i4_args args) {
  constexpr int64_t kVectors = max(1, min(kPanelVectors, Piece::kMostSums / Rows));
  for (int64_t at = 0; at < args.weights.panels * kPanelVectors; at += kVectors) {
    NibbleCursor<ScaleType> cursor(args.weights, at / kPanelVectors);
    const int64_t first = kVectors == kPanelVectors ? 0 : at % kPanelVectors;
    F32 sums[Rows][kVectors] = {};
    for (int64_t piece = 0; piece < cursor.pieces; ++piece, cursor.next_piece()) {
      cursor.prefetch();
      F32 own[Rows][kVectors] = {};
      Piece::multiply(args, cursor, piece, first, own);
      for_each_sum<kVectors, Rows>([&](int64_t v, int64_t row) MP_INLINE_LAMBDA {
        const int64_t index = row * cursor.pieces + piece;
        const F32 scale = cursor.scale(first + v);
        // With integers, this step is exact whether or not it fuses.
        const F32 centred =
            multiply_add(-cursor.zero(first + v), splat<F32>(args.totals[index]), own[row][v]);
        sums[row][v] += centred * (Piece::kHasSteps ? scale * args.steps[index] : scale);
      });
    }
    for_each_sum<Rows, kVectors>([&](int64_t row, int64_t v) MP_INLINE_LAMBDA {
      store(args.sums + row * args.sums_stride + (at + v) * kLanes, sums[row][v]);
    });
  }
}

template <class Piece>
void multiply_i4(const mp_multiply_i4_args* given) {
  with_wide_type(given->weights.scale_type, [&](auto type) {
    constexpr mp_dtype kType = decltype(type)::kType;
    mp_multiply_i4_args args = *given;
    if (args.rows == MP_INT4_ROWS) return multiply_nibbles<Piece, MP_INT4_ROWS, kType>(args);
    if (args.rows >= 2) multiply_nibbles<Piece, 2, kType>(args);
    if (args.rows == 2) return;
    const int64_t last = args.rows - 1;
    const int64_t pieces = ceil_div(args.weights.depth, 32);
    args.x = advance(args.x, last * args.x_stride * (Piece::kHasSteps ? 1 : 4));
    args.totals += last * pieces;
    if (Piece::kHasSteps) args.steps += last * pieces;
    args.sums += last * args.sums_stride;
    multiply_nibbles<Piece, 1, kType>(args);
  });
}

template <class Cursor>
MP_INLINE F32 int8_steps(Cursor cursor, int64_t v) {
  I32 largest{};
  for (int64_t group = 0; group < cursor.groups; ++group, cursor.next_group()) {
    const F32 zero = cursor.zero(v) * 0.0625F;
    largest = lane_max(largest, magnitude_bits(cursor.scale(v) * lane_max(zero, 15.0F - zero)));
  }
  const F32 steps = lane_max(as<F32>(largest) / 127.0F, splat<F32>(0x1p-126F));
  return largest < kInfinityBits ? steps : splat<F32>(__builtin_nanf(""));
}

template <mp_dtype ScaleType>
void widen_panel(const mp_widen_i4_args& args, int64_t panel) {
  NibbleCursor<ScaleType> cursor(args.weights, panel);
  F32 steps[kPanelVectors];
  for (int64_t v = 0; v < kPanelVectors; ++v) steps[v] = int8_steps(cursor, v);
  __builtin_memcpy(args.steps + panel * MP_PANEL_COLS, steps, sizeof(steps));
  const auto in_both_halves = [](F32 value) MP_INLINE_LAMBDA {
    const U32 bits = as<U32>(value + kRounder);
    return as<U16>((bits & 0xFFFF) | bits << 16);
  };
  uint8_t* const first = args.dst + panel * args.panel_bytes;
  for (int64_t piece = 0; piece < cursor.pieces; ++piece, cursor.next_piece()) {
    cursor.prefetch();
    for_each_sum<1, kPanelVectors>([&](int64_t, int64_t v) MP_INLINE_LAMBDA {
      const F32 ratio = cursor.scale(v) / steps[v] * 256.0F;
      const U16 factor = in_both_halves(ratio);
      const U16 start = in_both_halves(32896.0F - ratio * (cursor.zero(v) * 0.0625F));
      for_each_sum<kPieceLines, 2>([&](int64_t line, int64_t half) MP_INLINE_LAMBDA {
        const U16 words = as<U16>(cursor.line(v, line)) >> 4 * half;
        const U16 even = (words & 15) * factor + start;
        const U16 odd = (words >> 8 & 15) * factor + start;
        store(first + (8 * piece + 2 * line + half) * kChunkBytes + v * kVectorBytes,
              even >> 8 | (odd & 0xFF00));
      });
    });
  }
  const int64_t depth = args.weights.depth;
  for (int64_t k = depth; k < round_up(depth, 4); ++k) {
    for (int64_t n = 0; n < MP_PANEL_COLS; ++n) first[k / 4 * kChunkBytes + 4 * n + k % 4] = 0x80;
  }
  __builtin_memset(first + round_up(depth, 4) * MP_PANEL_COLS, 0x80,
                   (round_up(depth, 64) - round_up(depth, 4)) * MP_PANEL_COLS);
}

inline void widen_i4(const mp_widen_i4_args* given) {
  const mp_widen_i4_args args = *given;
  with_wide_type(args.weights.scale_type, [&](auto type) {
    for (int64_t panel = 0; panel < args.weights.panels; ++panel) {
      widen_panel<decltype(type)::kType>(args, panel);
    }
  });
}

// The table with that unit's product.
template <class Unit>
constexpr mp_backend with_int4(mp_backend table) {
  table.multiply_i4 = multiply_i4<IntegerPiece<Unit>>;
  return table;
}

}  // namespace
}  // namespace mp
