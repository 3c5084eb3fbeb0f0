// Convolutions of one to three axes, in both memory formats.
#include <cmath>

#include "base/arithmetic.h"
#include "frozen.h"
#include "ops/conv/conv.h"
#include "ops/conv/int8.h"

namespace mp {
namespace {

Axis draw_axis(Case& test, int64_t longest, bool is_pointwise) {
  Axis axis;
  axis.in = axis.out = test.size(longest);
  if (is_pointwise) return axis;
  axis.kernel = test.pick({1, 2, 3, 3, 3, 5, 7});
  axis.stride = test.pick({1, 1, 1, 2, 2, 3, 5});
  axis.dilation = test.pick({1, 1, 1, 2, 3});
  axis.padding = test.one_in(2) ? axis.kernel / 2 : test.between(0, 6);
  const int64_t reach = axis.dilation * (axis.kernel - 1) + 1 - 2 * axis.padding;
  axis.in = max(axis.in, reach);
  axis.out = (axis.in - reach) / axis.stride + 1;
  // As with uneven padding, or a transposed convolution's output padding.
  if (test.one_in(8)) axis.out = max(1, axis.out + test.pick({-1, 1}));
  return axis;
}

struct Example : ConvShape {
  explicit Example(Case& test) : ConvShape{} {
    do {
      const bool is_depthwise = test.one_in(4);
      const bool is_pointwise = test.one_in(8);
      groups = is_depthwise ? test.size(200) : test.pick({1, 1, 1, 2, 3});
      batch = test.size(test.one_in(4) ? 150 : 4);
      in_channels = groups * (is_depthwise ? 1 : test.size(300));
      out_channels = groups * (is_depthwise ? test.pick({1, 1, 1, 2}) : test.size(300));
      channels_last = test.one_in(2);
      const int64_t count = test.pick({1, 2, 2, 2, 3});
      axes = {};
      for (int64_t i = 3 - count; i < 3; ++i) {
        axes[i] = draw_axis(test, count == 1 ? 5000 : 100, is_pointwise);
      }
    } while (outputs() * filter() > test.work / 2 ||
             inputs() + outputs() + weights() > test.work / 8 ||
             outputs() * taps() < test.work / 10000);
  }

  [[nodiscard]] int64_t plane(int64_t Axis::* size) const {
    return axes[0].*size * axes[1].*size * axes[2].*size;
  }
  [[nodiscard]] int64_t inputs() const { return batch * in_channels * plane(&Axis::in); }
  [[nodiscard]] int64_t outputs() const { return batch * out_channels * plane(&Axis::out); }
  [[nodiscard]] int64_t filter() const { return in_channels / groups * taps(); }
  [[nodiscard]] int64_t weights() const { return out_channels * filter(); }
  // How far apart the channels of a position lie.
  [[nodiscard]] int64_t channel_step(int64_t Axis::* size) const {
    return channels_last ? 1 : plane(size);
  }

  // Where in its plane a tap of an output position reads, or -1 in the padding.
  [[nodiscard]] int64_t source(int64_t position, int64_t tap) const {
    int64_t index = 0;
    int64_t step = 1;
    for (int i = 2; i >= 0; --i) {
      const auto& [in, out, kernel, stride, padding, dilation] = axes[i];
      const int64_t at = position % out * stride + tap % kernel * dilation - padding;
      if (at < 0 || at >= in) return -1;
      index += at * step;
      step *= in;
      position /= out;
      tap /= kernel;
    }
    return index;
  }

  // Calls visit(input, weight, output) with the indices of every term.
  template <class Visit>
  void for_each_term(bool weight_is_last, Visit visit) const {
    const int64_t from = in_channels / groups;
    const int64_t to = out_channels / groups;
    const int64_t x_step = channel_step(&Axis::in);
    const int64_t y_step = channel_step(&Axis::out);
    const int64_t w_step = weight_is_last ? 1 : taps();
    const int64_t positions = plane(&Axis::out);
    for (int64_t i = 0; i < batch * positions * taps(); ++i) {
      const int64_t tap = i % taps();
      const int64_t position = i / taps() % positions;
      const int64_t image = i / taps() / positions;
      const int64_t at = source(position, tap);
      if (at < 0) continue;
      const int64_t x = image * inputs() / batch + at * (channels_last ? in_channels : 1);
      const int64_t y = image * outputs() / batch + position * (channels_last ? out_channels : 1);
      const int64_t w = tap * (weight_is_last ? from : 1);
      const int64_t length = filter();
      for (int64_t out = 0; out < out_channels; ++out) {
        const int64_t first = out / to * from;
        for (int64_t in = 0; in < from; ++in) {
          visit(x + (first + in) * x_step, w + out * length + in * w_step, y + out * y_step);
        }
      }
    }
  }

