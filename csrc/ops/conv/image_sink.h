// A batch of images as the output of a product.
#pragma once

#include "gemm/sink.h"
#include "ops/conv/geometry.h"

namespace mp {

// With channels last, rows are positions and columns are a group's channels; otherwise the
// reverse. Positions go to the walks' targets.
class ImageSink : public Sink {
 public:
  ImageSink(const Output& output, const Channels& channels, const Walks& walks);

  void store(const Backend& backend, const Tile& tile, const float* sums,
             int64_t stride) const override;
  bool describe(const Tile& tile, mp_sink_args& args) const override;
  [[nodiscard]] mp_hint hint(const Tile& tile) const override;

 private:
  // For the tile's positions from the `first` on, as far as they lie at equal distances.
  [[nodiscard]] mp_sink_args run_from(const Tile& tile, int64_t first) const;
  void store_scattered(const Backend& backend, mp_sink_args args) const;

  const Output output_;
  const mp_sink_args common_;
  const Channels channels_;
  const Walks walks_;
  const bool dense_;
  const int64_t plane_, step_;
};

}  // namespace mp
