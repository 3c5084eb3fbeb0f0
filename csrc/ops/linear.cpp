#include "ops/linear.h"

#include "base/arithmetic.h"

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
    if (factor.rows > 1) return MatrixSource(factor.values, 1, factor.rows);
    Values line = factor.values;  // a single column is read as one line
    if (BlockScales& blocks = line.blocks; blocks.data != nullptr) {
      blocks = {blocks.data, 1, blocks.rows, ceil_div(depth, max(blocks.rows, 1)),
                blocks.are_powers};
    }
    return MatrixSource(line, depth, 1);
  };
  out.scale *= double{a.values.scale} * b.values.scale;
  multiply(context, {source(a), source(b), MatrixSink(out, b.rows), 1, a.rows, b.rows, depth});
}

}  // namespace

void Linear::multiply_output(const Context& context, const Values& input, const Values& weight,
                             Output out) const {
  multiply_dense(context, {input, shape_.rows, false},
                 {weight, shape_.out_features, shape_.weight_is_transposed}, shape_.in_features,
                 out);
}

void Linear::multiply_input_gradient(const Context& context, const Values& gradient,
                                     const Values& weight, Output out) const {
  multiply_dense(context, {gradient, shape_.rows, false},
                 {weight, shape_.in_features, !shape_.weight_is_transposed}, shape_.out_features,
                 out);
}

void Linear::multiply_weight_gradient(const Context& context, const Values& gradient,
                                      const Values& input, Output out) const {
  const Factor outputs{gradient, shape_.out_features, true};
  const Factor inputs{input, shape_.in_features, true};
  if (shape_.weight_is_transposed) {
    multiply_dense(context, inputs, outputs, shape_.rows, out);
  } else {
    multiply_dense(context, outputs, inputs, shape_.rows, out);
  }
}

}  // namespace mp
