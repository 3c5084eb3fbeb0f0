#include "ops/conv/int8.h"

#include <algorithm>
#include <functional>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"
#include "ops/conv/coded_images.h"
#include "ops/conv/direct.h"
#include "ops/conv/image_sink.h"
#include "ops/conv/patches.h"

namespace mp {
namespace {

// Images are rounded and multiplied about this many values at a time, so their codes stay cached.
constexpr int64_t kPassValues = int64_t{4} << 20;

Channels last_channels(const ConvShape& shape) {
  return {shape.in_channels, shape.in_channels / shape.groups, true};
}

// The patches of coded images, whose scales are the factors.
class CodedPatches : public PatchSource {
 public:
  CodedPatches(const Values& codes, const float* scales, const ConvShape& shape, const Walks& walks)
      : PatchSource(codes, last_channels(shape), walks, Rows::kPatches),
        scales_{scales, walks.positions(), 1, 1} {
    factor_depth = last_channels(shape).per_group * shape.taps();
  }

  const float* factors(const Window& window, float* room) const override {
    scales_.down(window.row, 0, window.rows, room);
    return room;
  }

 private:
  const BlockScales scales_;
};

void multiply_patches(const Context& context, const ConvShape& shape, const Source& patches,
                      const Coding& coding, const Weight& weight, const Output& out) {
  const Walks walks = forward_walks(shape);
  const ImageSink images(out, output_channels(shape), walks);
  const TransposingSink planes(images, true);
  multiply(context,
           {patches, IntegerSource(weight, shape.groups),
            shape.channels_last ? static_cast<const Sink&>(images) : planes, shape.groups,
            shape.batch * walks.positions(), weight.rows / shape.groups, weight.cols, &coding});
}

const void* channels_last(const Context& context, const ConvShape& shape, const Array& input,
                          Scratch& scratch) {
  if (shape.channels_last || shape.in_channels == 1) return input.data;
  constexpr int64_t kTaskPositions = 256;
  const int64_t position_bytes = shape.in_channels * size_of(input.type);
  const int64_t plane = input_walks(shape).positions();
  const int64_t pieces = ceil_div(plane, kTaskPositions);
  char* const copy = scratch.take<char>(input.count * size_of(input.type));
  parallel_for(shape.batch * pieces, context.threads, [&](int64_t task) {
    const int64_t image = task / pieces * plane * position_bytes;
    const int64_t first = task % pieces * kTaskPositions;
    const mp_transpose_args args{advance(input.data, image + first * size_of(input.type)),
                                 copy + image + first * position_bytes,
                                 shape.in_channels,
                                 min(kTaskPositions, plane - first),
                                 plane,
                                 shape.in_channels,
                                 size_of(input.type)};
    context.backend.transpose(&args);
  });
  return copy;
}

// Some images of a batch, which follow each other.
struct Images {
  ConvShape shape;
  Array input;
  Output out;

  [[nodiscard]] Images part(int64_t first, int64_t count) const {
    Images part = *this;
    const int64_t values = input.count / shape.batch;
    const int64_t results = output_walks(shape).positions() * shape.out_channels;
    part.shape.batch = count;
    part.input = input.part(first * values, count * values);
    part.out.data = advance(out.data, first * results * size_of(out.type));
    return part;
  }
};

void convolve_images(const Context& context, const Images& all, const Coding& coding,
                     const Weight& weight) {
  Scratch scratch;
  const int64_t count = all.shape.batch;
  const Walks walks = forward_walks(all.shape);
  const IntegerSource filters(weight, all.shape.groups);
  Values codes{nullptr, MP_I8, MP_I8};
  codes.zero_byte = static_cast<uint8_t>(coding.zero);
  Correlation work{0, walks, codes, input_channels(all.shape), filters, output_channels(all.shape)};
  const bool is_direct = prefers_direct(context.backend, work);
  const CodedImages coded(context, all.shape, all.input, coding, is_direct, scratch);
  // Neighbours that are rounded the same way share a product.
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    while (end < count && coded.is_coarse[end] == coded.is_coarse[begin]) ++end;
    const auto [shape, input, out] = all.part(begin, end - begin);
    if (coded.is_coarse[begin]) {
      convolve_patches(context, shape, input, coding, weight, out);
      continue;
    }
    codes.data = coded.codes + begin * (all.input.count / count);
    work.batch = shape.batch;
    work.image_scales = coded.scales + begin;
    if (is_direct) {
      correlate_directly(context, work, out);
    } else {
      multiply_patches(context, shape, CodedPatches(codes, work.image_scales, shape, walks),
                       {Coding::Rule::kImage, 1.0F, coding.zero}, weight, out);
    }
  }
}

}  // namespace

void convolve_patches(const Context& context, const ConvShape& shape, const Array& input,
                      const Coding& coding, const Weight& weight, const Output& out) {
  Scratch scratch;
  const Values images{channels_last(context, shape, input, scratch), input.type, input.type};
  const PatchSource patches(images, last_channels(shape), forward_walks(shape),
                            PatchSource::Rows::kPatches);
  multiply_patches(context, shape, patches, coding, weight, out);
}

bool is_signal(const ConvShape& shape) {
  const int64_t plane = input_walks(shape).positions();
  return plane > 0 && std::any_of(shape.axes.begin(), shape.axes.end(),
                                  [&](const Axis& axis) { return axis.in == plane; });
}

void int8_convolution(const Context& context, const ConvShape& shape, const Array& input,
                      const Coding& coding, const Weight& weight, const Output& out) {
  const Walks walks = forward_walks(shape);
  // With a given scale, a pointwise layer rounds each value once either way.
  const bool is_linear = shape.channels_last && shape.groups == 1 &&
                         std::all_of(walks.begin(), walks.end(), std::mem_fn(&Walk::is_identity));
  const bool by_patch = coding.rule == Coding::Rule::kGiven ? is_linear : is_signal(shape);
  const size_t traced = context.traces != nullptr ? context.traces->size() : 0;
  const Images all{shape, input, out};
  const int64_t pass =
      even_piece(shape.batch, max(1, kPassValues / max(1, input.count / shape.batch)), 1);
  for (int64_t first = 0; first < shape.batch; first += pass) {
    const Images some = all.part(first, min(pass, shape.batch - first));
    by_patch ? convolve_patches(context, some.shape, some.input, coding, weight, some.out)
             : convolve_images(context, some, coding, weight);
  }
  if (context.traces == nullptr) return;
  // One trace for the layer: that of patches, if there are any, which says more.
  std::vector<Trace>& traces = *context.traces;
  const auto weight_of = [](const Trace& trace) {
    return trace.kernel.rfind("correlate", 0) == 0 ? 0 : trace.reason.size();
  };
  const Trace longest = *std::max_element(
      traces.begin() + static_cast<int64_t>(traced), traces.end(),
      [&](const Trace& a, const Trace& b) { return weight_of(a) < weight_of(b); });
  traces.resize(traced);
  traces.push_back(longest);
}

}  // namespace mp
