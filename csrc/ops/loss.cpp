#include "ops/loss.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <string>

#include "base/threads.h"
#include "gemm/legacy.h"
#include "gemm/sink.h"

namespace mp {
namespace {

// The order of std::reduce differs between standard libraries.
double sum_by_fours(const float* values, int64_t count) {
  double sum = 0;
  for (; count >= 4; count -= 4, values += 4) {
    sum += (double{values[0]} + values[1]) + (double{values[2]} + values[3]);
  }
  return std::accumulate(values, values + count, sum);
}

}  // namespace

void CrossEntropy::run(const Context& context, float* losses, const float* weights,
                       const std::optional<Array>& gradient) const {
  // A copy, since another thread could change a label after it was checked.
  const std::vector<int64_t> targets(labels, labels + rows);
  for (const int64_t label : targets) {
    if (label != ignored && (label < 0 || label >= classes))
      throw std::out_of_range("Target " + std::to_string(label) + " is out of bounds.");
  }
  const Backend& backend = context.backend;
  const int64_t each = ceil_div(65536, classes);
  const int64_t stride = round_up(classes, 32);
  const float spread = smoothing / static_cast<float>(classes);
  parallel_for(ceil_div(rows, each), context.threads, [&](int64_t task) {
    Scratch scratch;
    auto* const values = scratch.take<float>(stride);
    std::fill(values + classes, values + stride, 0.0F);
    alignas(64) float unused[32] = {};
    for (int64_t row = task * each; row < min(rows, (task + 1) * each); ++row) {
      cast({backend}, logits.part(row * classes, classes), {values, MP_F32, classes});
      const bool counts = targets[row] != ignored;
      const int64_t label = counts ? targets[row] : 0;
      const double chosen = values[label];
      const double all = smoothing != 0.0F ? sum_by_fours(values, classes) : 0.0;
      mp_softmax_row state{nullptr, classes, -INFINITY, 0.0F};
      const mp_softmax_args args{values, unused, &state, 1,    classes, stride,
                                 1,      0,      1.0F,   0.0F, MP_F32};
      backend.softmax(&args);
      const double above_peak = std::log(double{state.total});
      double loss = above_peak + (1.0 - smoothing) * (state.peak - chosen);
      if (smoothing != 0.0F) loss += smoothing * (state.peak - all / static_cast<double>(classes));
      losses[row] = counts ? static_cast<float>(loss) : 0.0F;
      if (!gradient) continue;
      const float weight = !counts ? 0.0F : weights != nullptr ? weights[row] : 1.0F;
      const float shift = -weight * spread;
      values[label] -= (1.0F - smoothing) * state.total;
      mp_sink_args out =
          sink_into(gradient->part(row * classes, classes).data, gradient->type, 1, classes, 0);
      out.sums = values;
      out.scale[1] = weight / state.total;
      out.row_bias = &shift;
      run_sink(backend, out);
    }
  });
}

}  // namespace mp
