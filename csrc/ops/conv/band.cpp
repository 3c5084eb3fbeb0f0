#include "ops/conv/band.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace mp {
namespace {

Span clip(Span span, int64_t extent) {
  const int64_t first = max(span.first, 0);
  return {first, min(span.first + span.count, extent) - first};
}

}  // namespace

Band::Band(const mp_backend& backend, const Values& images, const Channels& channels,
           const Walks& walks, int64_t slices, int64_t rows, Span cols, int64_t lanes,
           Scratch& scratch)
    : backend_(backend),
      images_(images),
      channels_(channels),
      depth_(walks[0].extent),
      height_(walks[1].extent),
      width_(walks[2].extent),
      max_rows_(rows),
      lanes_(lanes),
      cols_(cols),
      // The columns outside the image are never written again.
      values_(scratch.take_zeroed<float>(offset(slices, 0, 0))) {
  if (channels.last) return;
  const int64_t values = odd_stride(min(rows, height_) * width_) * lanes;
  planes_ = scratch.take_zeroed<float>(values);
  pixels_ = scratch.take<float>(values);
}

void Band::load(int64_t image, Span channels, Span slices, Span rows) {
  first_slice_ = slices.first;
  first_row_ = rows.first;
  const Span inside = clip(rows, height_);
  for (int64_t i = 0; i < slices.count; ++i) {
    const int64_t slice = slices.first + i;
    float* const begin = values_ + offset(i, 0, 0);
    float* const end = values_ + offset(i, rows.count, 0);
    if (slice < 0 || slice >= depth_ || inside.count <= 0) {
      std::fill(begin, end, 0.0F);
      continue;
    }
    float* const first = begin + offset(0, inside.first - rows.first, 0);
    std::fill(begin, first, 0.0F);
    std::fill(first + offset(0, inside.count, 0), end, 0.0F);
    load_slice(image, channels, slice, inside, first);
  }
}

void Band::load_slice(int64_t image, Span channels, int64_t slice, Span rows, float* to) const {
  const Span cols = clip(cols_, width_);
  if (cols.count <= 0) return;
  to += offset(0, 0, cols.first - cols_.first);
  const int64_t plane = depth_ * height_ * width_;
  const int64_t pixel = (slice * height_ + rows.first) * width_;
  if (channels_.last) {
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t first = image * plane + pixel + row * width_ + cols.first;
      images_.widen(backend_, first * channels_.count + channels.first, cols.count, channels.count,
                    channels_.count, to + offset(0, row, 0), lanes_);
    }
    return;
  }
  const int64_t pixels = rows.count * width_;
  const int64_t stride = odd_stride(pixels);
  images_.widen(backend_, (image * channels_.count + channels.first) * plane + pixel,
                channels.count, pixels, plane, planes_, stride);
  // Wide rows go straight to their place. Narrow ones would be all ragged ends.
  if (cols.count % 16 == 0 || cols.count >= 48) {
    for (int64_t row = 0; row < rows.count; ++row) {
      const mp_transpose_args flip{planes_ + row * width_ + cols.first,
                                   to + offset(0, row, 0),
                                   lanes_,
                                   cols.count,
                                   stride,
                                   lanes_,
                                   4};
      backend_.transpose(&flip);
    }
    return;
  }
  const mp_transpose_args flip{planes_, pixels_, lanes_, round_up(pixels, 16), stride, lanes_, 4};
  backend_.transpose(&flip);
  for (int64_t row = 0; row < rows.count; ++row) {
    std::copy_n(pixels_ + (row * width_ + cols.first) * lanes_, cols.count * lanes_,
                to + offset(0, row, 0));
  }
}

}  // namespace mp
