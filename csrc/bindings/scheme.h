// Reads how a frozen layer rounds its input.
#pragma once

#include <cmath>

#include "bindings/weight.h"

namespace mp {

// Python's `Scheme`: how the input is rounded, its scale and its zero point, and the sides of the
// weight's blocks.
using Scheme = std::tuple<int, float, int32_t, int64_t, int64_t>;
enum Activations : uint8_t { kUnrounded, kPerRow, kDynamic, kStatic };
constexpr int32_t kSignedCodes = -1;  // in place of a zero point

inline BlockSides block_of(const Scheme& scheme) {
  return {std::get<3>(scheme), std::get<4>(scheme)};
}

// `is_integer`: Python has chosen the integer product.
inline std::optional<Coding> coding_of(const Scheme& scheme, mp_dtype weight_type,
                                       bool is_integer) {
  const auto [activations, scale, zero_point, block_rows, block_cols] = scheme;
  if (activations < kUnrounded || activations > kStatic)
    throw py::value_error("unknown kind of activations");
  if (activations == kUnrounded || (weight_type == MP_I8 && !is_integer)) return std::nullopt;
  if (activations != kStatic)
    return Coding{activations == kDynamic ? Coding::Rule::kDynamic : Coding::Rule::kPerRow};
  if (!std::isfinite(scale) || scale <= 0.0F)
    throw py::value_error("input_scale must be finite and positive in float32");
  if (is_integer && (zero_point < kSignedCodes || zero_point > 255))
    throw py::value_error("the input's zero point must be from 0 to 255");
  return Coding{Coding::Rule::kGiven, scale,
                is_integer && zero_point != kSignedCodes ? zero_point - 128 : 0};
}

// That of a Linear with this weight. Throws unless its layout suits that product.
inline std::optional<Coding> linear_coding(const Scheme& scheme, const Weight& weight) {
  const bool is_integer = weight.type == MP_I8 && std::get<0>(scheme) != kUnrounded &&
                          (weight.is_int4() || block_of(scheme).first == 0) &&
                          weight.rows * weight.cols > 0;
  if (weight.is_int4() ? std::get<0>(scheme) == kStatic : !is_integer && weight.packed_groups > 0) {
    throw py::value_error("the weight does not suit this kind of product");
  }
  return coding_of(scheme, weight.type, is_integer);
}

}  // namespace mp
