// Gives a layer's tensors their format and scale.
#pragma once

#include <optional>

#include "formats/cast.h"
#include "gemm/matrix.h"
#include "runtime/scratch.h"
#include "scaling/scaling.h"

namespace mp {

// How one tensor of a layer is rounded. In fp8 the scale is the given one, or comes from the
// history, or else from the tensor itself.
struct Rounding {
  mp_dtype format = MP_BF16;
  ScaleRule rule;
  std::optional<float> scale;
  AmaxHistory history;
  bool records = false;  // notes the tensor's amax in the history
};

// If `copy` is given, the rounded values are written there, and the result refers to them.
Values round_operand(const Context& context, const Array& tensor, const Rounding& rounding,
                     void* copy = nullptr);

// An optional vector as fp32, unrounded.
const float* widen_bias(const Context& context, const std::optional<Array>& bias, Scratch& scratch);

}  // namespace mp
