// A batch of images as 8-bit codes.
#pragma once

#include "gemm/product.h"
#include "ops/cast.h"
#include "ops/conv/geometry.h"

namespace mp {

class CodedImages {
 public:
  // `values` holds `shape.batch` images. Unless the coding gives a scale, each gets its own: its
  // amax / 127. The codes have their channels last or, with `keeps_planes`, the layout of the
  // values. A group then has at most 512 channels.
  CodedImages(const Context& context, const ConvShape& shape, const Array& values,
              const Coding& coding, bool keeps_planes, Scratch& scratch);

  int8_t* const codes;
  float* const scales;    // NaN for an image with a value that is not finite
  bool* const is_coarse;  // whether the chosen scale is too coarse for some stretch of the image
};

}  // namespace mp
