#include "layers/linear.h"

#include "bindings/call.h"
#include "formats/formats.h"

namespace mp {
namespace {

// `outputs` is the output or its gradient.
LinearShape shape_of(const Tensor& weight, const Tensor& outputs) {
  weight.require(weight.dims == 2, "have two dimensions");
  outputs.require(outputs.size(-1) == weight.size(0) && !is_fp8(outputs.type), "match the weight");
  int64_t rows = 1;
  for (int dim = 0; dim + 1 < outputs.dims; ++dim) rows *= outputs.size(dim);
  return {rows, weight.size(1), weight.size(0), !weight.is_contiguous()};
}

Array inputs_of(const Tensor& inputs, const LinearShape& shape) {
  inputs.require(inputs.count == shape.rows * shape.in_features, "match the weight and the output");
  return inputs.contiguous();
}

void forward(py::handle input_object, py::handle weight_object, py::handle bias_object,
             py::handle input_scale, py::handle weight_scale, py::handle history,
             const Settings::Fields& fields, py::handle output_object, py::handle copy_object,
             py::handle scales_object, int threads) {
  const Settings settings(fields, history);
  const Tensor weight(weight_object, "weight");
  const Tensor output(output_object, "output");
  const LinearShape shape = shape_of(weight, output);
  const Array inputs = inputs_of(Tensor(input_object, "input"), shape);
  const Array weights = weight.dense();
  const Array outputs = output.contiguous();
  std::optional<Array> bias;
  if (const auto tensor = optional_tensor(bias_object, "bias")) {
    tensor->require(tensor->count == shape.out_features, "have one value for each output feature");
    bias = tensor->contiguous();
  }
  void* copy = nullptr;
  if (const auto tensor = optional_tensor(copy_object, "the input's copy")) {
    tensor->require(tensor->type == settings.forward_format, "have the forward format");
    copy = inputs_of(*tensor, shape).data;
  }
  float* scales = scale_pair(optional_tensor(scales_object, "scales"));
  const Rounding input_rounding =
      settings.rounding(Role::kInput, read_scale(input_scale, "input_scale"));
  Rounding weight_rounding =
      settings.rounding(Role::kWeight, read_scale(weight_scale, "weight_scale"));
  weight_rounding.records = weight_rounding.records && shape.rows > 0;
  const Context context = make_context(threads, settings.exact);

  const ReleaseGil release(inputs.count + weights.count + outputs.count);
  Scratch scratch;
  const Values x = round_operand(context, inputs, input_rounding, copy);
  const Values w = round_operand(context, weights, weight_rounding);
  if (scales != nullptr) {
    scales[0] = x.scale;
    scales[1] = w.scale;
  }
  linear_forward(context, shape, x, w,
                 {outputs.data, outputs.type, 1.0, widen_bias(context, bias, scratch)});
}

void backward(py::handle gradient_object, py::handle input_object, py::handle weight_object,
              py::handle scales_object, py::handle history, const Settings::Fields& fields,
              py::handle input_gradient_object, py::handle weight_gradient_object, int threads) {
  const Settings settings(fields, history);
  const Tensor gradient(gradient_object, "the output's gradient");
  const Tensor weight(weight_object, "weight");
  const LinearShape shape = shape_of(weight, gradient);
  const Array gradients = gradient.contiguous();
  const Array weights = weight.dense();
  const float* scales = scale_pair(optional_tensor(scales_object, "scales"));
  const auto forward_rounding = [&](Role role) {
    Rounding rounding = settings.rounding(role);
    if (scales != nullptr) rounding.scale = scales[static_cast<int>(role)];
    rounding.records = false;
    return rounding;
  };
  const Rounding input_rounding = forward_rounding(Role::kInput);
  const Rounding weight_rounding = forward_rounding(Role::kWeight);
  const Rounding gradient_rounding = settings.rounding(Role::kGradient);
  std::optional<Array> input_gradient;
  if (const auto tensor = optional_tensor(input_gradient_object, "the input's gradient")) {
    tensor->require(!is_fp8(tensor->type), "not be fp8");
    input_gradient = inputs_of(*tensor, shape);
  }
  std::optional<Array> weight_gradient;
  Array inputs{};
  if (const auto tensor = optional_tensor(weight_gradient_object, "the weight's gradient")) {
    tensor->require(tensor->count == weight.count && !is_fp8(tensor->type), "match the weight");
    weight_gradient = tensor->dense();
    inputs = inputs_of(Tensor(input_object, "input"), shape);
  }
  const Context context = make_context(threads, settings.exact);

  const ReleaseGil release(gradients.count + weights.count + shape.rows * shape.in_features);
  const Values g = round_operand(context, gradients, gradient_rounding);
  if (input_gradient) {
    linear_input_gradient(context, shape, g, round_operand(context, weights, weight_rounding),
                          {input_gradient->data, input_gradient->type});
  }
  if (weight_gradient) {
    linear_weight_gradient(context, shape, g, round_operand(context, inputs, input_rounding),
                           {weight_gradient->data, weight_gradient->type});
  }
}

}  // namespace

void bind_linear(py::module_& module) {
  module.def("linear_forward", &forward);
  module.def("linear_backward", &backward);
}

}  // namespace mp
