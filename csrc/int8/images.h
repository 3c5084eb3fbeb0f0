// A batch of images as 8-bit codes, channels first.
#pragma once

#include <memory>

#include "conv/geometry.h"
#include "int8/product.h"
#include "int8/tally.h"

namespace mp {

class CodedImages {
 public:
  // This many bytes before the first code and after the last may be read.
  static constexpr int64_t kSlack = 512;

  CodedImages(const ConvShape& shape, int64_t max_images);

  // Unless the coding gives a scale, each image gets its own: its amax / 127.
  void round(const Context& context, const Coding& coding, const void* values, mp_dtype type,
             int64_t images);

  [[nodiscard]] const uint8_t* codes() const { return codes_.get() + kSlack; }
  // NaN for an image with a value that is not finite.
  [[nodiscard]] float scale(int64_t image) const { return scales_[image]; }
  // Whether the scale that `round` chose for the image is too coarse for some stretch of it.
  [[nodiscard]] bool is_coarse(int64_t image) const { return coarse_[image] != 0; }

  const int64_t channels, plane, plane_stride;

 private:
  void choose_scales(const Context& context, const void* values, mp_dtype type, int64_t images);
  [[nodiscard]] bool is_fine_enough(const Tally* tallies, int64_t piece_channels) const;

  const int64_t groups_, stretches_;
  const bool channels_last_;
  std::unique_ptr<uint8_t[]> codes_;
  std::vector<float> scales_;
  std::vector<char> coarse_;
};

}  // namespace mp
