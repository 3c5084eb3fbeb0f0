// Attention's backward pass. It computes the weights again, for some queries at a time.
#pragma once

#include "ops/attention.h"

namespace mp {

// Each has the sizes of its operand, and adjacent features.
struct AttentionGradients {
  View query, key, value;
};

// `call.result` holds the result's gradient. There is no rule for a cap.
void attend_backward(const Context& context, const Attention& call, const AttentionGradients& out);

}  // namespace mp
