// Checks `correlate`.
#include <cinttypes>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {

void check_correlate(Trial& trial, const mp_backend& table) {
  for (const int64_t filters : trial.sizes(14, {3, 5, 6})) {
    const int64_t positions = 16 * (1 + filters % 7);
    const int64_t depth = 1 + filters * 5 % 11;
    const bool transposed = filters % 2 == 0;
    trial.begin(printed("%" PRId64 " filters, %" PRId64 " positions, depth %" PRId64, filters,
                        positions, depth));
    Grid input(trial, MP_F32, depth, positions, 3, Fill::kNan);
    Grid weights(trial, MP_F32, transposed ? depth : filters, transposed ? filters : depth, 1,
                 Fill::kNan);
    const Grid sums(trial, MP_F32, filters, positions, 5, Fill::kMark);
    for (Grid* grid : {&input, &weights}) {
      grid->each([&](int64_t row, int64_t col) {
        grid->set(row, col, static_cast<float>(trial.integer(511)));
      });
    }
    std::vector<int64_t> offsets(depth);
    for (int64_t k = 0; k < depth; ++k) offsets[k] = (depth - 1 - k) * input.stride;
    const mp_correlate_args args{
        input.at<float>(),
        offsets.data(),
        {weights.at(), filters, depth, weights.stride, MP_F32, transposed ? 1 : 0},
        sums.at<float>(),
        positions,
        sums.stride};
    table.correlate(&args);
    sums.each([&](int64_t filter, int64_t position) {
      double sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += (transposed ? weights.get(k, filter) : weights.get(filter, k)) *
               input.get(depth - 1 - k, position);
      }
      trial.expect("sums", filter, position, sums.get(filter, position), sum);
    });
  }
}

}  // namespace mp
