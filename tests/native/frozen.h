// Operands of layers with 8-bit weights, chosen so that rounding the input loses nothing.
#pragma once

#include "case.h"
#include "ops/frozen.h"

namespace mp {

// For products in floating point. `codes.real` holds the weight's real values.
struct WidenedOperands {
  WidenedOperands(Case& test, int64_t count, int64_t length, int64_t rows, int64_t cols,
                  bool has_blocks);

  Numbers samples, codes, scales;
  FrozenInput input;
  Weight weight;
};

// For products in integers. With no given scale, `peak` is planted so that the chosen one is 1.
// Half of the weights are packed, after a check that they can be unpacked.
struct IntegerOperands {
  IntegerOperands(Case& test, Coding::Rule rule, int64_t samples, int64_t length, int64_t groups,
                  int64_t channels, int64_t depth, int peak);

  Coding coding;
  Numbers input, codes, scales;
  Weight weight;
  std::unique_ptr<char[]> panels;
};

inline Coding::Rule any_rule(Case& test) {
  return test.pick({Coding::Rule::kGiven, Coding::Rule::kPerRow, Coding::Rule::kDynamic});
}

}  // namespace mp
