#include "layers/linear.h"

namespace mp {
namespace {

// A dense matrix with `rows` x `depth` values, or `depth` x `rows` if transposed.
struct Factor {
  const Values& values;
  int64_t rows;
  bool transposed;
};

void multiply_dense(const Context& context, const Factor& a, const Factor& b, int64_t depth,
                    Output out) {
  const auto source = [&](const Factor& factor) {
    if (!factor.transposed) return MatrixSource(factor.values, depth, 1);
    return MatrixSource(factor.values, 1, factor.rows);
  };
  out.scale *= double{a.values.scale} * b.values.scale;
  multiply(context, {source(a), source(b), MatrixSink(out, b.rows), 1, a.rows, b.rows, depth});
}

}  // namespace

void linear_forward(const Context& context, const LinearShape& shape, const Values& input,
                    const Values& weight, Output out) {
  multiply_dense(context, {input, shape.rows, false},
                 {weight, shape.out_features, shape.weight_is_transposed}, shape.in_features, out);
}

void linear_input_gradient(const Context& context, const LinearShape& shape, const Values& gradient,
                           const Values& weight, Output out) {
  multiply_dense(context, {gradient, shape.rows, false},
                 {weight, shape.in_features, !shape.weight_is_transposed}, shape.out_features, out);
}

void linear_weight_gradient(const Context& context, const LinearShape& shape,
                            const Values& gradient, const Values& input, Output out) {
  const Factor outputs{gradient, shape.out_features, true};
  const Factor inputs{input, shape.in_features, true};
  if (shape.weight_is_transposed) {
    multiply_dense(context, inputs, outputs, shape.rows, out);
  } else {
    multiply_dense(context, outputs, inputs, shape.rows, out);
  }
}

}  // namespace mp
