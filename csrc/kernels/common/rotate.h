// The `rotate` entry. Lanes are rows, so the butterflies need no shuffles, and four values of K
// make a word of a panel as they are.
#pragma once

#include "kernels/common/code_panels.h"
#include "kernels/common/round_i8.h"

namespace mp {
namespace {

constexpr int64_t kRotated = 32;
constexpr int64_t kRotatedVectors = MP_ROTATED_ROWS / kLanes;

template <int64_t Count>
MP_INLINE void butterflies(F32 (&values)[Count]) {
  MP_UNROLL
  for (int64_t distance = 1; distance < Count; distance *= 2) {
    MP_UNROLL
    for (int64_t i = 0; i < Count; ++i) {
      if ((i & distance) != 0) continue;
      const F32 sum = values[i] + values[i + distance];
      values[i + distance] = values[i] - values[i + distance];
      values[i] = sum;
    }
  }
}

// Leaves 32 values of K from `k` on, for kLanes rows from `row` on. Outside the block they are 0.
template <mp_dtype Type>
MP_INLINE void read_group(const mp_block& src, int64_t row, int64_t k, F32* to) {
  constexpr int64_t kBytes = size_of(Type);
  const bool is_inside = row + kLanes <= src.rows && k + kRotated <= src.depth;
  const int64_t line_bytes = src.stride * kBytes;
  const auto at_edge = [&](int64_t line, int64_t lines, int64_t first, int64_t length) {
    if (line >= lines) return F32{};
    const U32 rest = load_partial(advance(src.data, line * line_bytes + first * kBytes),
                                  (length - first) * kBytes);
    return load_vector<Type>(&rest);
  };
  if (src.transposed != 0) {
    if (!is_inside) {
      for (int64_t i = 0; i < kRotated; ++i) to[i] = at_edge(k + i, src.depth, row, src.rows);
      return;
    }
    const char* from = advance(src.data, k * line_bytes + row * kBytes);
    for (int64_t i = 0; i < kRotated; ++i, from += line_bytes) {
      __builtin_prefetch(from + MP_ROTATED_ROWS * kBytes, 0, 2);  // for the next call
      to[i] = load_vector<Type>(from);
    }
    return;
  }
  for (int64_t first = 0; first < kRotated; first += kLanes) {
    U32 square[kLanes];
    if (is_inside) {
      const char* from = advance(src.data, row * line_bytes + (k + first) * kBytes);
      MP_UNROLL
      for (U32& words : square) {
        if (first * kBytes % 64 == 0) __builtin_prefetch(from + 256);
        words = as<U32>(load_vector<Type>(step_past(from, line_bytes)));
      }
    } else {
      for (int64_t i = 0; i < kLanes; ++i)
        to[first + i] = at_edge(row + i, src.rows, k + first, src.depth);
      MP_UNROLL
      for (int64_t i = 0; i < kLanes; ++i) square[i] = as<U32>(to[first + i]);
    }
    transpose_lanes(square);
    MP_UNROLL
    for (int64_t i = 0; i < kLanes; ++i) to[first + i] = as<F32>(square[i]);
  }
}

// In place, eight vectors at a time. Returns the raised peak, as bits.
MP_INLINE I32 rotate_group(F32* group, bool by_pairs, I32 peak) {
  MP_UNROLL
  for (int64_t first = 0; first < kRotated; first += 8) {
    F32 near[8];
    MP_UNROLL
    for (int64_t i = 0; i < 8; ++i)
      near[i] =
          group[first + i] * ((MP_ROTATION_SIGNS >> (first + i) & 1) != 0 ? -0x1p-6F : 0x1p-6F);
    butterflies(near);
    MP_UNROLL
    for (int64_t i = 0; i < 8; ++i) group[first + i] = near[i];
  }
  for (F32* pair = group; pair != group + 8; pair += 2) {
    F32 even[4] = {pair[0], pair[8], pair[16], pair[24]};
    F32 odd[4] = {pair[1], pair[9], pair[17], pair[25]};
    butterflies(even);
    butterflies(odd);
    MP_UNROLL
    for (int64_t i = 0; i < 4; ++i) {
      pair[8 * i] = even[i];
      pair[8 * i + 1] = odd[i];
      peak = lane_max(peak, lane_max(magnitude_bits(even[i]), magnitude_bits(odd[i])));
    }
    if (!by_pairs) continue;
    MP_UNROLL
    for (int64_t i = 0; i < 4; ++i) peak = lane_max(peak, magnitude_bits(even[i] + odd[i]));
  }
  return peak;
}

// Rounds the rotated values of kLanes rows from `row` on.
MP_INLINE void store_rotated(const mp_rotate_args& args, int64_t row, const F32* values, I32 peak) {
  const bool as_weights = args.as_weights != 0;
  const I32 is_finite = peak < kInfinityBits;
  const F32 step = lane_max(as<F32>(peak) / (as_weights ? 127.0F : 126.0F), splat<F32>(0x1p-126F));
  const F32 scale = is_finite ? step * (as_weights ? 16.0F : 8.0F) : splat<F32>(__builtin_nanf(""));
  store_partial(args.scales + row, as<U32>(scale), 4 * (args.src.rows - row));
  const F32 inverse = 1.0F / step;
  // The low byte of each sum is its code plus 128, so the four do not borrow from each other.
  const auto word_at = [&](int64_t k) MP_INLINE_LAMBDA {
    const auto code = [&](int64_t i) MP_INLINE_LAMBDA {
      return as<U32>(values[k + i] * inverse + (kRounder + 128));
    };
    const U32 word =
        (code(0) - as<uint32_t>(kRounder) + (code(1) << 8)) + ((code(2) << 16) + (code(3) << 24));
    return is_finite ? word - (as<uint32_t>(kRounder) << 8) : splat<U32>(kSignBits);
  };
  const int64_t depth = round_up(args.src.depth, kChunkBytes);
  if (as_weights) {
    char* const to =
        advance(args.dst, row / MP_PANEL_COLS * args.dst_stride + row % MP_PANEL_COLS * 4);
    for (int64_t k = 0; k < depth; k += 4) store(to + k * MP_PANEL_COLS, word_at(k));
    return;
  }
  for (int64_t k = 0; k < depth; k += kVectorBytes) {
    U32 square[kLanes];
    MP_UNROLL
    for (int64_t i = 0; i < kLanes; ++i) square[i] = word_at(k + 4 * i) ^ kSignBits;
    transpose_lanes(square);
    char* to = advance(args.dst, row * args.dst_stride + k);
    MP_UNROLL
    for (int64_t i = 0; i < kLanes; ++i) {
      if (row + i < args.src.rows) store(step_past(to, args.dst_stride), square[i]);
    }
  }
}

__attribute__((noinline)) inline void read_any_group(const mp_block& src, int64_t row, int64_t k,
                                                     F32* to) {
  with_type(src.type, [&](auto type) MP_INLINE_LAMBDA {
    if constexpr (constexpr mp_dtype kType = decltype(type)::kType; !is_fp8(kType))
      read_group<kType>(src, row, k, to);
  });
}

inline void rotate(const mp_rotate_args* given) {
  const mp_rotate_args args = *given;
  const int64_t vectors =
      round_up(args.src.rows, args.as_weights != 0 ? MP_PANEL_COLS : kLanes) / kLanes;
  const int64_t depth = round_up(args.src.depth, kChunkBytes);
  auto* const values = reinterpret_cast<F32*>(args.workspace);
  // Each cache line of the source is used up at once.
  const int64_t together = args.src.transposed != 0 ? vectors : 1;
  for (int64_t first = 0; first < vectors; first += together) {
    I32 peaks[kRotatedVectors] = {};
    for (int64_t k = 0; k < depth; k += kRotated) {
      for (int64_t v = 0; v < together; ++v) {
        read_any_group(args.src, (first + v) * kLanes, k, values + v * depth + k);
        peaks[v] = rotate_group(values + v * depth + k, args.as_weights == 0, peaks[v]);
      }
    }
    for (int64_t v = 0; v < together; ++v)
      store_rotated(args, (first + v) * kLanes, values + v * depth, peaks[v]);
  }
}

}  // namespace
}  // namespace mp
