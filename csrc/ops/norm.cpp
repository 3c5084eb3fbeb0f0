#include "ops/norm.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/threads.h"
#include "gemm/legacy.h"
#include "gemm/sink.h"

namespace mp {
namespace {

constexpr int64_t kNormValues = 2048;  // at a time, so that they stay in the L1 cache
constexpr int64_t kNormTaskValues = 32768;
constexpr int64_t kMaxNormTasks = 128;

// Some rows in fp32, padded with zeros.
class NormRows {
 public:
  NormRows(const Backend& backend, int64_t cols, Scratch& scratch)
      : stride(round_up(cols, 16)),
        height(max(1, kNormValues / stride)),
        values(scratch.take_zeroed<float>(height * stride)),
        backend_(backend),
        cols_(cols) {}

  void read(const Array& from, int64_t first, int64_t count, float scale = 1.0F) const {
    const mp_convert_args args{from.part(first * cols_, 0).data,
                               values,
                               count,
                               cols_,
                               cols_,
                               stride,
                               from.type,
                               MP_F32,
                               MP_F32,
                               1.0F,
                               scale,
                               nullptr};
    backend_.convert(&args);
  }

  void write(const Array& to, int64_t first, int64_t count, float scale = 1.0F) const {
    const mp_convert_args args{values,    to.part(first * cols_, 0).data,
                               count,     cols_,
                               stride,    cols_,
                               MP_F32,    to.type,
                               to.type,   1.0F,
                               1 / scale, nullptr};
    backend_.convert(&args);
  }

  const int64_t stride, height;
  float* const values;

 private:
  const Backend& backend_;
  const int64_t cols_;
};

// A normalized value is at most the root of the row's length, so fp8 needs no amax.
float scale_of(const Norm& norm) {
  if (!is_fp8(norm.normalized.type)) return 1.0F;
  return std::ldexp(1.0F, std::ilogb(std::sqrt(norm.cols)) - 7);
}

int64_t norm_task_rows(const Norm& norm) {
  return max(ceil_div(kNormTaskValues, norm.cols), ceil_div(norm.rows, kMaxNormTasks));
}

}  // namespace

void Norm::forward(const Context& context, const Array& input, const std::optional<Array>& bias,
                   float epsilon, const Array& result) const {
  const Backend& backend = context.backend;
  Scratch shared;
  const float* const gains = widen_bias(context, weight, shared);
  const float* const shifts = widen_bias(context, bias, shared);
  const int64_t each = norm_task_rows(*this);
  parallel_for(ceil_div(rows, each), context.threads, [&](int64_t task) {
    Scratch scratch;
    const NormRows own(backend, cols, scratch);
    const int64_t end = min(rows, (task + 1) * each);
    for (int64_t row = task * each; row < end; row += own.height) {
      const int64_t count = min(own.height, end - row);
      own.read(input, row, count);
      const mp_normalize_args args{own.values, own.values,      count,
                                   cols,       own.stride,      own.stride,
                                   epsilon,    centres ? 1 : 0, factors + row};
      backend.normalize(&args);
      own.write(normalized, row, count, scale_of(*this));
      mp_sink_args out = sink_into(result.part(row * cols, 0).data, result.type, count, cols, cols);
      out.sums = own.values;
      out.sums_stride = own.stride;
      out.col_scales = gains;
      out.col_bias = shifts;
      run_sink(backend, out);
    }
  });
}

void Norm::backward(const Context& context, const Array& gradient, const Array& input_gradient,
                    float* totals) const {
  const Backend& backend = context.backend;
  const int64_t each = norm_task_rows(*this);
  const int64_t tasks = ceil_div(rows, each);
  const int64_t stride = round_up(cols, 16);
  Scratch shared;
  auto* const gains = shared.take_zeroed<float>(stride);
  weight ? cast(context, *weight, {gains, MP_F32, cols})
         : static_cast<void>(std::fill_n(gains, cols, 1.0F));
  auto* const partial = shared.take_zeroed<float>(2 * tasks * stride);
  parallel_for(tasks, context.threads, [&](int64_t task) {
    Scratch scratch;
    const NormRows moves(backend, cols, scratch);
    const NormRows kept(backend, cols, scratch);
    const int64_t end = min(rows, (task + 1) * each);
    for (int64_t row = task * each; row < end; row += moves.height) {
      const int64_t count = min(moves.height, end - row);
      moves.read(gradient, row, count);
      kept.read(normalized, row, count, scale_of(*this));
      const mp_normalize_gradient_args args{moves.values,
                                            kept.values,
                                            factors + row,
                                            gains,
                                            partial + 2 * task * stride,
                                            partial + (2 * task + 1) * stride,
                                            count,
                                            cols,
                                            stride,
                                            centres ? 1 : 0};
      backend.normalize_gradient(&args);
      moves.write(input_gradient, row, count);
    }
  });
  std::fill_n(totals, 2 * cols, 0.0F);
  for (int64_t line = 0; line < 2 * tasks; ++line) {
    float* const sums = totals + line % 2 * cols;
    std::transform(sums, sums + cols, partial + line * stride, sums, std::plus<>());
  }
}

}  // namespace mp
