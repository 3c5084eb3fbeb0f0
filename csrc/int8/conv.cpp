#include "int8/conv.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "formats/formats.h"
#include "int8/images.h"
#include "int8/linear.h"
#include "int8/patches.h"
#include "runtime/arithmetic.h"
#include "runtime/scratch.h"

namespace mp {
namespace {

using Run = uint8_t __attribute__((vector_size(16)));
constexpr int64_t kMove = sizeof(Run);
// Images are rounded and multiplied about this many values at a time, so their codes stay cached.
constexpr int64_t kPassValues = int64_t{4} << 20;

// Rows `to` onward read `count` codes of a channel, one step apart from `from` on.
struct Segment {
  int64_t to, from, count;
};

// What one tap reads for a run of rows. It is the same for every channel.
struct TapReads {
  const Segment *begin, *end;
  const uint8_t* inside;  // 0xFF for the rows that meet the image, and 0 for the rest
};

// May write up to kMove bytes too many.
void copy_segment(uint8_t* to, const uint8_t* from, int64_t count, int64_t step) {
  if (step == 1) {
    for (int64_t i = 0; i < count; i += kMove) {
      Run codes;
      std::memcpy(&codes, from + i, kMove);
      asm("" : : : "memory");  // or the loop becomes a call of memcpy, which is slow on short runs
      std::memcpy(to + i, &codes, kMove);
    }
  } else if (step == 2) {
    using Pairs = uint16_t __attribute__((vector_size(2 * kMove)));
    for (int64_t i = 0; i < count; i += kMove) {
      Pairs pairs;
      std::memcpy(&pairs, from + 2 * i, sizeof(pairs));
      const Run codes = __builtin_convertvector(pairs, Run);
      std::memcpy(to + i, &codes, kMove);
    }
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i * step];
  }
}

struct RunPair {
  Run low, high;

  // In halves, since GCC would copy the whole through the stack.
  void store(uint8_t* to) const {
    std::memcpy(to, &low, kMove);
    std::memcpy(to + kMove, &high, kMove);
  }
};

// Takes the bytes of `a` and `b` in turn.
RunPair zip(Run a, Run b) {
#ifdef __clang__
#define MP_SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define MP_SHUFFLE(...) __builtin_shuffle(a, b, Run{__VA_ARGS__})
#endif
  return {MP_SHUFFLE(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23),
          MP_SHUFFLE(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)};
#undef MP_SHUFFLE
}

// Four lines of codes, and which of their rows meet the image.
struct FourLines {
  const uint8_t* codes[4];
  const uint8_t* inside[4];
};

// Makes a word for each row. A panel's lanes come in eights, and `places` says where each goes.
template <bool HasZeroPoint>
void interleave(const FourLines lines, uint8_t zero, int64_t eights, const int64_t* places,
                uint8_t* to) {
  for (int64_t eight = 0; eight < eights; eight += 2) {
    Run runs[4];
    for (int64_t line = 0; line < 4; ++line) {
      Run inside;
      std::memcpy(&runs[line], lines.codes[line] + 8 * eight, kMove);
      std::memcpy(&inside, lines.inside[line] + 8 * eight, kMove);
      runs[line] = HasZeroPoint ? ((runs[line] ^ zero) & inside) ^ zero : runs[line] & inside;
    }
    const auto [even_low, even_high] = zip(runs[0], runs[2]);
    const auto [odd_low, odd_high] = zip(runs[1], runs[3]);
    zip(even_low, odd_low).store(to + places[eight]);
    if (eight + 1 < eights) zip(even_high, odd_high).store(to + places[eight + 1]);
  }
}

// Rows are output positions, and K runs over channels and then taps, as in the weights.
class PatchCodes final : public CodeSource {
 public:
  PatchCodes(const CodedImages& images, int64_t first_image, const Walks& walks,
             int64_t group_channels, uint8_t zero)
      : images_(images),
        walks_(walks),
        first_row_(first_image * walks.positions()),
        group_channels_(group_channels),
        zero_(zero) {}

  void pack(int64_t group, int64_t first, int64_t rows, const PackedRows& to) const override {
    Scratch scratch;
    std::vector<PositionRun> runs;
    walks_.for_each_row(first_row_ + first, rows, [&](const PositionRun& run) {
      runs.push_back(run);
      std::fill_n(to.scales + run.index, run.count, images_.scale(run.image));
    });
    const int64_t padded = round_up(round_up(rows, to.lanes), kMove);
    const int64_t taps = walks_.taps();
    // One more tap, which reads nothing, pads K.
    auto* const reads = scratch.take<TapReads>(taps + 1);
    for (int64_t tap = 0; tap < taps; ++tap) reads[tap] = plan(runs, tap, padded, scratch);
    reads[taps] = {nullptr, nullptr, scratch.take_zeroed<uint8_t>(padded)};

    const int64_t stride = padded + kMove;
    auto* const lines = scratch.take_zeroed<uint8_t>(4 * stride);
    const int64_t eights = round_up(rows, to.lanes) / 8;
    auto* const places = scratch.take<int64_t>(eights);
    for (int64_t row = 0; row < 8 * eights; row += 8) {
      places[row / 8] = row / to.lanes * to.panel_bytes + row % to.lanes * 4;
    }
    const int64_t depth = group_channels_ * taps;
    const int64_t step = walks_[2].step;
    const bool may_read_in_place = step == 1 && padded <= CodedImages::kSlack;
    const uint8_t* channel = images_.codes() + group * group_channels_ * images_.plane_stride;
    for (int64_t k = 0, tap = 0; k < round_up(depth, MP_INT8_GROUP); k += 4) {
      FourLines four;
      for (int64_t line = 0; line < 4; ++line) {
        const TapReads& read = reads[k + line < depth ? tap : taps];
        four.inside[line] = read.inside;
        if (may_read_in_place && read.end - read.begin == 1) {
          four.codes[line] = channel + (read.begin->from - read.begin->to);
        } else {
          four.codes[line] = lines + line * stride;
          for (const Segment* part = read.begin; part != read.end; ++part) {
            copy_segment(lines + line * stride + part->to, channel + part->from, part->count, step);
          }
        }
        if (k + line < depth && ++tap == taps) {
          tap = 0;
          channel += images_.plane_stride;
        }
      }
      uint8_t* const words = to.codes + k * to.lanes;
      zero_ != 0 ? interleave<true>(four, zero_, eights, places, words)
                 : interleave<false>(four, 0, eights, places, words);
    }
  }

