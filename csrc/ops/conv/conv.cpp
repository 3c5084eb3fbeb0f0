#include "ops/conv/conv.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"
#include "ops/conv/depthwise.h"
#include "ops/conv/direct.h"
#include "ops/conv/filters.h"
#include "ops/conv/image_sink.h"
#include "ops/conv/indirect.h"
#include "ops/conv/indirect_gradient.h"
#include "ops/conv/patches.h"
#include "ops/conv/scatter.h"

namespace mp {
namespace {

using Rows = PatchSource::Rows;

// Whichever of positions and channels is adjacent in memory becomes the product's columns.
void correlate(const Context& context, const ConvShape& shape, const Walks& walks,
               const Values& images, const Channels& from, const Source& filters, const Output& out,
               const Channels& to) {
  if (walks.positions() == 0) return;
  const Correlation work{shape.batch, walks, images, from, filters, to};
  if (prefers_direct(context.backend, work)) return correlate_directly(context, work, out);
  const PatchSource patches(images, from, walks, Rows::kPositions);
  const ImageSink sink(out, to, walks);
  const int64_t positions = shape.batch * walks.positions();
  const int64_t depth = from.per_group * walks.taps();
  if (shape.channels_last) {
    const Product product{patches, filters, sink, shape.groups, positions, to.per_group, depth};
    if (prefers_indirect(context.backend, work))
      return correlate_indirectly(context, work, out, product);
    multiply(context, product);
  } else {
    multiply(context, {filters, patches, sink, shape.groups, to.per_group, positions, depth});
  }
}

void clear_images(const Context& context, const ConvShape& shape, const Output& out) {
  const int64_t bytes = shape.in_channels * input_walks(shape).positions() * size_of(out.type);
  parallel_for(shape.batch, context.threads,
               [&](int64_t image) { std::memset(advance(out.data, image * bytes), 0, bytes); });
}

void conv_forward(const Context& context, const ConvShape& shape, const Values& input,
                  const Values& weight, Output out) {
  out.scale *= double{input.scale} * weight.scale;
  const Walks walks = forward_walks(shape);
  if (is_depthwise(shape)) return depthwise(context, shape, {walks}, input, weight, out);
  const Channels to = output_channels(shape);
  const int64_t filter_values = input_channels(shape).per_group * shape.taps();
  std::vector<int64_t> group_offsets(shape.groups);
  for (int64_t group = 0; group < shape.groups; ++group) {
    group_offsets[group] = group * to.per_group * filter_values;
  }
  const MatrixSource filters(weight, filter_values, 1, group_offsets.data());
  correlate(context, shape, walks, input, input_channels(shape), filters, out, to);
}

void conv_input_gradient(const Context& context, const ConvShape& shape, const Values& gradient,
                         const Values& weight, Output out) {
  out.scale *= double{gradient.scale} * weight.scale;
  if (prefers_scatter(shape)) return scatter_input_gradient(context, shape, gradient, weight, out);
  const std::vector<Walks> phases = backward_phases(shape);
  if (is_depthwise(shape)) return depthwise(context, shape, phases, gradient, weight, out);
  // Positions that no tap reaches are cheaper to clear with all the rest than one by one.
  const bool clears =
      out.bias == nullptr && std::any_of(phases.begin(), phases.end(),
                                         [](const Walks& phase) { return phase.taps() == 0; });
  if (clears) clear_images(context, shape, out);
  for (const Walks& phase : phases) {
    if (clears && phase.taps() == 0) continue;
    correlate(context, shape, phase, gradient, output_channels(shape),
              FlippedFilters(weight, shape, phase), out, input_channels(shape));
  }
}

void conv_weight_gradient(const Context& context, const ConvShape& shape, const Values& gradient,
                          const Values& input, Output out) {
  out.scale *= double{gradient.scale} * input.scale;
  if (is_depthwise(shape)) return depthwise_weight_gradient(context, shape, gradient, input, out);
  const Walks walks = forward_walks(shape);
  const PatchSource gradients(gradient, output_channels(shape), output_walks(shape),
                              Rows::kEntries);
  const PatchSource patches(input, input_channels(shape), walks, Rows::kEntries);
  const int64_t filters = output_channels(shape).per_group;
  const int64_t filter_values = input_channels(shape).per_group * shape.taps();
  const MatrixSink sink(out, filter_values, filters * filter_values);
  if (indirect_weight_gradient(context, shape, gradient, input, sink)) return;
  multiply(context, {gradients, patches, sink, shape.groups, filters, filter_values,
                     shape.batch * walks.positions()});
}

}  // namespace

void Convolution::multiply_output(const Context& context, const Values& input, const Values& weight,
                                  Output out) const {
  if (channels().outer * channels().channels * channels().inner == 0) return;
  (transposed_ ? conv_input_gradient : conv_forward)(context, shape_, input, weight, out);
}

void Convolution::multiply_input_gradient(const Context& context, const Values& gradient,
                                          const Values& weight, Output out) const {
  Convolution(shape_, !transposed_).multiply_output(context, gradient, weight, out);
}

void Convolution::multiply_weight_gradient(const Context& context, const Values& gradient,
                                           const Values& input, Output out) const {
  if (shape_.in_channels == 0 || shape_.out_channels == 0) return;
  conv_weight_gradient(context, shape_, transposed_ ? input : gradient,
                       transposed_ ? gradient : input, out);
}

ChannelLayout Convolution::channels() const {
  const int64_t count = transposed_ ? shape_.in_channels : shape_.out_channels;
  const int64_t plane = (transposed_ ? input_walks(shape_) : output_walks(shape_)).positions();
  if (shape_.channels_last) return {shape_.batch * plane, count, 1};
  return {shape_.batch, count, plane};
}

bool Convolution::rereads() const { return shape_.taps() > 1 && !is_depthwise(shape_); }

}  // namespace mp
