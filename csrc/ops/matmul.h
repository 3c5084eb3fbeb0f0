// The three products of a batched matrix product.
#pragma once

#include <vector>

#include "ops/layer.h"

namespace mp {

// Where the matrices of a batch lie. One of the two strides is 1.
struct Matrices {
  int64_t row_stride, col_stride;
  std::vector<int64_t> offsets;  // a broadcast matrix appears several times
};

// [m, k] times [k, n]. All results are contiguous, with a matrix for each of the batch.
class Matmul : public Layer {
 public:
  void multiply_output(const Context& context, const Values& input, const Values& weight,
                       Output out) const override;
  void multiply_input_gradient(const Context& context, const Values& gradient, const Values& weight,
                               Output out) const override;
  void multiply_weight_gradient(const Context& context, const Values& gradient, const Values& input,
                                Output out) const override;

  int64_t batch = 0, m = 0, n = 0, k = 0;
  Matrices inputs, weights, gradients;  // those that the pass reads

 protected:
  [[nodiscard]] ChannelLayout channels() const override { return {batch * m, n, 1}; }
};

}  // namespace mp
