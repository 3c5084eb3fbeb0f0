#include "ops/centred_weight.h"

#include "ops/channel_sums.h"
#include "ops/pointwise.h"

namespace mp {
namespace {

constexpr int64_t kSampleRuns = 4;
constexpr int64_t kSampleDepth = 16;
constexpr int64_t kLeastCentredDepth = 1024;
// Of the mean square. Less is within three standard errors, and may be one outlier's doing.
constexpr float kLeastShare = 0.125F;

}  // namespace

CentredWeight::CentredWeight(const Backend& backend, const MatrixSource& weight, int64_t rows,
                             int64_t depth)
    : Source({MP_F32, MP_F32, weight.transposed}), weight_(weight), depth_(depth) {
  if (depth < kLeastCentredDepth) return;
  centres_.resize(rows);
  Scratch scratch;
  auto* const squares = scratch.take_zeroed<float>(rows);
  char* const staging =
      scratch.take<char>(max(staging_bytes(rows, kSampleDepth), staging_bytes(kSampleDepth, rows)));
  for (int64_t run = 0; run < kSampleRuns; ++run) {
    const Window window{0, 0, rows, depth / kSampleRuns * run, kSampleDepth};
    const mp_block block = weight.read(backend, window, MP_F32, staging);
    for (int64_t k = 0; k < kSampleDepth; ++k) {
      const float* const values =
          static_cast<const float*>(block.data) + k * (transposed ? block.stride : 1);
      for (int64_t row = 0; row < rows; ++row) {
        const float value = values[row * (transposed ? 1 : block.stride)];
        centres_[row] += value / (kSampleRuns * kSampleDepth);
        squares[row] += value * value / (kSampleRuns * kSampleDepth);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    const float share = centres_[row] * centres_[row] / squares[row];
    helps_ = helps_ || share > 0.5F;
    if (!(share > kLeastShare)) centres_[row] = 0.0F;
  }
}

mp_block CentredWeight::read(const mp_backend& backend, const Window& window, mp_dtype /*type*/,
                             void* staging) const {
  const mp_block block = weight_.read(backend, window, MP_F32, staging);
  const int64_t cols = transposed ? window.rows : window.depth;
  const int64_t stride = block.data == staging ? block.stride : staging_stride(cols);
  const mp_pointwise_args args{static_cast<const float*>(block.data),
                               centres_.data() + window.row,
                               static_cast<float*>(staging),
                               transposed ? window.depth : window.rows,
                               cols,
                               block.stride,
                               transposed ? 0 : 1,
                               stride,
                               transposed ? 1 : 0,
                               MP_SUBTRACT};
  backend.pointwise(&args);
  return {staging, window.rows, window.depth, stride, MP_F32, block.transposed};
}

void CentredWeight::complete(const Context& context, const Array& gradient, const float* sums,
                             const Array& result) const {
  const int64_t rows = gradient.count / depth_;
  const auto cols = static_cast<int64_t>(centres_.size());
  Scratch scratch;
  auto* const totals = scratch.take<float>(rows);
  channel_sums(context, gradient, {1, rows, depth_}, totals);
  const std::vector formula{operand(0), operand(1), function(MP_MULTIPLY), operand(2),
                            function(MP_ADD)};
  const Lines target{static_cast<char*>(result.data), result.type, cols, 1};
  const std::array views{lines_of(centres_.data(), 0, 1).view(rows, cols),
                         lines_of(totals, 1, 0).view(rows, cols),
                         lines_of(sums, cols, 1).view(rows, cols), target.view(rows, cols)};
  Pointwise(formula, {views.data(), &views[1], &views[2]}, views[3]).run(context);
}

}  // namespace mp
