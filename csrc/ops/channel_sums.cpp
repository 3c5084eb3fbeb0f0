#include "ops/channel_sums.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "base/threads.h"

namespace mp {
namespace {

// Runs of terms are summed apart and then added in float64, so that a long sum does not swamp its
// later terms.
constexpr int64_t kRunRows = 512;
constexpr int64_t kRunLength = 4096;
constexpr int64_t kVisitValues = 8192;  // which stay in the L1 cache

class Summer {
 public:
  Summer(const Context& context, const Array& values, const std::function<void(const Runs&)>& also)
      : backend_(context.backend),
        values_(values),
        also_(also),
        ones_(scratch_.take<float>(kRunLength + 32)) {}

  // Adds up each of the runs or, if `across`, all runs position by position.
  void add(const Runs& runs, bool across, float* sums) {
    const int64_t depth = across ? runs.lines : runs.length;
    if (depth != depth_) std::fill_n(std::fill_n(ones_, depth, 1.0F), 32, 0.0F);
    depth_ = depth;
    const mp_block terms{values_.part(runs.first, 0).data,
                         across ? runs.length : runs.lines,
                         depth,
                         runs.stride,
                         values_.type,
                         across ? 1 : 0};
    const mp_few_rows_args args{ones_, terms, sums, 1, kRunLength, round_up(terms.rows, 32)};
    backend_.few_rows(&args);
    if (also_) also_(runs);
  }

 private:
  const Backend& backend_;
  const Array& values_;
  const std::function<void(const Runs&)>& also_;
  Scratch scratch_;
  float* const ones_;
  int64_t depth_ = 0;
};

}  // namespace

void add_partial_sums(const float* partial, int64_t runs, int64_t stride, int64_t channels,
                      float* sums) {
  Scratch scratch;
  auto* const totals = scratch.take_zeroed<double>(channels);
  for (int64_t run = 0; run < runs; ++run) {
    std::transform(totals, totals + channels, partial + run * stride, totals, std::plus<>());
  }
  std::copy_n(totals, channels, sums);
}

void channel_sums(const Context& context, const Array& values, const ChannelLayout& layout,
                  float* sums, const std::function<void(const Runs&)>& also) {
  const int64_t channels = layout.channels;
  const int64_t total = layout.outer * channels * layout.inner;
  std::fill_n(sums, channels, 0.0F);
  if (total == 0) return;
  const int threads = total < 65536 ? 1 : context.threads;
  const int64_t runs = layout.inner == 1 ? ceil_div(layout.outer, kRunRows) : layout.outer;
  const int64_t stride = layout.inner == 1 ? round_up(channels, 32) + 32 : channels;
  const int64_t width = layout.inner == 1
                            ? even_piece(ceil_div(channels, ceil_div(threads, runs)), 2048, 32)
                            : round_up(ceil_div(kVisitValues, layout.inner), 4);
  const int64_t pieces = ceil_div(channels, width);
  const int64_t tasks = min(runs * pieces, 4 * int64_t{threads});
  Scratch scratch;
  auto* const partial = scratch.take_zeroed<float>(runs * stride);
  parallel_for(tasks, threads, [&](int64_t task) {
    Scratch own;
    // A kernel may rewrite the padding of its sums, where another thread's could lie.
    float* const padded = own.take_zeroed<float>(round_up(width, 32));
    Summer summer(context, values, also);
    for (int64_t i = runs * pieces * task / tasks; i < runs * pieces * (task + 1) / tasks; ++i) {
      const int64_t run = i / pieces;
      const int64_t first = i % pieces * width;
      const int64_t count = min(width, channels - first);
      float* const to = partial + run * stride + first;
      if (layout.inner > 1) {
        for (int64_t done = 0; done < layout.inner; done += kRunLength) {
          summer.add({(run * channels + first) * layout.inner + done, count,
                      min(kRunLength, layout.inner - done), layout.inner},
                     false, padded);
        }
        std::copy_n(padded, count, to);
        std::fill_n(padded, count, 0.0F);
        continue;
      }
      const int64_t step = round_up(ceil_div(kVisitValues, count), 4);
      const int64_t end = min(layout.outer, (run + 1) * kRunRows);
      for (int64_t row = run * kRunRows; row < end; row += step) {
        summer.add({row * channels + first, min(step, end - row), count, channels}, true, to);
      }
    }
  });
  add_partial_sums(partial, runs, stride, channels, sums);
}

}  // namespace mp
