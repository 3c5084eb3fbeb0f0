#include "ops/conv/image_sink.h"

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/scratch.h"
#include "gemm/legacy.h"

namespace mp {

ImageSink::ImageSink(const Output& output, const Channels& channels, const Walks& walks)
    : Sink(output.sample_factors != nullptr),
      output_(output),
      common_(output.arguments()),
      channels_(channels),
      walks_(walks),
      dense_(walks.positions() == walks.product(&Walk::target_extent)),
      plane_(walks.product(&Walk::target_extent)),
      step_(dense_ ? 1 : walks[2].target_step) {}

mp_sink_args ImageSink::run_from(const Tile& tile, int64_t first) const {
  const bool last = channels_.last;
  const int64_t channel = tile.batch * channels_.per_group + (last ? tile.col : tile.row);
  const int64_t position = (last ? tile.row : tile.col) + first;
  int64_t length = (last ? tile.rows : tile.cols) - first;
  int64_t offset = position * channels_.count + channel;
  mp_sink_args args = common_;
  if (!dense_ || !last || rescales) {
    const int64_t image = position / walks_.positions();
    int64_t target = position % walks_.positions();
    length = min(length, plane_ - target);
    if (!dense_) {
      const auto& [depth, height, width] = walks_.axes();
      const auto place = [](const Walk& walk, int64_t index) {
        return walk.first_target + index % walk.count * walk.target_step;
      };
      length = min(length, width.count - target % width.count);
      target = (place(depth, target / width.count / height.count) * height.target_extent +
                place(height, target / width.count)) *
                   width.target_extent +
               place(width, target);
    }
    offset = last ? (image * plane_ + target) * channels_.count + channel
                  : (image * channels_.count + channel) * plane_ + target;
    if (rescales) args.scale[1] = output_.sample_factors[image];
  }
  args.dst = advance(output_.data, offset * size_of(output_.type));
  args.rows = last ? length : tile.rows;
  args.cols = last ? tile.cols : length;
  args.dst_stride = last ? step_ * channels_.count : plane_;
  if (output_.bias != nullptr) (last ? args.col_bias : args.row_bias) = output_.bias + channel;
  return args;
}

bool ImageSink::describe(const Tile& tile, mp_sink_args& args) const {
  if (!dense_ || output_.epilogue != nullptr) return false;
  args = run_from(tile, 0);
  return args.rows == tile.rows && args.cols == tile.cols;
}

mp_hint ImageSink::hint(const Tile& tile) const {
  return dense_ ? output_.hint(run_from(tile, 0)) : mp_hint{};
}

void ImageSink::store(const Backend& backend, const Tile& tile, const float* sums,
                      int64_t stride) const {
  const bool last = channels_.last;
  for (int64_t done = 0; done < (last ? tile.rows : tile.cols);) {
    mp_sink_args args = run_from(tile, done);
    args.sums = sums + done * (last ? stride : 1);
    args.sums_stride = stride;
    last || step_ == 1 ? output_.store(backend, args) : store_scattered(backend, args);
    done += last ? args.rows : args.cols;
  }
}

void ImageSink::store_scattered(const Backend& backend, mp_sink_args args) const {
  void* const target = args.dst;
  const int64_t length = args.cols;
  Scratch scratch;
  args.dst_stride = length;
  args.dst = scratch.take<float>(args.rows * length);
  run_sink(backend, args);
  with_unsigned(size_of(args.dst_type), [&](auto value) {
    using Value = decltype(value);
    const int64_t step = step_;
    for (int64_t row = 0; row < args.rows; ++row) {
      const auto* from = static_cast<const Value*>(args.dst) + row * length;
      auto* to = static_cast<Value*>(target) + row * plane_;
      for (int64_t i = 0; i < length; ++i) to[i * step] = from[i];
    }
  });
}

}  // namespace mp
