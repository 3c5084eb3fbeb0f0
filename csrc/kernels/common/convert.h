// The `convert` entry: casts between formats, with amax taken in the same pass.
#pragma once

#include "kernels/common/bf16_lanes.h"
#include "kernels/common/codec.h"

namespace mp {
namespace {

// The offset carries infinity and NaN into the sign bit, so a signed maximum skips them.
class FiniteAmax {
 public:
  MP_INLINE void take(Pair values) {
    keys_ = lane_max(keys_, lane_max(key(values.low), key(values.high)));
  }

  [[nodiscard]] MP_INLINE F32 lanes() const { return as<F32>(keys_ - kOffset); }

  MP_INLINE void raise(float* amax) const {
    const auto largest = as<float>(max_lanes(keys_) - kOffset);
    if (largest > *amax) *amax = largest;
  }

 private:
  static constexpr int32_t kOffset = 1 << 23;
  static MP_INLINE I32 key(F32 value) { return as<I32>(as<U32>(magnitude_bits(value)) + kOffset); }

  I32 keys_ = splat<I32>(kOffset);
};

// Calls body(values, destination) on every kPair elements.
template <mp_dtype Src, mp_dtype Dst, class Body>
MP_INLINE void for_each_pair(const mp_convert_args& args, Body body) {
  const int64_t cols = args.cols;
  const int64_t src_bytes = args.src_stride * size_of(Src);
  // Short runs end before the hardware prefetcher has caught on.
  const int64_t ahead = args.rows > 1 ? src_bytes * ceil_div(2048, cols * size_of(Src)) : 2048;
  for (int64_t row = 0; row < args.rows; ++row) {
    const char* from = advance(args.src, row * src_bytes);
    char* to = advance(args.dst, row * args.dst_stride * size_of(Dst));
    int64_t col = 0;
    for (; col + kPair <= cols; col += kPair) {
      const char* source = from + col * size_of(Src);
      __builtin_prefetch(source + ahead);
      if constexpr (kPair * size_of(Src) > 64) __builtin_prefetch(source + ahead + 64);
      body(load_values<Src>(source), to + col * size_of(Dst));
    }
    if (col < cols) {
      Tail tail = load_tail<Src>(from + col * size_of(Src), cols - col);
      body(load_values<Src>(&tail), &tail);
      store_tail<Dst>(to + col * size_of(Dst), tail, cols - col);
    }
  }
}

// Calls visit(their place in the destination, kPair values, how many are real) on
// bf16 values. Returns the bits of their largest magnitude, which may be those of a NaN.
template <class Visit>
MP_INLINE int32_t sweep_bf16(const mp_convert_args args, Visit visit) {
  const int64_t ahead = args.rows > 1 ? 2 * args.src_stride * ceil_div(1024, args.cols) : 2048;
  I16 peaks{};
  for (int64_t row = 0; row < args.rows; ++row) {
    const char* const from = advance(args.src, 2 * row * args.src_stride);
    const int64_t first = row * args.dst_stride;
    for_each_bf16(from, args.cols, [&](int64_t col, U32 words, int64_t count) MP_INLINE_LAMBDA {
      __builtin_prefetch(from + 2 * col + ahead);
      peaks = lane_max(peaks, bf16_magnitudes(words));
      visit(first + col, words, count);
    });
  }
  return max_lanes(peaks);
}

// Returns false if the peak is not finite. The work must then be repeated on widened values.
inline bool note_finite(const mp_convert_args& args, int32_t peak) {
  if (peak >= kBf16Infinity) return false;
  if (args.amax != nullptr && bf16_value(peak) > *args.amax) *args.amax = bf16_value(peak);
  return true;
}

// What packers ask of a bf16 tensor in an fp8 layer.
template <mp_dtype Format>
bool round_bf16_through(const mp_convert_args& args) {
  constexpr Fp8Layout kLayout = fp8_layout(Format);
  const F32 divisor = splat<F32>(args.divisor);
  const auto round = [&](F32 values) MP_INLINE_LAMBDA {
    const F32 held =
        as<F32>(lane_min(magnitude_bits(values / divisor), as<I32>(splat<F32>(kLayout.max))));
    return round_to_grid<Format>(held, as<F32>(splat<I32>(kLayout.min_exponent << 23)));
  };
  char* const to = static_cast<char*>(args.dst);
  return note_finite(
      args, sweep_bf16(args, [&](int64_t at, U32 words, int64_t count) MP_INLINE_LAMBDA {
        const Pair values = split_bf16(words);
        store_bf16_words(to + 2 * at, join_bf16({round(values.low), round(values.high)}, words),
                         count);
      }));
}

template <mp_dtype Src>
void take_amax(const mp_convert_args& args) {
  if (Src == MP_BF16 && note_finite(args, sweep_bf16(args, [](int64_t, U32, int64_t) {}))) return;
  FiniteAmax amax;
  for (int64_t row = 0; row < args.rows; ++row) {
    const char* from = advance(args.src, row * args.src_stride * size_of(Src));
    int64_t col = 0;
    for (; col + kPair <= args.cols; col += kPair) {
      const char* source = from + col * size_of(Src);
      __builtin_prefetch(source + 2048);
      if constexpr (kPair * size_of(Src) > 64) __builtin_prefetch(source + 2048 + 64);
      amax.take(load_values<Src>(source));
    }
    const Tail tail = load_tail<Src>(from + col * size_of(Src), args.cols - col);
    amax.take(load_values<Src>(&tail));
  }
  amax.raise(args.amax);
}

template <mp_dtype Src, mp_dtype Format, mp_dtype Dst>
void convert_rows(const mp_convert_args& args) {
  if constexpr (Src == MP_BF16 && is_fp8(Format) && Dst == MP_BF16) {
    if (args.src != args.dst && round_bf16_through<Format>(args)) return;
  }
  const bool divides = args.divisor != 1.0F;
  const bool multiplies = args.multiplier != 1.0F;
  const bool measures = args.amax != nullptr;
  if (!divides && !multiplies && !measures) {
    return for_each_pair<Src, Dst>(args, [](Pair values, void* to) MP_INLINE_LAMBDA {
      if constexpr (Dst == MP_BF16 && holds(Format, Src)) {
        store_upper_halves(to, as<U32>(values.low), as<U32>(values.high));
      } else {
        store_values<Format, Dst>(to, values, values);
      }
    });
  }
  const F32 divisor = splat<F32>(args.divisor);
  if (is_fp8(Format) && !is_fp8(Src) && !multiplies && !measures) {  // what packers ask for
    return for_each_pair<Src, Dst>(args, [&](Pair values, void* to) MP_INLINE_LAMBDA {
      store_values<Format, Dst>(to, {values.low / divisor, values.high / divisor}, values);
    });
  }
  const F32 multiplier = splat<F32>(args.multiplier);
  FiniteAmax amax;
  for_each_pair<Src, Dst>(args, [&](Pair values, void* to) MP_INLINE_LAMBDA {
    if (measures) amax.take(values);
    Pair scaled = values;
    // A true division: multiplying by the reciprocal would round some ties the other way.
    if (divides) scaled = {scaled.low / divisor, scaled.high / divisor};
    if (multiplies) scaled = {scaled.low * multiplier, scaled.high * multiplier};
    store_values<Format, Dst>(to, scaled, values);
  });
  if (measures) amax.raise(args.amax);
}

inline void convert(const mp_convert_args* args) {
  if (args->rows <= 0 || args->cols <= 0) return;
  with_type(args->src_type, [&](auto src) {
    constexpr mp_dtype kSrc = decltype(src)::kType;
    if (args->dst == nullptr) return take_amax<kSrc>(*args);
    with_type(args->format, [&](auto format) {
      constexpr mp_dtype kFormat = decltype(format)::kType;
      if (args->dst_type == kFormat) {
        convert_rows<kSrc, kFormat, kFormat>(*args);
      } else if (args->dst_type == MP_F32) {
        convert_rows<kSrc, kFormat, MP_F32>(*args);
      } else if constexpr (is_fp8(kFormat)) {
        convert_rows<kSrc, kFormat, MP_BF16>(*args);
      }
    });
  });
}

}  // namespace
}  // namespace mp
