// The integer multiply units of x86, at the width of the simd.h that was included before.
//
// Each step is one assembly statement. Given intrinsics, compilers reorder a tile's steps and
// spill its sums to make room, and GCC 12 surrounds VNNI with register copies.
#pragma once

#include "kernels/common/vector.h"

#if MP_VECTOR_BYTES == 64
#define MP_INTRINSIC(name, ...) as<U32>(_mm512_##name(__VA_ARGS__))
#define MP_VNNI(name) #name
#else
#define MP_INTRINSIC(name, ...) as<U32>(_mm256_##name(__VA_ARGS__))
#define MP_VNNI(name) "%{vex%} " #name
#endif

namespace mp {
namespace {

#if MP_VECTOR_BYTES == 64
MP_INLINE __m512i raw(U32 value) { return as<__m512i>(value); }
#else
MP_INLINE __m256i raw(U32 value) { return as<__m256i>(value); }
#endif

// The block-integer route's view of a unit.
template <class Unit>
struct PairUnit {
  using Sum = I32;
  static constexpr int64_t kElementBytes = 2;
  static MP_INLINE I32 step(I32 sum, U32 a, U32 b) {
    return as<I32>(Unit::add_pairs(as<U32>(sum), a, b));
  }
};

struct MaddUnit {
  static MP_INLINE U32 byte_magnitudes(U32 bytes) { return MP_INTRINSIC(abs_epi8, raw(bytes)); }

  static MP_INLINE bool any(U32 mask) {
#if MP_VECTOR_BYTES == 64
    return _mm512_test_epi32_mask(raw(mask), raw(mask)) != 0;
#else
    return _mm256_movemask_epi8(raw(mask)) != 0;
#endif
  }

#ifdef MP_EMULATED
  static MP_INLINE U32 multiply_bytes(U32 a, U32 b) {
    return MP_INTRINSIC(maddubs_epi16, raw(a), raw(b));
  }
  static MP_INLINE U32 add_halves(U32 a, U32 b) { return as<U32>(as<U16>(a) + as<U16>(b)); }
  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) {
    return sum + MP_INTRINSIC(madd_epi16, raw(a), raw(b));
  }
  static MP_INLINE void add_pairs_to(U32& sum, U32 a, U32 b) { sum = add_pairs(sum, a, b); }
#else
  // Pairs of unsigned `a` times signed `b`, into int16 lanes.
  static MP_INLINE U32 multiply_bytes(U32 a, U32 b) {
    U32 product;
    asm volatile("vpmaddubsw %2, %1, %0" : "=v"(product) : "v"(a), "v"(b));
    return product;
  }

  static MP_INLINE U32 add_halves(U32 sum, U32 more) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(more));
    return sum;
  }

  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) {
    U32 product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
    return sum;
  }

  // The same on a sum in memory.
  static MP_INLINE void add_pairs_to(U32& sum, U32 a, U32 b) {
    asm volatile("vpmaddwd %2, %1, %1\n\tvpaddd %0, %1, %1\n\tvmovups %1, %0"
                 : "+m"(sum), "+v"(a)
                 : "v"(b));
  }
#endif
};

struct VnniUnit {
  static constexpr bool kHasUnsigned = true;

#ifdef MP_EMULATED
  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) { return MaddUnit::add_pairs(sum, a, b); }
  static MP_INLINE U32 add_quads(U32 sum, U32 a, U32 b) {
    const U32 ones = splat<U32>(0x00010001U);
    sum = add_pairs(sum, MaddUnit::multiply_bytes(a & 0x00FF00FFU, b), ones);
    return add_pairs(sum, MaddUnit::multiply_bytes(a & 0xFF00FF00U, b), ones);
  }
#else
  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) {
    asm(MP_VNNI(vpdpwssd) " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  static MP_INLINE U32 add_quads(U32 sum, U32 a, U32 b) {
    asm volatile(MP_VNNI(vpdpbusd) " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
};

}  // namespace
}  // namespace mp
