#include "bindings/call.h"
#include "formats/formats.h"

namespace mp {
namespace {

// Where each matrix of a batch starts. Broadcast dimensions have stride 0.
std::vector<int64_t> batch_offsets(const Tensor& tensor) {
  std::vector<int64_t> offsets = {0};
  for (int dim = 0; dim + 2 < tensor.dims; ++dim) {
    std::vector<int64_t> longer;
    longer.reserve(offsets.size() * tensor.size(dim));
    for (const int64_t outer : offsets) {
      for (int64_t i = 0; i < tensor.size(dim); ++i)
        longer.push_back(outer + i * tensor.stride(dim));
    }
    offsets = std::move(longer);
  }
  return offsets;
}

MatrixSource source_of(const Operand& operand, int row_dim, int k_dim,
                       const std::vector<int64_t>& offsets) {
  const Tensor& tensor = operand.tensor;
  const auto is_adjacent = [&](int dim) {
    return tensor.stride(dim) == 1 || tensor.size(dim) <= 1;
  };
  if (is_adjacent(k_dim)) return {operand.values, tensor.stride(row_dim), 1, offsets.data()};
  tensor.require(is_adjacent(row_dim) || tensor.count == 0,
                 "have a last or second last stride of 1");
  return {operand.values, 1, tensor.stride(k_dim), offsets.data()};
}

// output = scale * a @ b + bias, where all three have the same batch dimensions.
void matmul(const Operand::Fields& a_fields, const Operand::Fields& b_fields,
            py::handle bias_object, py::handle output_object, double scale, bool exact,
            int threads) {
  const Operand a(a_fields, "input");
  const Operand b(b_fields, "other");
  const Tensor output(output_object, "output");
  bool matches = a.tensor.dims == output.dims && b.tensor.dims == output.dims &&
                 a.tensor.size(-2) == output.size(-2) && b.tensor.size(-1) == output.size(-1) &&
                 a.tensor.size(-1) == b.tensor.size(-2) && !is_fp8(output.type);
  for (int dim = 0; matches && dim + 2 < output.dims; ++dim) {
    matches = a.tensor.size(dim) == output.size(dim) && b.tensor.size(dim) == output.size(dim);
  }
  output.require(matches && output.is_contiguous(), "be contiguous and match the operands");
  const Array outputs = output.result();
  if (outputs.count == 0) return;
  const int64_t m = output.size(-2);
  const int64_t n = output.size(-1);
  const int64_t k = a.tensor.size(-1);
  const std::optional<Array> bias = read_bias(bias_object, n);
  const std::vector<int64_t> a_offsets = batch_offsets(a.tensor);
  const std::vector<int64_t> b_offsets = batch_offsets(b.tensor);
  const MatrixSource left = source_of(a, -2, -1, a_offsets);
  const MatrixSource right = source_of(b, -1, -2, b_offsets);
  const Context context = make_context(threads, exact);

  const ReleaseGil release(a.tensor.count + b.tensor.count + outputs.count);
  Scratch scratch;
  const Output out{outputs.data, outputs.type, scale * a.values.scale * b.values.scale,
                   widen_bias(context, bias, scratch)};
  multiply(context, {left, right, MatrixSink(out, n, m * n), outputs.count / (m * n), m, n, k});
}

}  // namespace

void bind_matmul(py::module_& module) { module.def("matmul", &matmul); }

}  // namespace mp
