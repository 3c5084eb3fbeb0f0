#include "layers/widened.h"

#include <algorithm>
#include <cmath>

#include "bindings/call.h"
#include "bindings/conv_shape.h"
#include "formats/formats.h"
#include "runtime/arithmetic.h"

namespace mp {
namespace {

// The product of the sizes from dimension `first` to `end`.
int64_t count_over(const Tensor& tensor, int first, int end) {
  int64_t count = 1;
  for (int dim = first; dim < end; ++dim) count *= tensor.size(dim);
  return count;
}

// The caller checks the layout of the codes.
FrozenWeight weight_of(const Tensor& codes, py::handle scales_object, const Scheme& scheme) {
  const Tensor scales(scales_object, "weight_scale");
  scales.require(scales.type == MP_F32, "be float32");
  const auto* data = static_cast<const float*>(scales.contiguous().data);
  const int64_t rows = codes.size(0);
  const int64_t cols = count_over(codes, 1, codes.dims);
  const int64_t block_rows = std::get<3>(scheme);
  const int64_t block_cols = std::get<4>(scheme);
  if (block_rows == 0 && block_cols == 0) {
    scales.require(scales.count == rows,
                   "hold one value for each index of the weight's dimension 0");
    return {codes.data, codes.type, rows, cols, {data, 1, max(cols, 1), 1}};
  }
  codes.require(
      codes.dims == 2 && block_rows > 0 && block_cols > 0,
      "be a matrix, with blocks whose sides are positive, to have a scale for each block");
  BlockScales blocks{data, min(block_rows, max(rows, 1)), min(block_cols, max(cols, 1))};
  blocks.stride = ceil_div(cols, blocks.cols);
  scales.require(scales.dims == 2 && scales.size(0) == ceil_div(rows, blocks.rows) &&
                     scales.size(1) == blocks.stride,
                 "hold one value for each block of the weight");
  return {codes.data, codes.type, rows, cols, blocks};
}

FrozenWeight matrix_of(py::handle codes_object, py::handle scales_object, const Scheme& scheme) {
  const Tensor codes(codes_object, "weight", Tensor::Kind::kCodes);
  codes.require(codes.dims == 2 && codes.is_contiguous(), "be a contiguous matrix");
  return weight_of(codes, scales_object, scheme);
}

FrozenInput input_of(const Array& values, int64_t samples, const FrozenWeight& weight,
                     const Scheme& scheme) {
  if (is_fp8(values.type)) throw py::type_error("input must not be fp8");
  const int activations = std::get<0>(scheme);
  if (activations < kUnrounded || activations > kStatic)
    throw py::value_error("unknown kind of activations");
  FrozenInput input{values, samples, activations != kUnrounded && is_fp8(weight.type), {}};
  if (!input.rounds || activations != kStatic) return input;
  input.scale = std::get<1>(scheme);
  if (!std::isfinite(*input.scale) || *input.scale <= 0.0F) {
    throw py::value_error("input_scale must be finite and positive");
  }
  return input;
}

NewTensor new_rows(py::handle like, const Tensor& rows, int64_t features, py::handle dtype) {
  const mp_dtype type = parse_dtype(dtype, "output");
  if (is_fp8(type)) throw py::type_error("output must not be fp8");
  return {like, rows.sizes_ending_in(features), type};
}

py::object linear(py::handle input_object, py::handle codes, py::handle scales,
                  py::handle bias_object, const Scheme& scheme, py::handle dtype, bool exact,
                  int threads) {
  const Tensor rows(input_object, "input");
  const FrozenWeight weight = matrix_of(codes, scales, scheme);
  rows.require(rows.size(-1) == weight.cols, "match the weight");
  const FrozenInput input =
      input_of(rows.contiguous(), count_over(rows, 0, rows.dims - 1), weight, scheme);
  const std::optional<Array> bias = read_bias(bias_object, weight.rows);
  const NewTensor output = new_rows(input_object, rows, weight.rows, dtype);
  const Context context = make_context(threads, exact);
  if (output.array.count > 0) {
    const ReleaseGil release(rows.count + weight.rows * weight.cols + output.array.count);
    Scratch scratch;
    widened_linear(context, input, weight,
                   {output.array.data, output.array.type, 1.0, widen_bias(context, bias, scratch)});
  }
  return output.object;
}

py::object linear_gradient(py::handle gradient_object, py::handle codes, py::handle scales,
                           const Scheme& scheme, py::handle dtype, int threads) {
  const Tensor gradient(gradient_object, "the output's gradient");
  const FrozenWeight weight = matrix_of(codes, scales, scheme);
  gradient.require(gradient.size(-1) == weight.rows && !is_fp8(gradient.type), "match the weight");
  const Array values = gradient.contiguous();
  const NewTensor output = new_rows(gradient_object, gradient, weight.cols, dtype);
  const Context context = make_context(threads);
  {
    const ReleaseGil release(values.count + weight.rows * weight.cols + output.array.count);
    widened_linear_gradient(context, values, count_over(gradient, 0, gradient.dims - 1), weight,
                            {output.array.data, output.array.type});
  }
  return output.object;
}

void convolution(py::handle input_object, py::handle codes_object, py::handle scales,
                 py::handle bias_object, const Scheme& scheme, py::handle result_object,
                 bool transposed, const ConvOptions& options, bool exact, int threads) {
  const Tensor images(input_object, "input");
  const Tensor codes(codes_object, "weight", Tensor::Kind::kCodes);
  const Tensor result(result_object, "result");
  result.require(!is_fp8(result.type), "not be fp8");
  const ConvShape shape = transposed ? shape_of(result, codes, images, options)
                                     : shape_of(images, codes, result, options);
  const FrozenWeight weight = weight_of(codes, scales, scheme);
  const FrozenInput input = input_of(images.dense(), shape.batch, weight, scheme);
  const std::optional<Array> bias = read_bias(bias_object, result.size(1));
  if (result.count == 0) return;
  void* const target = result.result().data;
  const Context context = make_context(threads, exact);

  const ReleaseGil release(images.count + codes.count + result.count);
  Scratch scratch;
  widened_convolution(context, shape, transposed, input, weight,
                      {target, result.type, 1.0, widen_bias(context, bias, scratch)});
}

}  // namespace

void bind_widened(py::module_& module) {
  module.def("widened_linear", &linear);
  module.def("widened_linear_gradient", &linear_gradient);
  module.def("widened_convolution", &convolution);
}

}  // namespace mp
