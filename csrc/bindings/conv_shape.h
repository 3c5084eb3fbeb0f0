// Reads a convolution's shape from its tensors, and checks that they agree.
#pragma once

#include <tuple>

#include "bindings/tensor.h"
#include "ops/conv/geometry.h"

namespace mp {

// Stride, padding before the image and dilation for each axis; groups; channels last.
using Steps = std::vector<int64_t>;
using ConvOptions = std::tuple<Steps, Steps, Steps, int64_t, bool>;

// The kernels check every index against the sizes, so any sizes of the two images are safe.
ConvShape shape_of(const Tensor& input, const Tensor& weight, const Tensor& output,
                   const ConvOptions& options, bool weight_is_channels_last = false);

}  // namespace mp
