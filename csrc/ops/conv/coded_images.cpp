#include "ops/conv/coded_images.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"

namespace mp {
namespace {

constexpr int64_t kTaskValues = 32768;
// An image is judged in stretches of this many positions, over the channels of one group.
constexpr int64_t kStretch = 64;

enum class Verdict : uint8_t { kFine, kCoarse, kNotFinite };

// All counts are integers, so the verdict depends on neither the backend nor the order of the work.
//
// Quiet moments and regions fail the first test, which holds the rounding error to about 6% of the
// stretch's norm. Loud channels can supply that norm alone, and then fail the second. ResNet-50 on
// photographs fails the first in up to 6% of its work, and never the second.
Verdict judge(const mp_code_counts& counts) {
  if (counts.faults != 0) return Verdict::kNotFinite;
  const bool is_fine =
      counts.energy >= counts.values * 5 * 5 && 4 * counts.codes >= 3 * counts.values;
  return is_fine ? Verdict::kFine : Verdict::kCoarse;
}

// `args` are those of a stretch with all its channels.
Verdict round_stretch(const Backend& backend, const mp_round_image_args& args) {
  constexpr int64_t kPiece = MP_IMAGE_VALUES / kStretch;
  const int64_t per_group = args.group_depth;
  const int64_t step = (args.src.transposed != 0 ? args.src.stride : 1) * size_of(args.src.type);
  // A call takes several whole groups, or else a piece of one.
  const int64_t span = max(1, kPiece / per_group) * per_group;
  Verdict worst = Verdict::kFine;
  for (int64_t first = 0; first < args.src.depth; first += span) {
    const int64_t end = min(first + span, args.src.depth);
    mp_code_counts counts[kPiece];
    const int64_t groups = (end - first) / per_group;
    std::fill_n(counts, groups, mp_code_counts{});
    for (int64_t channel = first; channel < end; channel += kPiece) {
      mp_round_image_args piece = args;
      piece.src.data = advance(args.src.data, channel * step);
      piece.src.depth = min(kPiece, end - channel);
      piece.dst += channel;
      piece.counts = counts;
      piece.group_depth = min(per_group, piece.src.depth);
      backend.round_image(&piece);
    }
    for (int64_t group = 0; group < groups; ++group) worst = std::max(worst, judge(counts[group]));
  }
  return worst;
}

// The same for codes that stay in planes: the kernel takes a group's channels for its rows.
Verdict round_planes(const Backend& backend, mp_round_image_args args, int8_t* codes) {
  const mp_block all = args.src;
  const int64_t per_group = min(args.group_depth, MP_IMAGE_VALUES / kStretch);
  args.dst_stride = all.stride;
  args.group_depth = all.rows;
  Verdict worst = Verdict::kFine;
  for (int64_t channel = 0; channel < all.depth; channel += per_group) {
    mp_code_counts counts{};
    args.src = {advance(all.data, channel * all.stride * size_of(all.type)),
                min(per_group, all.depth - channel),
                all.rows,
                all.stride,
                all.type,
                0};
    args.dst = codes + channel * all.stride;
    args.counts = &counts;
    backend.round_image(&args);
    worst = std::max(worst, judge(counts));
  }
  return worst;
}

void choose_scales(const Context& context, const Array& values, int64_t images, float* scales) {
  const int64_t size = values.count / images;
  const int64_t pieces = ceil_div(size, kTaskValues);
  std::vector<float> amax(images * pieces);
  parallel_for(images * pieces, context.threads, [&](int64_t task) {
    const int64_t first = task % pieces * kTaskValues;
    const Array piece = values.part(task / pieces * size + first, min(kTaskValues, size - first));
    amax[task] = finite_amax({context.backend}, piece);
  });
  for (int64_t image = 0; image < images; ++image) {
    const float* first = amax.data() + image * pieces;
    scales[image] = std::max(*std::max_element(first, first + pieces) / 127.0F, 0x1p-126F);
  }
}

}  // namespace

CodedImages::CodedImages(const Context& context, const ConvShape& shape, const Array& values,
                         const Coding& coding, bool keeps_planes, Scratch& scratch)
    : codes(scratch.take<int8_t>(values.count)),
      scales(scratch.take<float>(shape.batch)),
      is_coarse(scratch.take_zeroed<bool>(shape.batch)) {
  std::fill_n(scales, shape.batch, coding.scale);
  if (values.count == 0) return;
  const bool chooses = coding.rule != Coding::Rule::kGiven;
  if (chooses) choose_scales(context, values, shape.batch, scales);

  const int64_t channels = shape.in_channels;
  const int64_t plane = input_walks(shape).positions();
  const int64_t length = even_piece(plane, max(1, kTaskValues / channels), kStretch);
  const int64_t pieces = ceil_div(plane, length);
  const bool is_first = !shape.channels_last && channels > 1 && plane > 1;
  auto* const verdicts = scratch.take_zeroed<Verdict>(shape.batch * pieces);
  parallel_for(shape.batch * pieces, context.threads, [&](int64_t task) {
    const int64_t image = task / pieces;
    const int64_t end = min(plane, (task % pieces + 1) * length);
    for (int64_t first = task % pieces * length; first < end; first += kStretch) {
      const int64_t at = (image * plane + first) * channels;
      const int64_t from = is_first ? image * plane * channels + first : at;
      const mp_block stretch{advance(values.data, from * size_of(values.type)),
                             min(kStretch, end - first),
                             channels,
                             is_first ? plane : channels,
                             values.type,
                             is_first ? 1 : 0};
      const mp_round_image_args args{stretch,
                                     codes + at,
                                     channels,
                                     scales[image],
                                     coding.zero,
                                     nullptr,
                                     chooses ? channels / shape.groups : channels};
      const Verdict verdict = keeps_planes && is_first
                                  ? round_planes(context.backend, args, codes + from)
                                  : round_stretch(context.backend, args);
      verdicts[task] = std::max(verdicts[task], verdict);
    }
  });
  for (int64_t image = 0; image < shape.batch; ++image) {
    // The codes of values that are not finite differ between backends, so they are not judged.
    const Verdict worst =
        *std::max_element(verdicts + image * pieces, verdicts + (image + 1) * pieces);
    if (worst == Verdict::kNotFinite) scales[image] = NAN;
    is_coarse[image] = chooses && worst == Verdict::kCoarse;
  }
}

}  // namespace mp
