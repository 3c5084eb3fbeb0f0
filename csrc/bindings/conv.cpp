#include "conv/conv.h"

#include "bindings/call.h"
#include "bindings/conv_shape.h"
#include "formats/formats.h"

namespace mp {
namespace {

enum class Pass : uint8_t { kForward, kInputGradient, kWeightGradient };

// The operands are in the order that conv/conv.h gives for the pass.
template <Pass Which>
void run(const Operand::Fields& first_fields, const Operand::Fields& second_fields,
         py::handle bias_object, py::handle result_object, const ConvOptions& options, bool exact,
         int threads) {
  const Operand first(first_fields, Which == Pass::kForward ? "input" : "gradient");
  const Operand second(second_fields, Which == Pass::kWeightGradient ? "input" : "weight");
  const Tensor result(result_object, "result");
  result.require(!is_fp8(result.type), "not be fp8");
  const ConvShape shape =
      Which == Pass::kForward         ? shape_of(first.tensor, second.tensor, result, options)
      : Which == Pass::kInputGradient ? shape_of(result, second.tensor, first.tensor, options)
                                      : shape_of(second.tensor, result, first.tensor, options);
  std::optional<Array> bias;
  if (Which != Pass::kWeightGradient) bias = read_bias(bias_object, result.size(1));
  if (result.count == 0) return;
  void* const target = result.result().data;
  const Context context = make_context(threads, exact);

  const ReleaseGil release(first.tensor.count + second.tensor.count + result.count);
  Scratch scratch;
  constexpr auto kPass = Which == Pass::kForward         ? conv_forward
                         : Which == Pass::kInputGradient ? conv_input_gradient
                                                         : conv_weight_gradient;
  kPass(context, shape, first.values, second.values,
        {target, result.type, 1.0, widen_bias(context, bias, scratch)});
}

}  // namespace

void bind_conv(py::module_& module) {
  module.def("conv_forward", &run<Pass::kForward>);
  module.def("conv_input_gradient", &run<Pass::kInputGradient>);
  module.def("conv_weight_gradient", &run<Pass::kWeightGradient>);
}

}  // namespace mp
