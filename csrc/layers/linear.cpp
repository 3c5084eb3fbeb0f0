#include "layers/linear.h"

#include <algorithm>

#include "formats/formats.h"
#include "runtime/arithmetic.h"
#include "runtime/scratch.h"
#include "runtime/threads.h"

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

void column_sums(const Context& context, const Array& matrix, int64_t cols, float* sums) {
  // Runs of rows are summed apart, so that a long sum does not swamp its later terms.
  constexpr int64_t kRun = 512;
  const int64_t rows = cols == 0 ? 0 : matrix.count / cols;
  const int threads = matrix.count < 65536 ? 1 : context.threads;
  const int64_t width = even_piece(ceil_div(cols, threads), 2048, 32);
  parallel_for(ceil_div(cols, width), threads, [&](int64_t piece) {
    const int64_t first = piece * width;
    const int64_t count = min(width, cols - first);
    Scratch scratch;
    auto* ones = scratch.take<float>(kRun);
    auto* run = scratch.take<float>(width);
    auto* total = scratch.take_zeroed<double>(width);
    for (int64_t row = 0; row < rows; row += kRun) {
      const int64_t depth = min(kRun, rows - row);
      std::fill(std::fill_n(ones, depth, 1.0F), ones + kRun, 0.0F);
      std::fill_n(run, width, 0.0F);
      const char* start = advance(matrix.data, (row * cols + first) * size_of(matrix.type));
      const mp_few_rows_args args{ones, {start, count, depth, cols, matrix.type, 1}, run, 1, kRun,
                                  width};
      context.backend.few_rows(&args);
      std::transform(total, total + count, run, total, std::plus<>());
    }
    std::copy_n(total, count, sums + first);
  });
}

}  // namespace mp