  [[nodiscard]] Result result(Case& test, bool transposed) const {
    return transposed ? test.result(inputs(), in_channels) : test.result(outputs(), out_channels);
  }

  void check(bool transposed, const Numbers& images, const Numbers& weight, bool weight_is_last,
             Result& result) const {
    for_each_term(weight_is_last, [&](int64_t x, int64_t w, int64_t y) {
      result.expected[transposed ? x : y] += images.real[transposed ? y : x] * weight.real[w];
    });
    result.check(channel_step(transposed ? &Axis::in : &Axis::out));
  }
};

void try_weight_gradient(Case& test, const Example& shape, mp_dtype format) {
  const Numbers gradient = test.operand(format, shape.outputs());
  const Numbers input = test.operand(format, shape.inputs());
  Result result = test.result(shape.weights(), 0);
  Convolution(shape, false)
      .multiply_weight_gradient(test.context, gradient.values, input.values, result.output());
  shape.for_each_term(shape.channels_last, [&](int64_t x, int64_t w, int64_t y) {
    result.expected[w] += input.real[x] * gradient.real[y];
  });
  result.check();
}

}  // namespace

void try_convolution(Case& test) {
  const Example shape(test);
  const mp_dtype format = test.format();
  if (test.one_in(3)) return try_weight_gradient(test, shape, format);
  // With a bias, the input's gradient is a transposed convolution.
  const bool transposed = test.one_in(2);
  const Numbers images = test.operand(format, transposed ? shape.outputs() : shape.inputs());
  const Numbers weight = test.operand(format, shape.weights());
  Result result = shape.result(test, transposed);
  Convolution(shape, transposed)
      .multiply_output(test.context, images.values, weight.values, result.output());
  shape.check(transposed, images, weight, shape.channels_last, result);
}

void try_frozen_convolution(Case& test) {
  const Example shape(test);
  const bool transposed = test.one_in(2);
  const int64_t length = (transposed ? shape.outputs() : shape.inputs()) / shape.batch;
  const WidenedOperands operands(test, shape.batch, length, shape.out_channels, shape.filter(),
                                 false);
  Result result = shape.result(test, transposed);
  frozen_convolution(test.context, shape, transposed, operands.input, operands.weight,
                     result.output());
  shape.check(transposed, operands.samples, operands.codes, shape.channels_last, result);
}

void try_int8_convolution(Case& test) {
  const Example shape(test);
  const bool is_given = test.one_in(3);
  const bool by_patch = !is_given && (is_signal(shape) || test.one_in(2));
  // No dynamic scale of a patch with padding is a power of two.
  const Coding::Rule rule = is_given   ? Coding::Rule::kGiven
                            : by_patch ? Coding::Rule::kPerRow
                                       : Coding::Rule::kDynamic;
  IntegerOperands operands(test, rule, shape.batch, shape.inputs() / shape.batch, shape.groups,
                           shape.out_channels, shape.filter(), 127);
  // Any patch holds -63, 0 and 63 exactly, and an image without small values keeps one scale.
  for (int64_t i = 0; !is_given && i < shape.inputs(); ++i) {
    const double value = operands.input.real[i];
    if (by_patch) operands.input.set(i, value < 0 ? -63 : 63);
    if (std::abs(value) < 16) operands.input.set(i, 0);
  }
  Result result = shape.result(test, false);
  (by_patch && !is_signal(shape) ? convolve_patches : int8_convolution)(
      test.context, shape, operands.input.buffer.array, operands.coding, operands.weight,
      result.output());
  shape.check(false, operands.input, operands.codes, true, result);
}

}  // namespace mp
