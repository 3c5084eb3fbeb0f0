// A Linear layer with an fp8 scale for each block of values. Blocks run along the dimension that a
// product sums over, so each of the three products rounds its operands anew.
#pragma once

#include "base/arithmetic.h"
#include "ops/blocks.h"
#include "ops/linear.h"

namespace mp {

// An fp8 copy of the input is in blocks down its columns. Their scales come first, as float32, and
// the codes follow.
class BlockLinear : public Linear {
 public:
  // `block` is a multiple of 32.
  BlockLinear(const LinearShape& shape, int64_t block, bool square_weight_blocks)
      : Linear(shape), block_(block), square_(square_weight_blocks) {}

  Scales forward(const Context& context, const LayerNumerics& numerics,
                 const Forward& pass) const override;
  void backward(const Context& context, const LayerNumerics& numerics,
                const Backward& pass) const override;

  // Of an fp8 copy, in bytes.
  [[nodiscard]] int64_t head() const {
    return 4 * ceil_div(shape_.rows, block_) * shape_.in_features;
  }

 private:
  [[nodiscard]] Blocks blocks(const Rounding& rounding, bool along_rows, bool square = false) const;
  Values round_weight(const Context& context, const Array& weight, const Rounding& rounding,
                      bool along_inputs, Scratch& scratch) const;

  const int64_t block_;
  const bool square_;
};

}  // namespace mp
