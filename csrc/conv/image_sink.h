// A batch of images as the output of a product.
#pragma once

#include "conv/geometry.h"
#include "gemm/matrix.h"

namespace mp {

// With channels last, rows are positions and columns are a group's channels; otherwise the
// reverse. Positions go to the walks' targets. `output.col_bias` is the bias of each channel.
class ImageSink : public Sink {
 public:
  ImageSink(const Output& output, const Channels& channels, const Walks& walks);

  void store(const mp_backend& backend, const Tile& tile, const float* sums,
             int64_t stride) const override;
  [[nodiscard]] Hint hint(const Tile& tile) const override;
  [[nodiscard]] bool rescales() const override { return factors_.any(); }

 private:
  // The positions from a given one on that lie at equal distances.
  struct Run {
    char* address;
    int64_t length;
  };

  [[nodiscard]] Run locate(int64_t position, int64_t channel) const;
  void store_scattered(const mp_backend& backend, mp_epilogue_args args) const;

  void* const data_;
  const mp_epilogue_args epilogue_;
  const SumScales factors_;
  const Channels channels_;
  const Walks walks_;
  const bool dense_;
  const int64_t plane_, step_;
};

}  // namespace mp
