#include "conv/conv.h"

#include "bindings/call.h"
#include "formats/formats.h"

namespace mp {
namespace {

constexpr int64_t kMostStep = int64_t{1} << 30;

// Stride, padding before the image and dilation for each axis; groups; channels last.
using Steps = std::vector<int64_t>;
using Options = std::tuple<Steps, Steps, Steps, int64_t, bool>;

void require_layout(const Tensor& tensor, int dims, bool channels_last) {
  tensor.require(tensor.dims == dims, "have as many dimensions as the weight");
  int64_t expected = 1;
  for (int i = dims - 1; i >= 0 && tensor.count > 0; --i) {
    const int dim = !channels_last || i == 0 ? i : i == dims - 1 ? 1 : i + 1;
    tensor.require(tensor.size(dim) == 1 || tensor.stride(dim) == expected,
                   "be dense in the convolution's memory format");
    expected *= tensor.size(dim);
  }
}

// The kernels check every index against the sizes, so any sizes of the two images are safe.
ConvShape shape_of(const Tensor& input, const Tensor& weight, const Tensor& output,
                   const Options& options) {
  const auto& [stride, padding, dilation, groups, channels_last] = options;
  const size_t axes = stride.size();
  weight.require(axes >= 1 && axes <= 3 && padding.size() == axes && dilation.size() == axes,
                 "have 1 to 3 axes, each with a stride, a padding and a dilation");
  for (const Tensor* tensor : {&input, &weight, &output}) {
    require_layout(*tensor, static_cast<int>(axes) + 2, channels_last);
  }
  weight.require(groups >= 1 && groups <= kMostStep && weight.size(0) % groups == 0 &&
                     weight.size(0) == output.size(1) && weight.size(1) * groups == input.size(1) &&
                     input.size(0) == output.size(0),
                 "match the images");
  ConvShape shape{input.size(0), input.size(1), output.size(1), groups, {}, channels_last};
  const auto within = [](int64_t value, int64_t least) {
    return value >= least && value <= kMostStep;
  };
  for (size_t i = 0; i < axes; ++i) {
    const int dim = static_cast<int>(i) + 2;
    weight.require(within(stride[i], 1) && within(padding[i], 0) && within(dilation[i], 1) &&
                       within(weight.size(dim), 1),
                   "have a size, stride, padding and dilation of at most 2^30");
    shape.axes[3 - axes + i] = {input.size(dim), output.size(dim), weight.size(dim),
                                stride[i],       padding[i],       dilation[i]};
  }
  return shape;
}

enum class Pass : uint8_t { kForward, kInputGradient, kWeightGradient };

// The operands are in the order that conv/conv.h gives for the pass.
template <Pass Which>
void run(const Operand::Fields& first_fields, const Operand::Fields& second_fields,
         py::handle bias_object, py::handle result_object, const Options& options, bool exact,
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
