#include "conv/image_sink.h"

#include <limits>

#include "formats/formats.h"
#include "runtime/arithmetic.h"
#include "runtime/scratch.h"

namespace mp {

ImageSink::ImageSink(const Output& output, const Channels& channels, const Walks& walks)
    : data_(output.data),
      epilogue_(output.epilogue()),
      factors_(output.factors),
      channels_(channels),
      walks_(walks),
      dense_(walks.positions() == walks.product(&Walk::target_extent)),
      plane_(walks.product(&Walk::target_extent)),
      step_(dense_ ? 1 : walks[2].target_step) {}

ImageSink::Run ImageSink::locate(int64_t position, int64_t channel) const {
  const int64_t bytes = size_of(epilogue_.dst_type);
  if (dense_ && channels_.last) {
    return {advance(data_, (position * channels_.count + channel) * bytes),
            std::numeric_limits<int64_t>::max()};
  }
  const int64_t image = position / walks_.positions();
  int64_t target = position % walks_.positions();
  int64_t length = plane_ - target;
  if (!dense_) {
    const auto& [depth, height, width] = walks_.axes();
    const auto place = [](const Walk& walk, int64_t index) {
      return walk.first_target + index % walk.count * walk.target_step;
    };
    length = width.count - target % width.count;
    target = (place(depth, target / width.count / height.count) * height.target_extent +
              place(height, target / width.count)) *
                 width.target_extent +
             place(width, target);
  }
  const int64_t offset = channels_.last ? (image * plane_ + target) * channels_.count + channel
                                        : (image * channels_.count + channel) * plane_ + target;
  return {advance(data_, offset * bytes), length};
}

void ImageSink::store(const mp_backend& backend, const Tile& tile, const float* sums,
                      int64_t stride) const {
  const bool last = channels_.last;
  const int64_t channel = tile.batch * channels_.per_group + (last ? tile.col : tile.row);
  const float* bias = epilogue_.col_bias == nullptr ? nullptr : epilogue_.col_bias + channel;
  mp_epilogue_args args = epilogue_;
  args.sums = sums;
  args.sums_stride = stride;
  args.rows = tile.rows;
  args.cols = tile.cols;
  args.col_bias = last ? bias : nullptr;
  args.row_bias = last ? nullptr : bias;
  args.dst_stride = last ? step_ * channels_.count : plane_;
  const int64_t first = last ? tile.row : tile.col;
  const int64_t positions = last ? tile.rows : tile.cols;
  Scratch scratch;
  if (rescales()) {
    const float* of_positions = factors_.samples == nullptr
                                    ? nullptr
                                    : repeated(factors_.samples, walks_.positions(), first,
                                               positions, scratch.take<float>(positions));
    const float* of_channels = factors_.channels_from(channel);
    scale_sums(backend, args, last ? of_positions : of_channels, last ? of_channels : of_positions,
               scratch);
    sums = args.sums;
  }
  for (int64_t done = 0; done < positions;) {
    const Run run = locate(first + done, channel);
    const int64_t length = min(run.length, positions - done);
    args.sums = sums + done * (last ? args.sums_stride : 1);
    args.dst = run.address;
    (last ? args.rows : args.cols) = length;
    if (last || step_ == 1) {
      backend.epilogue(&args);
    } else {
      store_scattered(backend, args);
    }
    done += length;
  }
}

void ImageSink::store_scattered(const mp_backend& backend, mp_epilogue_args args) const {
  void* const target = args.dst;
  const int64_t length = args.cols;
  Scratch scratch;
  args.dst_stride = length;
  args.dst = scratch.take<float>(args.rows * length);
  backend.epilogue(&args);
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

Sink::Hint ImageSink::hint(const Tile& tile) const {
  if (!dense_) return {};
  const int64_t bytes = size_of(epilogue_.dst_type);
  const int64_t channel = tile.batch * channels_.per_group;
  if (channels_.last) {
    return {locate(tile.row, channel + tile.col).address, channels_.count * bytes, bytes};
  }
  return {locate(tile.col, channel + tile.row).address, plane_ * bytes, bytes};
}

}  // namespace mp
