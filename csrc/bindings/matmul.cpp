#include "ops/matmul.h"

#include "base/formats.h"
#include "bindings/call.h"

namespace mp {
namespace {

// `rows` x `cols` matrices, broadcast to the batch of `whole`.
Matrices matrices_of(const Tensor& tensor, int64_t rows, int64_t cols, const Tensor& whole) {
  tensor.require(tensor.dims <= whole.dims && tensor.size(-2) == rows && tensor.size(-1) == cols,
                 "match the other operands");
  Matrices matrices{rows > 1 ? tensor.stride(-2) : 1, cols > 1 ? tensor.stride(-1) : 1, {0}};
  tensor.require(matrices.row_stride == 1 || matrices.col_stride == 1 || tensor.count == 0,
                 "have a last or second last stride of 1");
  for (int dim = -whole.dims; dim < -2; ++dim) {
    const int64_t size = -dim <= tensor.dims ? tensor.size(dim) : 1;
    tensor.require(size == 1 || size == whole.size(dim), "broadcast to the batch");
    if (whole.count == 0) continue;  // Nothing is read, and the batch may be vast.
    const int64_t stride = size == 1 ? 0 : tensor.stride(dim);
    std::vector<int64_t> longer;
    longer.reserve(matrices.offsets.size() * whole.size(dim));
    for (const int64_t outer : matrices.offsets) {
      for (int64_t i = 0; i < whole.size(dim); ++i) longer.push_back(outer + i * stride);
    }
    matrices.offsets = std::move(longer);
  }
  return matrices;
}

// `whole` is the output or its gradient.
Matmul matmul_for(const Tensor& weight, const Tensor& whole) {
  Matmul layer;
  layer.m = whole.size(-2);
  layer.n = whole.size(-1);
  layer.k = weight.size(-2);
  layer.weights = matrices_of(weight, layer.k, layer.n, whole);
  layer.batch = 1;
  for (int dim = 0; dim + 2 < whole.dims; ++dim) {
    whole.require(!__builtin_mul_overflow(layer.batch, whole.size(dim), &layer.batch),
                  "be smaller");
  }
  return layer;
}

Array batch_result(const Tensor& tensor, int64_t batch, int64_t rows, int64_t cols) {
  const double count =
      static_cast<double>(batch) * static_cast<double>(rows) * static_cast<double>(cols);
  tensor.require(static_cast<double>(tensor.count) == count && tensor.is_contiguous(),
                 "be contiguous and match the operands");
  return result_of(tensor);
}

// output = scale * a @ b + bias, with both operands rounded to a 16-bit format. They need not be
// dense.
void plain_matmul(py::handle a_object, py::handle b_object, int format, py::handle bias_object,
                  py::handle output_object, double scale, bool exact, int threads) {
  const Tensor a(a_object, "input");
  const Tensor b(b_object, "other");
  const Tensor output(output_object, "output");
  const mp_dtype rounding = parse_format(format);
  output.require(size_of(rounding) == 2 && !is_fp8(a.type) && !is_fp8(b.type),
                 "come from 16-bit operands");
  Matmul layer = matmul_for(b, output);
  layer.inputs = matrices_of(a, layer.m, layer.k, output);
  const Array result = batch_result(output, layer.batch, layer.m, layer.n);
  const std::optional<Array> bias = read_bias(bias_object, layer.n);
  const Context context = make_context(threads, exact);
  const ReleaseGil release(a.count + b.count + output.count);
  Scratch scratch;
  layer.multiply_output(context, {a.data, a.type, rounding}, {b.data, b.type, rounding},
                        {result.data, result.type, scale, widen_bias(context, bias, scratch)});
}

Scales matmul_forward(py::handle input_object, py::handle weight_object, py::handle input_scale,
                      py::handle weight_scale, py::handle history, const Settings::Fields& fields,
                      py::handle output_object, py::handle copy, int threads) {
  const Settings settings(fields, history);
  const Tensor input(input_object, "input");
  const Tensor weight(weight_object, "other");
  const Tensor output(output_object, "output");
  Matmul layer = matmul_for(weight, output);
  layer.inputs = matrices_of(input, layer.m, layer.k, output);
  const Forward pass{settings.operand(input, input.dense()),
                     settings.operand(weight, weight.dense()), std::nullopt,
                     read_copy(optional_tensor(copy, "copy"), input, settings),
                     batch_result(output, layer.batch, layer.m, layer.n)};
  const LayerNumerics numerics = settings.forward(input_scale, weight_scale);
  const Context context = make_context(threads, settings.exact);
  const ReleaseGil release(input.count + weight.count + output.count);
  return layer.forward(context, numerics, pass);
}

// The gradients have a matrix for each of the batch, also those of an operand that is broadcast.
void matmul_backward(py::handle gradient_object, py::handle input_object, py::handle weight_object,
                     const std::optional<Scales>& scales, py::handle history,
                     const Settings::Fields& fields, py::handle input_gradient,
                     py::handle weight_gradient, int threads) {
  const Settings settings(fields, history);
  const Tensor gradient(gradient_object, "the output's gradient");
  const Tensor weight(weight_object, "other");
  Matmul layer = matmul_for(weight, gradient);
  layer.gradients = matrices_of(gradient, layer.m, layer.n, gradient);
  Backward pass{gradient.dense(), {}, weight.dense(), std::nullopt, std::nullopt, nullptr};
  if (const auto tensor = optional_tensor(input_gradient, "the input's gradient")) {
    pass.input_gradient = batch_result(*tensor, layer.batch, layer.m, layer.k);
  }
  if (const auto tensor = optional_tensor(weight_gradient, "the other's gradient")) {
    pass.weight_gradient = batch_result(*tensor, layer.batch, layer.k, layer.n);
    const Tensor input(input_object, "input");
    layer.inputs = matrices_of(input, layer.m, layer.k, gradient);
    pass.input = input.dense();
  }
  run_backward(layer, settings, scales, pass, gradient_object, std::nullopt, threads);
}

}  // namespace

void bind_matmul(py::module_& module) {
  module.def("matmul", &plain_matmul);
  module.def("matmul_forward", &matmul_forward);
  module.def("matmul_backward", &matmul_backward);
}

}  // namespace mp