 private:
  TapReads plan(const std::vector<PositionRun>& runs, int64_t tap, int64_t padded,
                Scratch& scratch) const {
    const auto& [depth, height, width] = walks_.axes();
    auto* const inside = scratch.take_zeroed<uint8_t>(padded);
    auto* const begin = scratch.take<Segment>(static_cast<int64_t>(runs.size()));
    Segment* end = begin;
    const auto source = [](const Walk& walk, int64_t position, int64_t index) {
      return position * walk.step + walk.first + index * walk.spacing;
    };
    for (const PositionRun& run : runs) {
      const int64_t slice = source(depth, run.slice, tap / width.taps / height.taps);
      const int64_t row = source(height, run.row, tap / width.taps % height.taps);
      const int64_t col = source(width, run.col, tap % width.taps);
      if (!depth.reaches(slice) || !height.reaches(row) || col >= width.extent) continue;
      const int64_t skipped = col < 0 ? ceil_div(-col, width.step) : 0;
      const int64_t count = min(run.count, ceil_div(width.extent - col, width.step)) - skipped;
      if (count <= 0) continue;
      const Segment next{run.index + skipped,
                         run.image * images_.channels * images_.plane_stride +
                             (slice * height.extent + row) * width.extent + col +
                             skipped * width.step,
                         count};
      std::memset(inside + next.to, 0xFF, count);
      // Where rows follow each other alike on both sides, one copy serves them, gaps included.
      if (end != begin && next.from - end[-1].from == (next.to - end[-1].to) * width.step) {
        end[-1].count = next.to + count - end[-1].to;
      } else {
        *end++ = next;
      }
    }
    return {begin, end, inside};
  }

  const CodedImages& images_;
  const Walks& walks_;
  const int64_t first_row_, group_channels_;
  const uint8_t zero_;
};

}  // namespace

bool is_signal(const ConvShape& shape) {
  const int64_t plane = input_walks(shape).positions();
  return plane > 0 && std::any_of(shape.axes.begin(), shape.axes.end(),
                                  [&](const Axis& axis) { return axis.in == plane; });
}

void int8_convolution(const Context& context, const ConvShape& shape, const void* input,
                      mp_dtype input_type, const Coding& coding, const Int8Layer& layer,
                      const Int8Output& output) {
  const Walks walks = forward_walks(shape);
  const int64_t positions = walks.positions();
  const bool is_pointwise =
      std::all_of(walks.begin(), walks.end(), [](const Walk& walk) { return walk.is_identity(); });
  if (is_pointwise && shape.channels_last && shape.groups == 1 && coding.rule == MP_GIVEN_SCALE) {
    return int8_linear(context, {input, input_type, shape.batch * positions}, coding, layer,
                       output);
  }

  const int64_t values = shape.in_channels * input_walks(shape).positions();
  const int64_t pass = even_piece(shape.batch, max(1, kPassValues / max(1, values)), 1);
  std::optional<CodedImages> images;
  if (coding.rule == MP_GIVEN_SCALE || !is_signal(shape)) images.emplace(shape, pass);
  const auto by_patch = [&](int64_t image) { return !images || images->is_coarse(image); };
  const auto image_at = [&](int64_t image) {
    return advance(input, image * values * size_of(input_type));
  };
  Coding whole = coding;
  whole.rule = MP_GIVEN_SCALE;
  bool any_by_patch = false;
  for (int64_t first = 0; first < shape.batch; first += pass) {
    const int64_t count = min(pass, shape.batch - first);
    if (images) images->round(context, coding, image_at(first), input_type, count);
    // Neighbours that are rounded the same way share a product.
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && by_patch(end) == by_patch(begin)) ++end;
      ConvShape run = shape;
      run.batch = end - begin;
      Int8Output part = output;
      part.data = advance(output.data,
                          (first + begin) * positions * shape.out_channels * size_of(output.type));
      if (images && !images->is_coarse(begin)) {
        const PatchCodes patches(*images, begin, walks, shape.in_channels / shape.groups,
                                 static_cast<uint8_t>(coding.zero));
        multiply_codes(context, patches, whole, run.batch * positions, layer, part);
      } else {
        multiply_patches(context, run, image_at(first + begin), input_type, coding, layer, part);
        any_by_patch = true;
      }
    }
  }
  trace_int8(context, any_by_patch ? coding : whole, false);
}

}  // namespace mp
