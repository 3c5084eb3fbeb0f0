#include "ops/layer.h"

#include "base/formats.h"

namespace mp {

Scales Layer::forward(const Context& context, const LayerNumerics& numerics,
                      const Forward& pass) const {
  Scratch scratch;
  Rounding weight_rounding = numerics.weight;
  weight_rounding.records = weight_rounding.records && pass.input.count > 0;
  Operand input(context, pass.input, numerics.input);
  Operand weight(context, pass.weight, weight_rounding);
  if (pass.copy && pass.copy->type == input.values.format) {
    input.copy_to(pass.copy->data);
  } else if (pass.copy) {
    cast(context, pass.input, *pass.copy);
  }
  if (rereads() && input.may_stage()) input.stage(scratch);
  if (!reads_matrices() && weight.values.amax != nullptr && weight.may_stage())
    weight.stage(scratch);
  multiply_output(
      context, input.values, weight.values,
      {pass.output.data, pass.output.type, 1.0, widen_bias(context, pass.bias, scratch)});
  const bool was_read = reads_matrices() && pass.output.count > 0;
  input.record(was_read);
  weight.record(was_read);
  return {input.values.scale, weight.values.scale};
}

void Layer::backward(const Context& context, const LayerNumerics& numerics,
                     const Backward& pass) const {
  Scratch scratch;
  Operand gradient(context, pass.gradient, numerics.gradient);
  const bool in_bf16 = numerics.bf16_weight_gradient && !is_fp8(pass.input.type);
  const int uses = (pass.input_gradient ? 1 : 0) + (pass.weight_gradient && !in_bf16 ? 1 : 0);
  const ChannelLayout layout = channels();
  if (gradient.may_stage() && uses > (rereads() ? 0 : 1)) {
    gradient.stage(scratch, pass.bias_gradient != nullptr ? &layout : nullptr, pass.bias_gradient);
  } else if (pass.bias_gradient != nullptr) {
    channel_sums(context, pass.gradient, layout, pass.bias_gradient);
  }
  bool was_read = false;
  if (const auto& out = pass.input_gradient) {
    const Operand weight(context, pass.weight, numerics.weight);
    multiply_input_gradient(context, gradient.values, weight.values, {out->data, out->type});
    was_read = out->count > 0;
  }
  if (const auto& out = pass.weight_gradient) {
    Operand input(context, pass.input, in_bf16 ? Rounding{} : numerics.input);
    if (rereads() && input.may_stage()) input.stage(scratch);
    const Values in_16_bits{pass.gradient.data, pass.gradient.type, MP_BF16};
    multiply_weight_gradient(context, in_bf16 ? in_16_bits : gradient.values, input.values,
                             {out->data, out->type});
    was_read = was_read || (!in_bf16 && out->count > 0);
  }
  gradient.record(was_read && reads_matrices());
}

}  // namespace mp
