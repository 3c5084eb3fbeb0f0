#include "ops/conv/coded_images.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"

namespace mp {
namespace {

// 64 KB of fp32, which stays in the L2 cache between its transpose, rounding and tally.
constexpr int64_t kTaskValues = 16384;
// An image is judged in stretches of this many positions, over the channels of one group.
constexpr int64_t kStretch = 64;

// All counts are integers, so the verdict depends on neither the backend nor the order of the work.
struct Tally {
  int64_t values = 0;  // that are not zero
  int64_t codes = 0;   // that are not zero
  int64_t energy = 0;  // the sum of the codes' squares

  template <class Bits>
  void add(const Bits* from, const int8_t* rounded, int64_t count) {
    constexpr int64_t kRun = 16384;  // whose counts fit narrow lanes
    for (int64_t first = 0; first < count; first += kRun) {
      const int64_t end = min(count, first + kRun);
      Bits nonzero_values = 0;
      uint16_t nonzero_codes = 0;
      int32_t squares = 0;
      // The shift drops the sign.
      for (int64_t i = first; i < end; ++i)
        nonzero_values += static_cast<Bits>(from[i] << 1) != 0 ? 1 : 0;
      for (int64_t i = first; i < end; ++i) {
        const int16_t code = rounded[i];  // NOLINT(bugprone-signed-char-misuse): it is a number
        nonzero_codes += code != 0 ? 1 : 0;
        squares += code * code;
      }
      values += nonzero_values;
      codes += nonzero_codes;
      energy += squares;
    }
  }

  // Quiet moments and regions fail the first test, which holds the rounding error to about 6% of
  // the stretch's norm. Loud channels can supply that norm alone, and then fail the second.
  // ResNet-50 on photographs fails the first in up to 6% of its work, and never the second.
  [[nodiscard]] bool is_fine_enough() const {
    return energy >= values * 5 * 5 && 4 * codes >= 3 * values;
  }
};

template <class Bits>
bool is_fine_enough(const ConvShape& shape, const Bits* values, const int8_t* codes,
                    int64_t positions) {
  const int64_t channels = shape.in_channels;
  const int64_t per_group = channels / shape.groups;
  for (int64_t first = 0; first < positions; first += kStretch) {
    const int64_t count = min(kStretch, positions - first);
    const int64_t runs = shape.groups == 1 ? 1 : count;
    for (int64_t group = 0; group < shape.groups; ++group) {
      Tally tally;
      for (int64_t run = 0; run < runs; ++run) {
        const int64_t at = (first + run) * channels + group * per_group;
        tally.add(values + at, codes + at, count / runs * per_group);
      }
      if (!tally.is_fine_enough()) return false;
    }
  }
  return true;
}

void choose_scales(const Context& context, const Array& values, int64_t images, float* scales) {
  const int64_t size = values.count / images;
  const int64_t pieces = ceil_div(size, kTaskValues);
  std::vector<float> amax(images * pieces);
  parallel_for(images * pieces, context.threads, [&](int64_t task) {
    const int64_t first = task % pieces * kTaskValues;
    char* const from = advance(values.data, (task / pieces * size + first) * size_of(values.type));
    amax[task] =
        finite_amax({context.backend}, {from, values.type, min(kTaskValues, size - first)});
  });
  for (int64_t image = 0; image < images; ++image) {
    const float* first = amax.data() + image * pieces;
    scales[image] = std::max(*std::max_element(first, first + pieces) / 127.0F, 0x1p-126F);
  }
}

}  // namespace

void to_channels_last(const Backend& backend, const ConvShape& shape, const void* image,
                      mp_dtype type, int64_t first, int64_t count, void* to) {
  const mp_transpose_args args{advance(image, first * size_of(type)),
                               to,
                               shape.in_channels,
                               count,
                               input_walks(shape).positions(),
                               shape.in_channels,
                               size_of(type)};
  backend.transpose(&args);
}

CodedImages::CodedImages(const Context& context, const ConvShape& shape, const Array& values,
                         const Coding& coding, Scratch& scratch)
    : codes(scratch.take<uint8_t>(values.count)),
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
  const int64_t bytes = size_of(values.type);
  enum class Verdict : uint8_t { kFine, kCoarse, kNotFinite };
  auto* const verdicts = scratch.take<Verdict>(shape.batch * pieces);
  parallel_for(shape.batch * pieces, context.threads, [&](int64_t task) {
    const int64_t image = task / pieces;
    const int64_t first = task % pieces * length;
    const int64_t positions = min(length, plane - first);
    const int64_t at = (image * plane + first) * channels;
    Scratch own;
    float scale = 0.0F;
    mp_round_i8_args args = Coding{Coding::Rule::kGiven, scales[image], coding.zero}.arguments();
    args.src = advance(values.data, at * bytes);
    args.src_type = values.type;
    args.rows = 1;
    args.depth = positions * channels;
    args.scales = &scale;
    // The padding of a ragged end would spoil the next image.
    const bool is_ragged = args.depth % MP_INT8_GROUP != 0;
    args.dst = is_ragged ? own.take<uint8_t>(args.depth + MP_INT8_GROUP) : codes + at;
    if (!shape.channels_last && channels > 1) {
      char* const turned = own.take<char>(args.depth * bytes);
      to_channels_last(context.backend, shape,
                       advance(values.data, image * plane * channels * bytes), values.type, first,
                       positions, turned);
      args.src = turned;
    }
    context.backend.round_i8(&args);
    if (is_ragged) std::memcpy(codes + at, args.dst, args.depth);
    bool is_fine = true;
    with_unsigned(bytes, [&](auto bits) {
      is_fine = !chooses || is_fine_enough(shape, static_cast<const decltype(bits)*>(args.src),
                                           reinterpret_cast<const int8_t*>(args.dst), positions);
    });
    verdicts[task] = std::isnan(scale) ? Verdict::kNotFinite
                     : is_fine         ? Verdict::kFine
                                       : Verdict::kCoarse;
  });
  for (int64_t image = 0; image < shape.batch; ++image) {
    // The codes of values that are not finite differ between backends, so they are not judged.
    const Verdict worst =
        *std::max_element(verdicts + image * pieces, verdicts + (image + 1) * pieces);
    if (worst == Verdict::kNotFinite) scales[image] = NAN;
    is_coarse[image] = worst == Verdict::kCoarse;
  }
}

}  // namespace mp
