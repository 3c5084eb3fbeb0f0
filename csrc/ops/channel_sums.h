// The sum of each channel of a gradient, which is the bias's gradient.
#pragma once

#include <functional>

#include "ops/cast.h"

namespace mp {

// A dense [outer, channels, inner] array.
struct ChannelLayout {
  int64_t outer, channels, inner;
};

// `lines` runs of `length` values, `stride` apart, from the value at `first` on.
struct Runs {
  int64_t first, lines, length, stride;
};

// In fp32, with no rounding of the values. The bits do not depend on the threads. `also` is given
// every value once, from any thread, while it is in the near caches.
void channel_sums(const Context& context, const Array& values, const ChannelLayout& layout,
                  float* sums, const std::function<void(const Runs&)>& also = {});

// Adds up, in float64, the sums of `runs` runs that lie `stride` apart.
void add_partial_sums(const float* partial, int64_t runs, int64_t stride, int64_t channels,
                      float* sums);

}  // namespace mp
