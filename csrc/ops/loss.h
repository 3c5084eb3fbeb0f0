// Cross-entropy and its gradient, a row of logits at a time.
#pragma once

#include "ops/cast.h"

namespace mp {

struct CrossEntropy {
  Array logits;  // dense rows
  const int64_t* labels;
  int64_t rows, classes, ignored;
  float smoothing;

  // Writes each row's loss, which is 0 if its label is `ignored`. If it is given, `gradient` gets
  // that of the losses, each times its entry of `weights`, or 1 without those. It may be the logits
  // themselves. Throws std::out_of_range for a label that is no class, before it writes anything.
  void run(const Context& context, float* losses, const float* weights,
           const std::optional<Array>& gradient) const;
};

}  // namespace mp
