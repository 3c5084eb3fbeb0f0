#include "base/formats.h"
#include "bindings/linear_kind.h"

namespace mp {
namespace {

// A Linear of any kind, with the copy that it keeps of its input.
class AnyLinear : public LinearKind {
 public:
  AnyLinear(const Tensor& weight, const Tensor& rows_of, const Variant& variant,
            const Settings& settings)
      : LinearKind(shape_of(weight, rows_of), variant) {
    check_variant(variant, settings, weight, rows_of);
    if (const auto* const blocks = std::get_if<1>(&variant)) {
      rows_of.require(rows_of.dims == 2, "be a float matrix");
      head_rows_ = 4 * ceil_div(shape.rows, blocks->first);
    }
  }

  [[nodiscard]] NewTensor new_copy(py::handle like, const Tensor& input, mp_dtype type) const {
    if (in_int8_ && in_int8_->has_8_bit_copy()) return {like, {in_int8_->copy_bytes()}, MP_E4M3};
    std::vector<int64_t> sizes = input.sizes_ending_in(shape.in_features);
    if (is_fp8(type)) sizes[0] += head_rows_;
    return {like, sizes, type};
  }

  [[nodiscard]] Array inputs(const Tensor& tensor) const {
    const bool has_scales = is_fp8(tensor.type) && (in_blocks_ || in_int8_);
    const int64_t count = has_scales && in_int8_
                              ? in_int8_->copy_bytes()
                              : ((has_scales ? head_rows_ : 0) + shape.rows) * shape.in_features;
    tensor.require(
        tensor.count == count && (!has_scales || !in_int8_ || in_int8_->has_8_bit_copy()),
        "match the weight and the output");
    tensor.require(!has_scales || reinterpret_cast<uintptr_t>(tensor.data) % 4 == 0,
                   "be aligned for its scales");
    return {tensor.contiguous().data, tensor.type, shape.rows * shape.in_features};
  }

 private:
  static LinearShape shape_of(const Tensor& weight, const Tensor& rows_of) {
    weight.require(weight.dims == 2, "have two dimensions");
    return {rows_of.rows(), weight.size(1), weight.size(0), !weight.is_contiguous()};
  }

  int64_t head_rows_ = 0;  // that hold the scales of an fp8 copy
};

// Returns the output, the rounded input if `copies`, and the scales. It allocates here, and
// refuses all but the usual arguments, so that a small layer spends little time in Python.
py::tuple linear_forward(py::handle input_object, py::handle weight_object, py::handle bias_object,
                         py::handle input_scale, py::handle weight_scale, py::handle history,
                         const Settings::Fields& fields, const Variant& variant, py::handle dtype,
                         bool copies, int threads) {
  const Settings settings(fields, history);
  const Tensor input(input_object, "input");
  const Tensor weight(weight_object, "weight");
  const AnyLinear linear(weight, input, variant, settings);
  input.require(input.size(-1) == linear.shape.in_features, "match the weight");
  Forward pass{settings.operand(input, input.contiguous()),
               settings.operand(weight, weight.dense()),
               read_bias(bias_object, linear.shape.out_features),
               std::nullopt,
               {}};
  const LayerNumerics numerics = settings.forward(input_scale, weight_scale);
  const NewTensor output(input_object, input.sizes_ending_in(linear.shape.out_features),
                         parse_output_dtype(dtype));
  pass.output = output.array;
  py::object copy = py::none();
  if (copies) {
    const NewTensor tensor = linear.new_copy(input_object, input, settings.copy_type());
    copy = tensor.object;
    pass.copy = tensor.array;
  }
  const Context context = make_context(threads, settings.exact);
  Scales scales;
  {
    const ReleaseGil release(input.count + weight.count + output.array.count);
    scales = linear.layer().forward(context, numerics, pass);
  }
  return py::make_tuple(output.object, copy, scales);
}

py::object linear_backward(py::handle gradient_object, py::handle input_object,
                           py::handle weight_object, const std::optional<Scales>& scales,
                           py::handle history, const Settings::Fields& fields,
                           const Variant& variant, py::handle input_gradient,
                           py::handle weight_gradient, bool for_bias, int threads) {
  const Settings settings(fields, history);
  const Tensor gradient(gradient_object, "the output's gradient");
  const Tensor weight(weight_object, "weight");
  const AnyLinear linear(weight, gradient, variant, settings);
  gradient.require(gradient.size(-1) == linear.shape.out_features, "match the weight");
  Backward pass{gradient.contiguous(), {}, weight.dense(), std::nullopt, std::nullopt, nullptr};
  if (const auto tensor = optional_tensor(input_gradient, "the input's gradient")) {
    pass.input_gradient = result_of(*tensor);
    static_cast<void>(linear.inputs(*tensor));
  }
  if (const auto tensor = optional_tensor(weight_gradient, "the weight's gradient")) {
    tensor->require(tensor->count == weight.count, "match the weight");
    pass.weight_gradient = result_of(*tensor);
    pass.input = linear.inputs(Tensor(input_object, "input"));
  }
  return run_backward(linear.layer(), settings, scales, pass, gradient_object,
                      for_bias ? linear.shape.out_features : std::optional<int64_t>(), threads);
}

py::object sum_channels(py::handle object, int threads) {
  const Tensor tensor(object, "input");
  tensor.require(tensor.dims == 2 || tensor.dims == 3, "have two or three dimensions");
  const Array values = tensor.contiguous();
  const NewTensor sums(object, {tensor.size(1)}, MP_F32);
  const Context context = make_context(threads);
  {
    const ReleaseGil release(values.count);
    channel_sums(context, values,
                 {tensor.size(0), tensor.size(1), tensor.dims == 3 ? tensor.size(2) : 1},
                 static_cast<float*>(sums.array.data));
  }
  return sums.object;
}

}  // namespace

void bind_linear(py::module_& module) {
  module.def("linear_forward", &linear_forward);
  module.def("linear_backward", &linear_backward);
  module.def("channel_sums", &sum_channels);
}

}  // namespace mp
