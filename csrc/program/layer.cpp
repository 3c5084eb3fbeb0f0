// The instruction for a Linear or a convolution, with the formula that follows it.
#include <utility>

#include "base/arithmetic.h"
#include "base/threads.h"
#include "gemm/coded_rows.h"
#include "gemm/int4.h"
#include "ops/conv/conv.h"
#include "ops/conv/depthwise.h"
#include "ops/frozen.h"
#include "ops/linear.h"
#include "program/instructions.h"

namespace mp {
namespace {

Array array_of(const View& view) { return {view.data, view.type, view.count()}; }

ConvShape shape_for(const ConvSteps& steps, const View& input, const View& images) {
  const size_t axes = steps.kernel.size();
  expect(input.dims == static_cast<int>(axes) + 2 && images.dims == input.dims &&
             input.is_dense(steps.channels_last) && input.sizes[0] == images.sizes[0] &&
             input.sizes[1] % steps.groups == 0 && images.sizes[1] % steps.groups == 0,
         "a convolution's images must be dense, and match");
  ConvShape shape{input.sizes[0],     input.sizes[1], images.sizes[1], steps.groups, {},
                  steps.channels_last};
  for (size_t i = 0; i < axes; ++i) {
    shape.axes[3 - axes + i] = {input.sizes[i + 2], images.sizes[i + 2], steps.kernel[i],
                                steps.stride[i],    steps.padding[i],    steps.dilation[i]};
  }
  return shape;
}

class LayerInstruction : public Instruction {
 public:
  LayerInstruction(LayerSteps steps, Formula formula)
      : steps_(std::move(steps)), formula_(std::move(formula)) {}

  [[nodiscard]] int64_t code_bytes(const Frame& frame) const override {
    const View& input = frame[steps_.input];
    return steps_.key ? CodedRows::bytes(frame.context.backend, input.sizes[0], input.sizes[1]) : 0;
  }

  [[nodiscard]] const View* weight(const Frame& frame) const override {
    return &frame[steps_.weight];
  }

  void run(Frame& frame) const override {
    const View& input = frame[steps_.input];
    const Pointwise rest = formula_.bind(frame);
    const View& result = rest.result;
    expect(input.is_float() && result.dims == 3 && result.is_dense(),
           "a layer takes floats, and gives dense ones");
    if (result.count() == 0) return;
    expect(input.count() > 0, "a layer's input must not be empty");
    Context context = frame.context;
    context.exact = context.exact || steps_.exact;
    Scratch scratch;
    Output out{result.data, result.type};
    if (steps_.bias) {
      const View& bias = frame[*steps_.bias];
      expect(bias.is_float() && bias.is_dense() && bias.count() == result.sizes[1],
             "a bias must have a float for each channel");
      out.bias = widen_bias(context, array_of(bias), scratch);
    }
    if (!rest.only_stores()) out.epilogue = &rest;
    steps_.conv ? convolve(frame, context, *steps_.conv, rest, out)
                : multiply_rows(frame, context, result, out);
  }

 private:
  [[nodiscard]] Values rounded(const View& view) const {
    expect(view.is_float(), "a weight without scales must be fp32, bf16 or fp16");
    return {view.data, view.type, steps_.format == MP_F32 ? view.type : steps_.format};
  }

  [[nodiscard]] Weight frozen_weight(const Frame& frame, const FrozenSteps& frozen, int64_t rows,
                                     int64_t cols, int64_t groups) const {
    const View& codes = frame[steps_.weight];
    const View& scales = frame[frozen.scales];
    Weight weight{codes.data, codes.type, rows, cols, {}, frozen.is_packed ? groups : 0};
    if (frozen.is_packed && frozen.block_rows != 0) {
      expect(codes.is_dense() && scales.is_dense(), "a 4-bit weight must be dense");
      weight.set_int4(codes.count(), scales.data, scales.type, scales.count(), frozen.block_cols);
      return weight;
    }
    const int64_t count = weight.set_scales(reinterpret_cast<const float*>(scales.data),
                                            frozen.block_rows, frozen.block_cols);
    const bool is_integer = codes.type == MP_I8 && frozen.coding;
    expect(
        size_of(codes.type) == 1 && codes.is_dense() && codes.count() / cols >= rows &&
            codes.count() == (frozen.is_packed ? packed_bytes(groups, rows, cols) : rows * cols) &&
            scales.type == MP_F32 && scales.is_dense() && scales.count() == count &&
            (is_integer ? frozen.block_rows == 0 : !frozen.is_packed),
        "a frozen weight must have the codes and the scales that its layer needs");
    return weight;
  }

