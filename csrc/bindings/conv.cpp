#include "ops/conv/conv.h"

#include "bindings/call.h"
#include "bindings/conv_shape.h"

namespace mp {
namespace {

ConvShape plain_shape(const Tensor& input, const Tensor& weight, const Tensor& output,
                      const ConvOptions& options, bool transposed) {
  return shape_of(transposed ? output : input, weight, transposed ? input : output, options);
}

Scales conv_forward(py::handle input_object, py::handle weight_object, py::handle bias,
                    py::handle input_scale, py::handle weight_scale, py::handle history,
                    const Settings::Fields& fields, const ConvOptions& options, bool transposed,
                    py::handle output_object, py::handle copy, int threads) {
  const Settings settings(fields, history);
  const Tensor input(input_object, "input");
  const Tensor weight(weight_object, "weight");
  const Tensor output(output_object, "result");
  const Convolution layer(plain_shape(input, weight, output, options, transposed), transposed);
  const Forward pass{settings.operand(input, input.dense()),
                     settings.operand(weight, weight.dense()), read_bias(bias, output.size(1)),
                     read_copy(optional_tensor(copy, "copy"), input, settings), result_of(output)};
  const LayerNumerics numerics = settings.forward(input_scale, weight_scale);
  const Context context = make_context(threads, settings.exact);
  const ReleaseGil release(input.count + weight.count + output.count);
  return layer.forward(context, numerics, pass);
}

py::object conv_backward(py::handle gradient_object, py::handle input_object,
                         py::handle weight_object, const std::optional<Scales>& scales,
                         py::handle history, const Settings::Fields& fields,
                         const ConvOptions& options, bool transposed,
                         const std::vector<int64_t>& input_sizes, py::handle input_gradient,
                         py::handle weight_gradient, bool for_bias, int threads) {
  const Settings settings(fields, history);
  const Tensor gradient(gradient_object, "gradient");
  const Tensor weight(weight_object, "weight");
  const Tensor images(input_sizes, std::get<4>(options), "input");
  const Convolution layer(plain_shape(images, weight, gradient, options, transposed), transposed);
  const auto like = [](const Tensor& tensor, const Tensor& model) {
    tensor.require(tensor.is_laid_out_as(model), "match its counterpart in sizes and strides");
    return tensor;
  };
  Backward pass{gradient.dense(), {}, weight.dense(), std::nullopt, std::nullopt, nullptr};
  if (const auto tensor = optional_tensor(input_gradient, "the input's gradient")) {
    pass.input_gradient = result_of(like(*tensor, images));
  }
  if (const auto tensor = optional_tensor(weight_gradient, "the weight's gradient")) {
    pass.weight_gradient = result_of(like(*tensor, weight));
    pass.input = like(Tensor(input_object, "input"), images).dense();
  }
  return run_backward(layer, settings, scales, pass, gradient_object,
                      for_bias ? gradient.size(1) : std::optional<int64_t>(), threads);
}

}  // namespace

void bind_conv(py::module_& module) {
  module.def("conv_forward", &conv_forward);
  module.def("conv_backward", &conv_backward);
}

}  // namespace mp
