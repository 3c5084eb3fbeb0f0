#include "layers/operand.h"

#include "formats/formats.h"

namespace mp {

Values round_operand(const Context& context, const Array& tensor, const Rounding& rounding,
                     void* copy) {
  if (is_fp8(tensor.type)) {
    return {tensor.data, tensor.type, tensor.type, rounding.scale.value_or(1.0F)};
  }
  Values values{tensor.data, tensor.type, rounding.format};
  std::optional<float> amax;
  if (is_fp8(rounding.format) && rounding.scale) {
    values.scale = *rounding.scale;
  } else if (is_fp8(rounding.format)) {
    const float past = rounding.history.amax(rounding.rule);
    if (past == 0.0F) amax = finite_amax(context, tensor);
    values.scale = scale_for(amax.value_or(past), rounding.format, rounding.rule);
  }

  const bool records = rounding.records && rounding.history && tensor.count > 0;
  if (copy != nullptr) {
    float* measured = records && !amax ? &amax.emplace() : nullptr;
    cast(context, tensor, {copy, rounding.format, tensor.count}, values.scale, 1.0F, measured);
    values.data = copy;
    values.type = rounding.format;
  }
  if (records) rounding.history.note(amax ? *amax : finite_amax(context, tensor));
  return values;
}

const float* widen_bias(const Context& context, const std::optional<Array>& bias,
                        Scratch& scratch) {
  if (!bias) return nullptr;
  if (bias->type == MP_F32) return static_cast<const float*>(bias->data);
  auto* wide = scratch.take<float>(bias->count);
  cast(context, *bias, {wide, MP_F32, bias->count});
  return wide;
}

}  // namespace mp
