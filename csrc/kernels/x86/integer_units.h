// The integer multiply units of x86, at the width of the simd.h that was included before.
//
// Each step is one assembly statement. Given intrinsics, compilers reorder a tile's steps and
// spill its sums to make room, and GCC 12 surrounds VNNI with register copies.
#pragma once

#include "kernels/common/int4.h"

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

template <class Unit>
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): no unit is ever constructed
struct X86Unit : QuadUnit<Unit> {
  using Partial = U32;
  static constexpr int kRegistersPerPartial = 2;

  // Pairs of unsigned `a` times signed `b`, into int16 lanes, which saturate.
  static MP_INLINE U32 multiply_bytes(U32 a, U32 b) {
    return MP_INTRINSIC(maddubs_epi16, raw(a), raw(b));
  }

  static MP_INLINE U32 add_outlier(U32 sum, U32 weights, const Outlier& outlier) {
    return Unit::add_pairs(sum, multiply_bytes(weights, splat<U32>(outlier.selector)),
                           splat<U32>(outlier.value));
  }
};

struct MaddUnit : X86Unit<MaddUnit> {
  static constexpr bool kSaturates = true;

  static MP_INLINE I32 total(U32 halves) {
    return as<I32>(MP_INTRINSIC(madd_epi16, raw(halves), raw(splat<U32>(0x00010001U))));
  }

#ifdef MP_EMULATED
  static MP_INLINE U32 add_nibbles(U32 sum, U32 a, U32 b) {
    return as<U32>(as<U16>(sum) + as<U16>(multiply_bytes(a, b)));
  }
  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) {
    return sum + MP_INTRINSIC(madd_epi16, raw(a), raw(b));
  }
  static MP_INLINE U32 add_quads(U32 sum, U32 a, U32 b) {
    return add_pairs(sum, multiply_bytes(a, b), splat<U32>(0x00010001U));
  }
#else
  static MP_INLINE U32 add_nibbles(U32 sum, U32 a, U32 b) {
    U32 product;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(a), "v"(b));
    return sum;
  }

  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) {
    U32 product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
    return sum;
  }

  static MP_INLINE U32 add_quads(U32 sum, U32 a, U32 b) {
    U32 product;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(a), "v"(b), "v"(splat<U32>(0x00010001U)));
    return sum;
  }
#endif
};

struct VnniUnit : X86Unit<VnniUnit> {
  static MP_INLINE U32 add_nibbles(U32 sum, U32 a, U32 b) { return add_quads(sum, a, b); }
  static MP_INLINE I32 total(U32 sum) { return as<I32>(sum); }

#ifdef MP_EMULATED
  static MP_INLINE U32 add_pairs(U32 sum, U32 a, U32 b) { return MaddUnit::add_pairs(sum, a, b); }
  static MP_INLINE U32 add_quads(U32 sum, U32 a, U32 b) {
    return MaddUnit::add_quads(MaddUnit::add_quads(sum, a & 0x00FF00FFU, b), a & 0xFF00FF00U, b);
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
