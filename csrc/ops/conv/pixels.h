// Hands images with channels last to the indirect kernels, a band of rows at a time. Positions
// whose taps meet the same padding form a region, and those taps are left out of its sums.
#pragma once

#include <vector>

#include "base/scratch.h"
#include "gemm/matrix.h"
#include "ops/conv/band.h"
#include "ops/conv/image_sink.h"

namespace mp {

constexpr int64_t kPanelCols = MP_INDIRECT_COLS;

// Whether the walks have two axes, the images fit bf16, and what one line reads is small.
bool suits_pixels(const Walks& walks, const Values& images, const Channels& channels);

// `count` values from the `first` on, rounded and in bf16: in place, or else in scratch memory.
const uint16_t* read_bf16(const Backend& backend, const Values& values, int64_t first,
                          int64_t count, Scratch& scratch);

// Some whole pixels, from the `first` of the batch on.
struct Pixels {
  const uint16_t* values;
  int64_t first, count, channels;
};

// The weights of a block of channels, in a kernel's layout.
struct TapWeights {
  const void* data;
  int64_t panel_bytes, tap_bytes;
  int64_t steps;  // of each tap, or 0 if a tap is a run by itself
  Span channels;
};

class Regions {
 public:
  Regions(const Walks& walks, const Channels& to, const Output& out);

  // `lines` are rows of positions, counted over the whole batch.
  [[nodiscard]] Span pixels_of(Span lines) const;

  // Computes and stores those lines, and fetches the `upcoming` run of memory meanwhile.
  void run(const Backend& backend, void (*kernel)(const mp_indirect_args*), Span lines,
           const Pixels& pixels, const TapWeights& weights, const Bytes& upcoming) const;

 private:
  // Along one axis.
  struct Stretch {
    Span positions, taps;
  };
  static std::vector<Stretch> stretches_of(const Walk& walk);
  int64_t list_runs(Span down, Span across, int64_t pixel_bytes, const TapWeights& weights,
                    mp_run* runs) const;

  const Walk height_, width_;
  const std::vector<Stretch> down_, across_;
  const int64_t channels_;
  const Output out_;
  const ImageSink sink_;
};

// How many lines a band has, given the channels of a pixel and the results of a position.
int64_t band_lines(const Walks& walks, int64_t batch, int64_t inputs, int64_t outputs,
                   int64_t least_bands);

}  // namespace mp
