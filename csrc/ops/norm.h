// LayerNorm and RMSNorm with gradients, over dense rows.
#pragma once

#include "ops/cast.h"

namespace mp {

// The backward pass needs no input: only the rows as they are before the weight, in any float
// format, and the factor that each was multiplied by.
struct Norm {
  int64_t rows, cols;
  bool centres;
  std::optional<Array> weight;
  Array normalized;
  float* factors;

  void forward(const Context& context, const Array& input, const std::optional<Array>& bias,
               float epsilon, const Array& result) const;

  // `totals` gets the gradients of the weight and then of the bias. The bits do not depend on the
  // threads.
  void backward(const Context& context, const Array& gradient, const Array& input_gradient,
                float* totals) const;
};

}  // namespace mp
