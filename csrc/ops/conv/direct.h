// Convolutions whose groups are narrow. Their patches would take longer to gather and pack than to
// multiply, so `correlate` reads the images' planes instead.
#pragma once

#include "gemm/matrix.h"
#include "ops/conv/geometry.h"

namespace mp {

// With int8 images and filters, the sums are short enough to be exact in fp32, and the bits are
// those of the integer product.
struct Correlation {
  int64_t batch;
  const Walks& walks;
  const Values& images;
  Channels from;
  const Source& filters;  // rows are a group's filters, and the batch is the groups
  Channels to;
  const float* image_scales = nullptr;  // of int8 images

  // Such filters have their channels last, whatever the images have.
  [[nodiscard]] bool is_coded() const { return images.type == MP_I8; }
};

bool prefers_direct(const Backend& backend, const Correlation& work);

void correlate_directly(const Context& context, const Correlation& work, const Output& out);

}  // namespace mp
