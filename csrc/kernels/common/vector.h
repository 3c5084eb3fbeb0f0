// The vector types that all kernel bodies are written in. A backend's simd.h defines
// MP_VECTOR_BYTES, includes this file and adds the operations that need intrinsics.
//
// Kernel files are built with different -m flags, so nothing in them may have external
// linkage but the table: the linker could hand a wide copy to a narrow CPU.
#pragma once

#include "base/arithmetic.h"
#include "base/formats.h"

#define MP_INLINE inline __attribute__((always_inline))
#define MP_INLINE_LAMBDA __attribute__((always_inline))
#ifdef MP_EMULATED
#define MP_UNROLL  // vectors wider than the registers would take minutes to compile
#else
#define MP_UNROLL _Pragma("GCC unroll 32")
#endif

namespace mp {
namespace {

constexpr int64_t kVectorBytes = MP_VECTOR_BYTES;
constexpr int64_t kLanes = kVectorBytes / 4;
constexpr int64_t kPair = 2 * kLanes;

// What a stream of 20 bytes a nanosecond consumes during a miss to memory of 100 nanoseconds. It
// is fetched into L2, which can wait for more misses than L1.
constexpr int64_t kAheadBytes = 2048;

using F32 = float __attribute__((vector_size(MP_VECTOR_BYTES)));
using I32 = int32_t __attribute__((vector_size(MP_VECTOR_BYTES)));
using U32 = uint32_t __attribute__((vector_size(MP_VECTOR_BYTES)));
using U16 = uint16_t __attribute__((vector_size(MP_VECTOR_BYTES)));
using U8 = uint8_t __attribute__((vector_size(MP_VECTOR_BYTES)));
using I16 = int16_t __attribute__((vector_size(MP_VECTOR_BYTES)));

// As many fp32 values as one vector holds 16-bit ones.
struct Pair {
  F32 low, high;
};

template <class To, class From>
MP_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
MP_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
MP_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

// Subtracting zero keeps the sign of -0, so this folds into a plain broadcast.
template <class Vector, class Scalar>
MP_INLINE Vector splat(Scalar value) {
  return value - Vector{};
}

// Has the value computed here and now. Compilers would otherwise hoist the loads of later steps,
// and spill the sums to make room.
MP_INLINE void keep_in_register([[maybe_unused]] F32& value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#elif defined(__x86_64__) && !defined(MP_EMULATED)
  asm volatile("" : "+v"(value));
#endif
}

// Returns the pointer, and moves it on unseen by the optimiser. In an unrolled loop over lines, GCC
// would otherwise keep a pointer for each line on the stack, and update them all in every turn.
template <class T>
MP_INLINE T* step_past(T*& pointer, int64_t count) {
  T* const old = pointer;
  pointer += count;
  asm("" : "+r"(pointer));
  return old;
}

template <class Vector>
MP_INLINE Vector lane_max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
MP_INLINE Vector lane_min(Vector a, Vector b) {
  return a < b ? a : b;
}

#if defined(__AVX2__) && !defined(MP_EMULATED)
// These instructions do just the same, but GCC 12 compares and blends.
MP_INLINE F32 lane_max(F32 a, F32 b) {
  asm("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}

MP_INLINE F32 lane_min(F32 a, F32 b) {
  asm("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}
#endif

MP_INLINE I32 lane_numbers() {
  I32 lane{};
  MP_UNROLL
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
  return lane;
}

// bf16 values at even and at odd places, which widen with no shuffle.
MP_INLINE Pair split_bf16(U32 words) { return {as<F32>(words << 16), as<F32>(words & 0xFFFF0000)}; }

MP_INLINE I32 magnitude_bits(F32 value) { return as<I32>(value) & 0x7FFFFFFF; }

// Folds all lanes into one by halving, 16 bytes at a time and then within them.
template <class Scalar, class Vector, class Combine>
MP_INLINE Scalar reduce(Vector value, Combine combine) {
  using Quad __attribute__((vector_size(16))) = Scalar;
  struct Quads {
    Quad part[kVectorBytes / 16];
  };
  auto quads = as<Quads>(value);
  MP_UNROLL
  for (int count = kVectorBytes / 32; count > 0; count /= 2) {
    MP_UNROLL
    for (int i = 0; i < count; ++i) quads.part[i] = combine(quads.part[i], quads.part[i + count]);
  }
  Quad quad = quads.part[0];
  quad = combine(quad, Quad{quad[2], quad[3], quad[0], quad[1]});
  return combine(quad, Quad{quad[1], quad[0], quad[3], quad[2]})[0];
}

MP_INLINE float sum_lanes(F32 value) {
  return reduce<float>(value, [](auto a, auto b) { return a + b; });
}

MP_INLINE uint32_t sum_lanes(U32 value) {
  return reduce<uint32_t>(value, [](auto a, auto b) { return a + b; });
}

MP_INLINE int32_t max_lanes(I32 value) {
  return reduce<int32_t>(value, [](auto a, auto b) { return lane_max(a, b); });
}

// No lane may be negative.
MP_INLINE int32_t max_lanes(I16 value) {
  return max_lanes(as<I32>(lane_max(as<U32>(value) & 0xFFFF, as<U32>(value) >> 16)));
}

}  // namespace
}  // namespace mp
