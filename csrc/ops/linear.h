// The three products of a Linear layer.
#pragma once

#include "ops/layer.h"

namespace mp {

// Inputs, outputs and their gradients are dense rows. The weight and its gradient are dense
// [out_features, in_features], or the transpose of that in memory.
struct LinearShape {
  int64_t rows, in_features, out_features;
  bool weight_is_transposed;
};

class Linear : public Layer {
 public:
  explicit Linear(const LinearShape& shape) : shape_(shape) {}

  void multiply_output(const Context& context, const Values& input, const Values& weight,
                       Output out) const override;
  void multiply_input_gradient(const Context& context, const Values& gradient, const Values& weight,
                               Output out) const override;
  void multiply_weight_gradient(const Context& context, const Values& gradient, const Values& input,
                                Output out) const override;

 protected:
  [[nodiscard]] ChannelLayout channels() const override {
    return {shape_.rows, shape_.out_features, 1};
  }

  const LinearShape shape_;
};

}  // namespace mp
