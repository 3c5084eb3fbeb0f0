#include "ops/dropout.h"

#include <cmath>

#include "base/arithmetic.h"
#include "base/threads.h"
#include "gemm/legacy.h"
#include "gemm/sink.h"
#include "ops/view.h"

namespace mp {

Dropout::Dropout(double probability, uint64_t seed) : seed_(seed) {
  expect(probability >= 0 && probability < 1, "dropout's probability must be from 0 to under 1");
  threshold_ = static_cast<uint32_t>(std::lround(probability * 0x1p24));
  gain_ = static_cast<float>(1 / (1 - probability));
}

void Dropout::apply(const Backend& backend, int64_t line, int64_t first, int64_t count,
                    float* values) const {
  if (count <= 0) return;
  uint64_t key = seed_ + static_cast<uint64_t>(line) * 0x9E3779B97F4A7C15;  // SplitMix64
  key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9;
  key = (key ^ key >> 27) * 0x94D049BB133111EB;
  key ^= key >> 31;
  const mp_dropout_args args{values,
                             count,
                             static_cast<uint32_t>(first),
                             {static_cast<uint32_t>(key), static_cast<uint32_t>(key >> 32)},
                             threshold_,
                             gain_};
  backend.dropout(&args);
}

void drop(const Context& context, const Dropout& dropout, int64_t length, const Array& input,
          const std::optional<Array>& residual, const Array& result) {
  constexpr int64_t kChunk = 2048;
  constexpr int64_t kTaskValues = 16 * kChunk;
  const Context alone{context.backend};
  parallel_for(ceil_div(input.count, kTaskValues), context.threads, [&](int64_t task) {
    alignas(64) float values[2][kChunk];
    const int64_t end = min(input.count, (task + 1) * kTaskValues);
    for (int64_t first = task * kTaskValues; first < end; first += kChunk) {
      const int64_t count = min(kChunk, end - first);
      cast(alone, input.part(first, count), {values[0], MP_F32, count});
      for (int64_t done = 0, run = 0; done < count; done += run) {
        const int64_t at = (first + done) % length;
        run = min(length - at, count - done);
        dropout.apply(context.backend, (first + done) / length, at, run, values[0] + done);
      }
      mp_sink_args args = sink_into(result.part(first, count).data, result.type, 1, count, 0);
      args.sums = values[0];
      if (residual) {
        cast(alone, residual->part(first, count), {values[1], MP_F32, count});
        args.addend = values[1];
      }
      run_sink(context.backend, args);
    }
  });
}

}  // namespace mp
