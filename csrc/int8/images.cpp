#include "int8/images.h"

#include <algorithm>
#include <cmath>

#include "formats/formats.h"
#include "runtime/arithmetic.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

namespace mp {
namespace {

// 64 KB of fp32, which stays in the L2 cache between its transpose, rounding and tally.
constexpr int64_t kTaskValues = 16384;

}  // namespace

CodedImages::CodedImages(const ConvShape& shape, int64_t max_images)
    : channels(shape.in_channels),
      plane(input_walks(shape).positions()),
      plane_stride(round_up(plane, MP_INT8_GROUP)),
      groups_(shape.groups),
      stretches_(ceil_div(plane, kStretch)),
      channels_last_(shape.channels_last),
      codes_(new uint8_t[max_images * channels * plane_stride + 2 * kSlack]),
      scales_(max_images),
      coarse_(max_images) {}

void CodedImages::choose_scales(const Context& context, const void* values, mp_dtype type,
                                int64_t images) {
  const int64_t size = channels * plane;
  const int64_t pieces = ceil_div(size, kTaskValues);
  std::vector<float> amax(images * pieces);
  parallel_for(images * pieces, context.threads, [&](int64_t task) {
    const int64_t first = task % pieces * kTaskValues;
    const mp_convert_args args{advance(values, (task / pieces * size + first) * size_of(type)),
                               nullptr,
                               1,
                               min(kTaskValues, size - first),
                               0,
                               0,
                               type,
                               type,
                               type,
                               1.0F,
                               1.0F,
                               &amax[task]};
    context.backend.convert(&args);
  });
  for (int64_t image = 0; image < images; ++image) {
    const float* first = amax.data() + image * pieces;
    scales_[image] = std::max(*std::max_element(first, first + pieces) / 127.0F, 0x1p-126F);
  }
}

void CodedImages::round(const Context& context, const Coding& coding, const void* values,
                        mp_dtype type, int64_t images) {
  std::fill(scales_.begin(), scales_.end(), coding.scale);
  if (plane == 0) return;
  const bool chooses = coding.rule != MP_GIVEN_SCALE;
  if (chooses) choose_scales(context, values, type, images);

  // A task takes a run of memory where it can, and otherwise a block that it can transpose.
  const int64_t max_cols = channels_last_ ? max(64, kTaskValues / channels) : kTaskValues;
  const int64_t cols = even_piece(plane, max_cols, kStretch);
  const int64_t rows = even_piece(channels, max(1, 2 * kTaskValues / cols), 1);
  const int64_t across = ceil_div(plane, cols);
  const int64_t down = ceil_div(channels, rows);
  const int64_t pieces = across * down;
  std::vector<char> spoilt(images * pieces);
  // Where a piece of the channels meets a group, the sum of their indices is unique.
  const int64_t per_group = channels / groups_;
  const int64_t per_image = chooses ? (down + groups_) * stretches_ : 0;
  std::vector<Tally> tallies(images * per_image);
  parallel_for(images * pieces, context.threads, [&](int64_t task) {
    const int64_t image = task / pieces;
    const int64_t channel = task % pieces / across * rows;
    const int64_t position = task % across * cols;
    const int64_t first =
        channels_last_ ? position * channels + channel : channel * plane + position;
    Scratch scratch;
    mp_round_i8_args args =
        coding.arguments(advance(values, (image * channels * plane + first) * size_of(type)), type);
    args.rule = MP_GIVEN_SCALE;
    args.scale = scales_[image];
    args.dst = codes_.get() + kSlack + (image * channels + channel) * plane_stride + position;
    args.rows = min(rows, channels - channel);
    args.depth = min(cols, plane - position);
    args.src_stride = plane;
    args.dst_stride = plane_stride;
    args.scales = scratch.take<float>(rows);
    if (channels_last_) {
      args.src_stride = cols + 16;
      char* planar = scratch.take<char>(rows * args.src_stride * size_of(type));
      const mp_transpose_args turn{args.src, planar,          args.depth,   args.rows,
                                   channels, args.src_stride, size_of(type)};
      context.backend.transpose(&turn);
      args.src = planar;
    }
    context.backend.round_i8(&args);
    spoilt[task] = static_cast<char>(std::any_of(args.scales, args.scales + args.rows,
                                                 [](float scale) { return std::isnan(scale); }));
    for (int64_t row = 0, count = 0; chooses && row < args.rows; row += count) {
      const int64_t group = (channel + row) / per_group;
      count = min(args.rows - row, (group + 1) * per_group - channel - row);
      Tally* const to = &tallies[image * per_image + (channel / rows + group) * stretches_];
      for (int64_t col = 0; col < args.depth; col += kStretch) {
        const mp_block stretch{advance(args.src, (row * args.src_stride + col) * size_of(type)),
                               count,
                               min(kStretch, args.depth - col),
                               args.src_stride,
                               type,
                               0};
        to[(position + col) / kStretch] =
            tally(stretch, args.dst + row * plane_stride + col, plane_stride);
      }
    }
  });
  for (int64_t task = 0; task < images * pieces; ++task) {
    if (spoilt[task] != 0) scales_[task / pieces] = NAN;
  }
  for (int64_t image = 0; chooses && image < images; ++image) {
    // The codes of values that are not finite differ between backends.
    coarse_[image] = static_cast<char>(!std::isnan(scales_[image]) &&
                                       !is_fine_enough(&tallies[image * per_image], rows));
  }
}

bool CodedImages::is_fine_enough(const Tally* tallies, int64_t piece_channels) const {
  const int64_t per_group = channels / groups_;
  for (int64_t group = 0; group < groups_; ++group) {
    const int64_t first = group * per_group / piece_channels;
    const int64_t end = ceil_div((group + 1) * per_group, piece_channels);
    for (int64_t stretch = 0; stretch < stretches_; ++stretch) {
      Tally total;
      for (int64_t piece = first; piece < end; ++piece) {
        total += tallies[(piece + group) * stretches_ + stretch];
      }
      if (!total.is_fine_enough()) return false;
    }
  }
  return true;
}

}  // namespace mp
