// A Linear layer that trains on the int8 unit. Each product rotates and rounds both its operands
// along the dimension that it sums over.
#pragma once

#include "ops/linear.h"

namespace mp {

// An 8-bit copy of the input is rounded as the weight's gradient needs it: panels with a row for
// each feature, and then fp32 scales as [block][feature]. Its type is E4M3 only in name.
class Int8Linear : public Linear {
 public:
  // Which products are int8. The others are bf16.
  enum Products : uint8_t { kOutput = 1, kInputGradient = 2, kWeightGradient = 4 };

  Int8Linear(const LinearShape& shape, int products) : Linear(shape), products_(products) {}

  Scales forward(const Context& context, const LayerNumerics& numerics,
                 const Forward& pass) const override;
  void backward(const Context& context, const LayerNumerics& numerics,
                const Backward& pass) const override;

  [[nodiscard]] bool has_8_bit_copy() const { return (products_ & kWeightGradient) != 0; }
  [[nodiscard]] int64_t copy_bytes() const;  // of such a one

 private:
  const int products_;
};

// out(m, n) = the sum over k of a(m, k) * b(n, k).
void multiply_rotated(const Context& context, const Source& a, const Source& b, const Sink& out,
                      int64_t m, int64_t n, int64_t k);

}  // namespace mp
