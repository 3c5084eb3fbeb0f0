// A band of an image's rows, for a block of its channels, as the depthwise kernels read it:
// rounded, in fp32, channels last, with its padding in place.
#pragma once

#include "base/scratch.h"
#include "gemm/matrix.h"
#include "ops/conv/geometry.h"

namespace mp {

// Along one axis. It may reach outside the image.
struct Span {
  int64_t first, count;
};

class Band {
 public:
  // Holds up to `slices` x `rows` rows of the image's columns `cols`, each of `lanes` channels.
  Band(const mp_backend& backend, const Values& images, const Channels& channels,
       const Walks& walks, int64_t slices, int64_t rows, Span cols, int64_t lanes,
       Scratch& scratch);

  void load(int64_t image, Span channels, Span slices, Span rows);

  // By the image's own coordinates.
  [[nodiscard]] float* at(int64_t slice, int64_t row, int64_t col) const {
    return values_ + offset(slice - first_slice_, row - first_row_, col - cols_.first);
  }

  [[nodiscard]] int64_t offset(int64_t slices, int64_t rows, int64_t cols) const {
    return ((slices * max_rows_ + rows) * cols_.count + cols) * lanes_;
  }

 private:
  void load_slice(int64_t image, Span channels, int64_t slice, Span rows, float* to) const;

  const mp_backend& backend_;
  const Values& images_;
  const Channels channels_;
  const int64_t depth_, height_, width_;
  const int64_t max_rows_, lanes_;
  const Span cols_;
  int64_t first_slice_ = 0, first_row_ = 0;
  float* const values_;
  float* planes_ = nullptr;  // channels first: the rows before and after they are transposed
  float* pixels_ = nullptr;
};

}  // namespace mp
