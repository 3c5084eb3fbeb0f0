// Checks `dropout`.
#include <cinttypes>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {

void check_dropout(Trial& trial, const mp_backend& table) {
  for (const int64_t count : trial.sizes(70, {45})) {
    trial.begin(printed("%" PRId64 " values", count));
    Grid values(trial, MP_F32, 1, count, 0, Fill::kMark);
    values.each([&](int64_t, int64_t i) { values.set(0, i, static_cast<float>(i + 1)); });
    const mp_dropout_args args{values.at<float>(),           count,    trial.bits(),
                               {trial.bits(), trial.bits()}, 0x600000, 1.5F};
    table.dropout(&args);
    values.each([&](int64_t, int64_t i) {
      uint32_t x = (args.first + static_cast<uint32_t>(i) + args.key[0]) * 0x9E3779B1;
      x = ((x ^ x >> 15) + args.key[1]) * 0x85EBCA6B;
      x = (x ^ x >> 13) * 0xC2B2AE35;
      trial.expect("values", 0, i, values.get(0, i),
                   x >> 8 < args.threshold ? 0 : 1.5 * static_cast<double>(i + 1));
    });
  }
}

}  // namespace mp
