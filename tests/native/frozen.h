// Operands of layers with 8-bit weights, chosen so that rounding the input loses nothing.
#pragma once

#include "case.h"
#include "int8/product.h"
#include "layers/widened.h"

namespace mp {

// For products in floating point. `codes.real` holds the weight's real values.
struct WidenedOperands {
  WidenedOperands(Case& test, int64_t count, int64_t length, int64_t rows, int64_t cols,
                  bool has_blocks);

  Numbers samples, codes, scales;
  FrozenInput input;
  FrozenWeight weight;
};

// For products in integers. With no given scale, `peak` is planted so that the chosen one is 1.
struct IntegerOperands {
  IntegerOperands(Case& test, mp_int8_rule rule, int64_t samples, int64_t length, int64_t channels,
                  int64_t depth, int peak);

  [[nodiscard]] Int8Layer layer(int64_t groups, const Result& result) const;

  int32_t zero_point;
  Coding coding;
  Numbers input, codes, scales;
  int64_t depth;
};

}  // namespace mp
