// The passes of BatchNorm and of its gradient. See mp_batch_norm_args for their arithmetic.
#pragma once

#include "ops/channel_sums.h"

namespace mp {

// All arrays have the layout, and are fp32, bf16 or fp16.
struct BatchPass {
  ChannelLayout layout;
  Array input;
  std::optional<Array> other, gate, result;

  // `sums` gets the totals and then the products. The bits do not depend on the threads.
  void sum(const Context& context, const float* centres, float* sums) const;

  // `vectors` holds the centres, the slopes, the offsets and the weights.
  void scale(const Context& context, const float* vectors, bool has_relu) const;
};

}  // namespace mp
