#include "ops/block_linear.h"

#include "base/formats.h"

namespace mp {
namespace {

Values decoded(const void* codes, const float* scales, int64_t rows, int64_t cols,
               const Blocks& blocks) {
  return {codes,
          blocks.format,
          MP_BF16,
          1.0F,
          {scales, min(blocks.rows, rows), min(blocks.cols, cols), ceil_div(cols, blocks.cols),
           blocks.power_of_two}};
}

// An fp8 value times a power of two is a bf16 value. Other scales stay apart from their codes.
Values round_in_blocks(const Context& context, const Array& matrix, int64_t cols,
                       const Blocks& blocks, Scratch& scratch) {
  if (blocks.power_of_two || matrix.count == 0) {
    const Array rounded{scratch.take<uint16_t>(matrix.count), MP_BF16, matrix.count};
    cast_blocks(context, matrix, rounded, cols, blocks, nullptr);
    return {rounded.data, MP_BF16, MP_BF16};
  }
  const int64_t rows = matrix.count / cols;
  const Array codes{scratch.take<char>(matrix.count), blocks.format, matrix.count};
  auto* const scales =
      scratch.take<float>(ceil_div(rows, blocks.rows) * ceil_div(cols, blocks.cols));
  cast_blocks(context, matrix, codes, cols, blocks, scales);
  return decoded(codes.data, scales, rows, cols, blocks);
}

}  // namespace

Blocks BlockLinear::blocks(const Rounding& rounding, bool along_rows, bool square) const {
  return {square || !along_rows ? block_ : 1, square || along_rows ? block_ : 1, rounding.format,
          rounding.rule.power_of_two};
}

Values BlockLinear::round_weight(const Context& context, const Array& weight,
                                 const Rounding& rounding, bool along_inputs,
                                 Scratch& scratch) const {
  const bool transposed = shape_.weight_is_transposed;
  return round_in_blocks(context, weight, transposed ? shape_.out_features : shape_.in_features,
                         blocks(rounding, along_inputs != transposed, square_), scratch);
}

Scales BlockLinear::forward(const Context& context, const LayerNumerics& numerics,
                            const Forward& pass) const {
  if (pass.copy && is_fp8(pass.copy->type)) {
    cast_blocks(
        context, pass.input, {advance(pass.copy->data, head()), pass.copy->type, pass.input.count},
        shape_.in_features, blocks(numerics.input, false), static_cast<float*>(pass.copy->data));
  } else if (pass.copy) {
    cast(context, pass.input, *pass.copy);
  }
  Scratch scratch;
  const Values input = round_in_blocks(context, pass.input, shape_.in_features,
                                       blocks(numerics.input, true), scratch);
  const Values weight = round_weight(context, pass.weight, numerics.weight, true, scratch);
  multiply_output(
      context, input, weight,
      {pass.output.data, pass.output.type, 1.0, widen_bias(context, pass.bias, scratch)});
  return {1.0F, 1.0F};
}

void BlockLinear::backward(const Context& context, const LayerNumerics& numerics,
                           const Backward& pass) const {
  const auto round_gradient = [&](bool along_rows, Scratch& scratch) {
    return round_in_blocks(context, pass.gradient, shape_.out_features,
                           blocks(numerics.gradient, along_rows), scratch);
  };
  if (pass.bias_gradient != nullptr)
    channel_sums(context, pass.gradient, channels(), pass.bias_gradient);
  if (const auto& out = pass.input_gradient) {
    Scratch scratch;
    const Values gradient = round_gradient(true, scratch);
    const Values weight = round_weight(context, pass.weight, numerics.weight, false, scratch);
    multiply_input_gradient(context, gradient, weight, {out->data, out->type});
  }
  if (const auto& out = pass.weight_gradient) {
    Scratch scratch;
    Values gradient{pass.gradient.data, pass.gradient.type, MP_BF16};
    Values input{pass.input.data, pass.input.type, MP_BF16};
    const Blocks down = blocks(numerics.input, false);
    if (!numerics.bf16_weight_gradient) gradient = round_gradient(false, scratch);
    if (is_fp8(input.type)) {
      input = decoded(advance(input.data, head()), static_cast<const float*>(input.data),
                      shape_.rows, shape_.in_features, down);
    } else if (!numerics.bf16_weight_gradient) {
      input = round_in_blocks(context, pass.input, shape_.in_features, down, scratch);
    }
    multiply_weight_gradient(context, gradient, input, {out->data, out->type});
  }
}

}  // namespace mp
