#include "layers/linear.h"

#include "bindings/call.h"
#include "formats/formats.h"

namespace mp {
namespace {

LinearShape shape_of(const Tensor& weight, const Tensor& rows_of) {
  weight.require(weight.dims == 2, "have two dimensions");
  int64_t rows = 1;
  for (int dim = 0; dim + 1 < rows_of.dims; ++dim) rows *= rows_of.size(dim);
  return {rows, weight.size(1), weight.size(0), !weight.is_contiguous()};
}

Array inputs_of(const Tensor& inputs, const LinearShape& shape) {
  inputs.require(inputs.count == shape.rows * shape.in_features, "match the weight and the output");
  return inputs.contiguous();
}

// Returns the output, the rounded input if `copies`, and the scales. It allocates here, and
// refuses all but the usual arguments, so that a small layer spends little time in Python.
py::tuple forward(py::handle input_object, py::handle weight_object, py::handle bias_object,
                  py::handle input_scale, py::handle weight_scale, py::handle history,
                  const Settings::Fields& fields, py::handle dtype, bool copies, int threads) {
  const Settings settings(fields, history);
  const Tensor input(input_object, "input");
  const Tensor weight(weight_object, "weight");
  const LinearShape shape = shape_of(weight, input);
  input.require(input.size(-1) == shape.in_features, "match the weight");
  const Array inputs = settings.operand(input, input.contiguous());
  const Array weights = settings.operand(weight, weight.dense());
  const std::optional<Array> bias = read_bias(bias_object, shape.out_features);
  const Rounding input_rounding =
      settings.rounding(Role::kInput, read_scale(input_scale, "input_scale"));
  Rounding weight_rounding =
      settings.rounding(Role::kWeight, read_scale(weight_scale, "weight_scale"));
  weight_rounding.records = weight_rounding.records && shape.rows > 0;
  const mp_dtype output_type = parse_dtype(dtype, "output");
  if (is_fp8(output_type)) throw py::type_error("output must not be fp8");
  const NewTensor output(input_object, input.sizes_ending_in(shape.out_features), output_type);
  const mp_dtype copy_type = settings.bf16_weight_gradient ? MP_BF16 : settings.forward_format;
  std::optional<NewTensor> copy;
  if (copies) copy.emplace(input_object, input.sizes_ending_in(shape.in_features), copy_type);
  const Context context = make_context(threads, settings.exact);

  Scales scales;
  {
    const ReleaseGil release(inputs.count + weights.count + output.array.count);
    Scratch scratch;
    const bool uses_copy = copy && copy_type == settings.forward_format;
    if (copy && !uses_copy) cast(context, inputs, copy->array);
    const Values x =
        round_operand(context, inputs, input_rounding, uses_copy ? copy->array.data : nullptr);
    const Values w = round_operand(context, weights, weight_rounding);
    linear_forward(context, shape, x, w,
                   {output.array.data, output_type, 1.0, widen_bias(context, bias, scratch)});
    scales = {x.scale, w.scale};
  }
  return py::make_tuple(output.object, copy ? copy->object : py::none(), scales);
}

void backward(py::handle gradient_object, py::handle input_object, py::handle weight_object,
              const std::optional<Scales>& scales, py::handle history,
              const Settings::Fields& fields, py::handle input_gradient_object,
              py::handle weight_gradient_object, int threads) {
  const Settings settings(fields, history);
  const Tensor gradient(gradient_object, "the output's gradient");
  const Tensor weight(weight_object, "weight");
  const LinearShape shape = shape_of(weight, gradient);
  gradient.require(gradient.size(-1) == shape.out_features && !is_fp8(gradient.type),
                   "match the weight");
  const Array gradients = gradient.contiguous();
  const Array weights = weight.dense();
  const Rounding input_rounding = settings.again(Role::kInput, scales);
  const Rounding weight_rounding = settings.again(Role::kWeight, scales);
  const Rounding gradient_rounding = settings.rounding(Role::kGradient);
  std::optional<Array> input_gradient;
  if (const auto tensor = optional_tensor(input_gradient_object, "the input's gradient")) {
    tensor->require(!is_fp8(tensor->type), "not be fp8");
    inputs_of(*tensor, shape);
    input_gradient = tensor->result();
  }
  std::optional<Array> weight_gradient;
  Array inputs{};
  if (const auto tensor = optional_tensor(weight_gradient_object, "the weight's gradient")) {
    tensor->require(tensor->count == weight.count && !is_fp8(tensor->type), "match the weight");
    weight_gradient = tensor->result();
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
    const auto factor = [&](const Array& tensor, const Rounding& rounding) {
      const bool in_bf16 = settings.bf16_weight_gradient && !is_fp8(tensor.type);
      return in_bf16 ? Values{tensor.data, tensor.type, MP_BF16}
                     : round_operand(context, tensor, rounding);
    };
    linear_weight_gradient(
        context, shape, settings.bf16_weight_gradient ? factor(gradients, gradient_rounding) : g,
        factor(inputs, input_rounding), {weight_gradient->data, weight_gradient->type});
  }
}

py::object sum_columns(py::handle object, int threads) {
  const Tensor matrix(object, "input");
  matrix.require(matrix.dims == 2, "have two dimensions");
  const Array values = matrix.contiguous();
  const NewTensor sums(object, {matrix.size(1)}, MP_F32);
  const Context context = make_context(threads);
  {
    const ReleaseGil release(values.count);
    column_sums(context, values, matrix.size(1), static_cast<float*>(sums.array.data));
  }
  return sums.object;
}

}  // namespace

void bind_linear(py::module_& module) {
  module.def("linear_forward", &forward);
  module.def("linear_backward", &backward);
  module.def("column_sums", &sum_columns);
}

}  // namespace mp