  void multiply_rows(Frame& frame, const Context& context, const View& result,
                     const Output& out) const {
    const View& input = frame[steps_.input];
    const int64_t rows = input.sizes[0];
    const int64_t depth = input.sizes[1];
    const int64_t cols = result.sizes[1];
    expect(input.dims == 2 && input.is_dense() && result.sizes[0] == rows && result.sizes[2] == 1,
           "a Linear's input and result must be dense rows");
    if (!steps_.frozen) {
      const View& weight = frame[steps_.weight];
      const bool is_transposed = !weight.is_dense();
      expect(weight.dims == 2 && weight.sizes[0] == cols && weight.sizes[1] == depth &&
                 (!is_transposed || (weight.strides[0] == 1 && weight.strides[1] == cols)),
             "a Linear's weight must be dense, and match");
      return Linear({rows, depth, cols, is_transposed})
          .multiply_output(context, rounded(input), rounded(weight), out);
    }
    const Weight weight = frozen_weight(frame, *steps_.frozen, cols, depth, 1);
    const std::optional<Coding>& coding = steps_.frozen->coding;
    // The threads share the rounding of a few rows, and can then take small tasks.
    constexpr int64_t kFewRows = 256;
    const bool is_few = rows > 1 && rows <= kFewRows && weight.type == MP_I8 &&
                        depth <= MP_INT8_DEPTH && context.threads > 1;
    if (!(steps_.key || is_few) || !coding || (weight.is_int4() && rows <= kInt4InPlaceRows))
      return frozen_linear(context, {array_of(input), rows, coding}, weight, out);
    expect(weight.type == MP_I8 && depth <= MP_INT8_DEPTH,
           "only an integer product can share its codes");
    Scratch scratch;
    const IntegerSource bytes(weight, 1);
    const WidenedSource nibbles(weight.int4);
    multiply(context, {coded_input(frame, *coding, scratch),
                       weight.is_int4() ? static_cast<const Source&>(nibbles) : bytes,
                       MatrixSink(out, cols), 1, rows, cols, depth, &*coding});
  }

  // With a key they lie in the frame, and may be there already.
  CodedRows coded_input(Frame& frame, const Coding& coding, Scratch& scratch) const {
    const Context& context = frame.context;
    const View& input = frame[steps_.input];
    const int64_t rows = input.sizes[0];
    const int64_t depth = input.sizes[1];
    CodedRows codes(context.backend, rows, depth,
                    steps_.key
                        ? frame.codes
                        : scratch.take<char>(CodedRows::bytes(context.backend, rows, depth)));
    if (steps_.key) {
      const std::array<int64_t, 3> wanted{*steps_.key, rows, depth};
      if (std::exchange(frame.coded, wanted) == wanted) return codes;
    }
    const int64_t height = task_rows(context, rows, depth, codes.group);
    parallel_for(ceil_div(rows, height), context.threads, [&](int64_t task) {
      codes.fill({input.data, input.type, input.type}, coding, task * height,
                 min(height, rows - task * height));
    });
    return codes;
  }

  void convolve(const Frame& frame, const Context& context, const ConvSteps& conv,
                const Pointwise& rest, Output out) const {
    const View& input = frame[steps_.input];
    const View& images = frame[conv.images];
    const ConvShape shape = shape_for(conv, input, images);
    const View& result = rest.result;
    expect(images.count() == result.count() && result.sizes[1] == shape.out_channels &&
               (conv.channels_last ? result.sizes[2] == 1 : result.sizes[0] == shape.batch),
           "a convolution's result must match its images");
    // Its tiles may then span several dimensions, so the formula has a pass of its own. It reads
    // the convolution's values in the result's type.
    const bool waits = out.epilogue != nullptr && is_depthwise(shape) && !shape.channels_last;
    if (waits) out.epilogue = nullptr;
    int64_t depth = 0;
    expect(!__builtin_mul_overflow(shape.in_channels / shape.groups, shape.taps(), &depth),
           "a filter is too large");
    if (steps_.frozen) {
      const Weight weight =
          frozen_weight(frame, *steps_.frozen, shape.out_channels, depth, shape.groups);
      frozen_convolution(context, shape, false,
                         {array_of(input), shape.batch, steps_.frozen->coding}, weight, out);
    } else {
      const View& weight = frame[steps_.weight];
      expect(weight.is_dense(conv.channels_last) && weight.count() / depth == shape.out_channels,
             "a convolution's weight must be dense, and match");
      Convolution(shape, false).multiply_output(context, rounded(input), rounded(weight), out);
    }
    if (waits) rest.run(context);
  }

  const LayerSteps steps_;
  const Formula formula_;
};

}  // namespace

InstructionPointer make_layer(LayerSteps steps, Formula formula) {
  check_terms(formula.terms, formula.operands.size(), true);
  expect(steps.format <= MP_F16 && !(steps.conv && steps.key),
         "a layer's settings do not go together");
  if (const auto& frozen = steps.frozen) {
    expect(frozen->block_rows == 0 ||
               (frozen->block_rows > 0 && frozen->block_cols > 0 && !steps.conv),
           "a block's sides must be positive");
  }
  if (const auto& conv = steps.conv) {
    const size_t axes = conv->kernel.size();
    const auto within = [&](const std::vector<int64_t>& values, int64_t least) {
      return values.size() == axes && std::all_of(values.begin(), values.end(), [&](int64_t x) {
               return x >= least && x <= 1 << 20;
             });
    };
    expect(axes >= 1 && axes <= 3 && conv->groups >= 1 && within(conv->kernel, 1) &&
               within(conv->stride, 1) && within(conv->padding, 0) && within(conv->dilation, 1),
           "a convolution must have 1 to 3 axes, with steps of at most 2^20");
  }
  return std::make_shared<LayerInstruction>(std::move(steps), std::move(formula));
}

}  // namespace mp
