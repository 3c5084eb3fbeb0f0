#include "ops/matmul.h"

namespace mp {
namespace {

// One side of a product: `count` rows of each matrix, or as many columns.
struct MatrixLines {
  const Values& values;
  const Matrices& matrices;
  int64_t count;
  bool are_rows;

  [[nodiscard]] MatrixSource source() const {
    const int64_t* const offsets = matrices.offsets.data();
    if (are_rows) return {values, matrices.row_stride, matrices.col_stride, offsets};
    return {values, matrices.col_stride, matrices.row_stride, offsets};
  }
};

void multiply_batch(const Context& context, int64_t batch, const MatrixLines& a,
                    const MatrixLines& b, int64_t depth, Output out) {
  out.scale *= double{a.values.scale} * b.values.scale;
  multiply(context, {a.source(), b.source(), MatrixSink(out, b.count, a.count * b.count), batch,
                     a.count, b.count, depth});
}

}  // namespace

void Matmul::multiply_output(const Context& context, const Values& input, const Values& weight,
                             Output out) const {
  multiply_batch(context, batch, {input, inputs, m, true}, {weight, weights, n, false}, k, out);
}

void Matmul::multiply_input_gradient(const Context& context, const Values& gradient,
                                     const Values& weight, Output out) const {
  multiply_batch(context, batch, {gradient, gradients, m, true}, {weight, weights, k, true}, n,
                 out);
}

void Matmul::multiply_weight_gradient(const Context& context, const Values& gradient,
                                      const Values& input, Output out) const {
  multiply_batch(context, batch, {input, inputs, k, false}, {gradient, gradients, n, false}, m,
                 out);
}

}  // namespace mp
