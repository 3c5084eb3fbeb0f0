#include <cmath>

#include "bindings/call.h"
#include "bindings/conv_shape.h"
#include "formats/formats.h"
#include "int8/conv.h"
#include "int8/linear.h"
#include "int8/weights.h"

namespace mp {
namespace {

Coding read_coding(const Context& context, const Scheme& fields) {
  const auto [activations, scale, zero_point, block_rows, block_cols] = fields;
  const mp_int8_kernel& kernel = *context.backend.gemm_i8;
  if (activations == kPerRow || activations == kDynamic) {
    const bool groups = activations == kDynamic;
    return {kernel, groups ? MP_GROUP_SCALES : MP_ROW_SCALE, 1.0F, Coding::kSigned};
  }
  if (activations != kStatic) throw py::value_error("unknown way to round the input");
  if (!std::isfinite(scale) || scale <= 0.0F) {
    throw py::value_error("the input's scale must be finite and positive in float32");
  }
  if (zero_point < Coding::kSigned || zero_point > 255) {
    throw py::value_error("the input's zero point must be from 0 to 255");
  }
  return {kernel, MP_GIVEN_SCALE, scale, zero_point};
}

// A layer's tensors, checked against each other.
struct LayerTensors {
  LayerTensors(py::handle codes_object, py::handle scales_object, py::handle bias_object)
      : codes(codes_object, "weight", Tensor::Kind::kCodes),
        scales(scales_object, "weight_scale"),
        bias(read_bias(bias_object, codes.size(0))) {
    codes.require(codes.type == MP_I8 && codes.count > 0 && codes.is_contiguous(),
                  "be contiguous int8, and not empty");
    scales.require(scales.type == MP_F32 && scales.count == codes.size(0) && scales.is_contiguous(),
                   "hold one float32 for each output channel");
  }

  Int8Layer layer(const Context& context, int64_t groups, Scratch& scratch) const {
    return {static_cast<const int8_t*>(codes.data),
            static_cast<const float*>(scales.data),
            widen_bias(context, bias, scratch),
            groups,
            scales.count / groups,
            codes.count / scales.count};
  }

  Tensor codes, scales;
  std::optional<Array> bias;
};

py::object integer_linear(py::handle input_object, py::handle codes, py::handle scales,
                          py::handle bias, const Scheme& scheme, py::handle dtype, int threads) {
  const Tensor input(input_object, "input");
  const LayerTensors tensors(codes, scales, bias);
  input.require(tensors.codes.dims == 2 && input.size(-1) == tensors.codes.size(1),
                "match the weight");
  input.require(!is_fp8(input.type) && input.is_contiguous(), "be contiguous, and not fp8");
  const mp_dtype type = parse_dtype(dtype, "output");
  if (is_fp8(type)) throw py::type_error("output must not be fp8");
  const Context context = make_context(threads);
  const Coding coding = read_coding(context, scheme);
  const NewTensor output(input_object, input.sizes_ending_in(tensors.codes.size(0)), type);
  if (input.count > 0) {
    const ReleaseGil release(input.count + tensors.codes.count);
    Scratch scratch;
    const Int8Layer layer = tensors.layer(context, 1, scratch);
    int8_linear(context, {input.data, input.type, input.count / layer.depth}, coding, layer,
                {output.array.data, type, 0});
  }
  return output.object;
}

void integer_convolution(py::handle input_object, py::handle codes, py::handle scales,
                         py::handle bias, const Scheme& scheme, py::handle result_object,
                         const ConvOptions& options, int threads) {
  const Tensor input(input_object, "input");
  const LayerTensors tensors(codes, scales, bias);
  const Tensor result(result_object, "result");
  for (const Tensor* tensor : {&input, &result})
    tensor->require(!is_fp8(tensor->type), "not be fp8");
  const ConvShape shape = shape_of(input, tensors.codes, result, options, true);
  const Context context = make_context(threads);
  const Coding coding = read_coding(context, scheme);
  if (result.count == 0) return;
  const Int8Output output{result.result().data, result.type,
                          shape.channels_last ? 0 : output_walks(shape).positions()};
  const ReleaseGil release(input.count + tensors.codes.count + result.count);
  Scratch scratch;
  int8_convolution(context, shape, input.data, input.type, coding,
                   tensors.layer(context, shape.groups, scratch), output);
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
  int8_linear(
      context, {rows.data, MP_I8, rows.size(0)},
      {*context.backend.gemm_i8, MP_GIVEN_SCALE, 1.0F, Coding::kSigned},
      {static_cast<const int8_t*>(columns.data), nullptr, nullptr, 1, sums.size(1), rows.size(1)},
      {sums.data, MP_F32, 0});
}

void round_to_int8(py::handle weight_object, py::handle codes, py::handle scales, int threads) {
  const Tensor weight(weight_object, "weight");
  const LayerTensors result(codes, scales, py::none());
  weight.require(!is_fp8(weight.type) && weight.count == result.codes.count,
                 "be a float tensor of the codes' size");
  const Array values = weight.contiguous();
  const Context context = make_context(threads);
  const ReleaseGil release(weight.count);
  round_weights(context, values, result.scales.count, static_cast<int8_t*>(result.codes.data),
                static_cast<float*>(result.scales.data));
}

}  // namespace

void bind_int8(py::module_& module) {
  module.def("round_to_int8", &round_to_int8);
  module.def("int8_linear", &integer_linear);
  module.def("int8_convolution", &integer_convolution);
  module.def("int8_matmul", &integer_matmul);
}

}  // namespace mp
