#include "ops/frozen.h"

#include "base/formats.h"
#include "bindings/conv_shape.h"
#include "bindings/scheme.h"

namespace mp {
namespace {

// `is_integer`: Python has chosen the integer product.
FrozenInput input_of(const Array& values, int64_t samples, const Weight& weight,
                     const Scheme& scheme, bool is_integer) {
  if (is_fp8(values.type)) throw py::type_error("input must not be fp8");
  const std::optional<Coding> coding = coding_of(scheme, weight.type, is_integer);
  if (is_integer ? weight.type != MP_I8 || !coding || block_of(scheme).first != 0 ||
                       weight.rows * weight.cols == 0
                 : weight.packed_groups > 0) {
    throw py::value_error("the weight does not suit this kind of product");
  }
  return {values, samples, coding};
}

py::object linear(py::handle input_object, py::handle codes, py::handle scales,
                  py::handle bias_object, const Scheme& scheme, const PlainSizes& sizes,
                  CheckedWeight* checked, py::handle dtype, bool exact, int threads) {
  const Tensor rows(input_object, "input");
  const BlockSides block = block_of(scheme);
  const Weight weight = checked != nullptr ? checked->get(codes, scales, block, sizes)
                                           : read_matrix(codes, scales, block, sizes);
  rows.require(rows.size(-1) == weight.cols, "match the weight");
  if (is_fp8(rows.type)) throw py::type_error("input must not be fp8");
  const FrozenInput input{rows.contiguous(), rows.rows(), linear_coding(scheme, weight)};
  const std::optional<Array> bias = read_bias(bias_object, weight.rows);
  const NewTensor output(input_object, rows.sizes_ending_in(weight.rows),
                         parse_output_dtype(dtype));
  const Context context = make_context(threads, exact);
  if (output.array.count > 0) {
    const ReleaseGil release(rows.count + weight.rows * weight.cols + output.array.count);
    Scratch scratch;
    frozen_linear(context, input, weight,
                  {output.array.data, output.array.type, 1.0, widen_bias(context, bias, scratch)});
  }
  return output.object;
}

py::object linear_gradient(py::handle gradient_object, py::handle codes, py::handle scales,
                           const BlockSides& block, const PlainSizes& sizes, bool rotates,
                           py::handle dtype, int threads) {
  const Tensor gradient(gradient_object, "the output's gradient");
  const Weight weight = read_matrix(codes, scales, block, sizes);
  gradient.require(gradient.size(-1) == weight.rows && !is_fp8(gradient.type), "match the weight");
  const Array values = gradient.contiguous();
  const NewTensor output(gradient_object, gradient.sizes_ending_in(weight.cols),
                         parse_output_dtype(dtype));
  const Context context = make_context(threads);
  {
    const ReleaseGil release(values.count + weight.rows * weight.cols + output.array.count);
    frozen_linear_gradient(context, values, gradient.rows(), weight, rotates,
                           {output.array.data, output.array.type});
  }
  return output.object;
}

void convolution(py::handle input_object, py::handle codes_object, py::handle scales,
                 py::handle bias_object, const Scheme& scheme, const PlainSizes& sizes,
                 bool is_integer, py::handle result_object, bool transposed,
                 const ConvOptions& options, bool exact, int threads) {
  const Tensor images(input_object, "input");
  const Tensor codes(codes_object, "weight", Tensor::Kind::kCodes);
  const Tensor result(result_object, "result");
  const Tensor filters = sizes.empty() ? codes : Tensor(sizes, true, "weight");
  const ConvShape shape = shape_of(transposed ? result : images, filters,
                                   transposed ? images : result, options, is_integer);
  const Weight weight = read_weight(codes, scales, block_of(scheme), sizes);
  codes.require(
      !(is_integer && transposed) && (sizes.empty() || weight.packed_groups == shape.groups),
      "suit the convolution");
  const FrozenInput input = input_of(images.dense(), shape.batch, weight, scheme, is_integer);
  const std::optional<Array> bias = read_bias(bias_object, result.size(1));
  const Array output = result_of(result);
  if (output.count == 0) return;
  const Context context = make_context(threads, exact);

  const ReleaseGil release(images.count + codes.count + result.count);
  Scratch scratch;
  frozen_convolution(context, shape, transposed, input, weight,
                     {output.data, output.type, 1.0, widen_bias(context, bias, scratch)});
}

// `sums` is a float32 view of the int32 result.
void integer_matmul(py::handle rows_object, py::handle columns_object, py::handle sums_object,
                    int threads) {
  const Tensor rows(rows_object, "input", Tensor::Kind::kCodes);
  const Tensor columns(columns_object, "other", Tensor::Kind::kCodes);
  const Tensor sums(sums_object, "result");
  for (const Tensor* tensor : {&rows, &columns, &sums}) {
    tensor->require(tensor->dims == 2 && tensor->count > 0 && tensor->is_contiguous() &&
                        tensor->type == (tensor == &sums ? MP_F32 : MP_I8),
                    "be a contiguous matrix of the right dtype, and not empty");
  }
  sums.require(rows.size(1) == columns.size(1) && sums.size(0) == rows.size(0) &&
                   sums.size(1) == columns.size(0),
               "match the operands");
  const Context context = make_context(threads);
  const ReleaseGil release(rows.count + columns.count);
  frozen_linear(context,
                {{rows.data, MP_I8, rows.count}, rows.size(0), Coding{Coding::Rule::kGiven}},
                read_codes(columns, {}), {sums.data, MP_I32});
}

}  // namespace

void bind_frozen(py::module_& module) {
  module.def("frozen_linear", &linear);
  module.def("frozen_linear_gradient", &linear_gradient);
  module.def("frozen_convolution", &convolution);
  module.def("int8_matmul", &integer_matmul);
}

}  // namespace mp
