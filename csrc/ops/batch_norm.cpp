#include "ops/batch_norm.h"

#include <algorithm>
#include <functional>

#include "base/threads.h"

namespace mp {
namespace {

constexpr int64_t kBatchRun = 256;
constexpr int64_t kBatchLine = 4096;
constexpr int64_t kBatchChannels = 1024;  // so that their vectors stay in the L1 cache
constexpr int64_t kBatchTaskValues = 32768;

// Each channel is summed in runs, which are added in float64, so that a long sum does not swamp its
// later terms. A run is `height` lines of `length` values.
struct BatchRuns {
  explicit BatchRuns(const ChannelLayout& layout)
      : height(max(1, kBatchRun / layout.inner)),
        length(even_piece(layout.inner, kBatchLine, layout.inner > kBatchLine ? 32 : 1)),
        in_line(ceil_div(layout.inner, length)),
        count(ceil_div(layout.outer, height) * in_line) {}

  const int64_t height, length, in_line, count;
};

// `add_vectors` is given a call, its run and its first channel.
void run_tiles(const Context& context, const BatchPass& pass,
               const std::function<void(mp_batch_norm_args&, int64_t, int64_t)>& add_vectors) {
  const ChannelLayout& layout = pass.layout;
  const bool across = layout.inner == 1;
  const BatchRuns runs(layout);
  const int64_t share = ceil_div(layout.channels, ceil_div(context.threads, runs.count));
  const int64_t width = across ? even_piece(share, kBatchChannels, 32)
                               : min(share, ceil_div(kBatchTaskValues, runs.height * runs.length));
  const int64_t pieces = ceil_div(layout.channels, width);
  const int64_t tiles = runs.count * pieces;
  const int64_t tasks = std::clamp<int64_t>(min(pass.input.count / kBatchTaskValues, tiles), 1,
                                            4 * int64_t{context.threads});
  parallel_for(tasks, context.threads, [&](int64_t task) {
    for (int64_t tile = tiles * task / tasks; tile < tiles * (task + 1) / tasks; ++tile) {
      const int64_t run = tile / pieces;
      const int64_t first = tile % pieces * width;
      const int64_t count = min(width, layout.channels - first);
      const auto call = [&](int64_t at, int64_t rows, int64_t cols) {
        mp_batch_norm_args args{};
        const auto place = [&](const std::optional<Array>& array, auto& data, mp_dtype& type) {
          if (!array) return;
          data = array->part(at, 0).data;
          type = array->type;
        };
        place(pass.input, args.input, args.input_type);
        place(pass.other, args.other, args.other_type);
        place(pass.gate, args.gate, args.gate_type);
        place(pass.result, args.dst, args.dst_type);
        args.rows = rows;
        args.cols = cols;
        args.stride = across ? layout.channels : layout.inner;
        args.across = across ? 1 : 0;
        add_vectors(args, run, first);
        context.backend.batch_norm(&args);
      };
      const int64_t begin = run / runs.in_line * runs.height;
      const int64_t end = min(layout.outer, begin + runs.height);
      if (across) {
        call(begin * layout.channels + first, end - begin, count);
        continue;
      }
      const int64_t done = run % runs.in_line * runs.length;
      for (int64_t outer = begin; outer < end; ++outer) {
        call((outer * layout.channels + first) * layout.inner + done, count,
             min(runs.length, layout.inner - done));
      }
    }
  });
}

}  // namespace

void BatchPass::sum(const Context& context, const float* centres, float* sums) const {
  const int64_t runs = BatchRuns(layout).count;
  const int64_t stride = round_up(layout.channels, 16);
  Scratch scratch;
  auto* const partial = scratch.take_zeroed<float>(2 * runs * stride);
  run_tiles(context, *this, [&](mp_batch_norm_args& args, int64_t run, int64_t first) {
    args.centres = centres + first;
    args.totals = partial + 2 * run * stride + first;
    args.products = args.totals + stride;
  });
  add_partial_sums(partial, runs, 2 * stride, layout.channels, sums);
  add_partial_sums(partial + stride, runs, 2 * stride, layout.channels, sums + layout.channels);
}

void BatchPass::scale(const Context& context, const float* vectors, bool has_relu) const {
  run_tiles(context, *this, [&](mp_batch_norm_args& args, int64_t /*run*/, int64_t first) {
    args.has_relu = has_relu ? 1 : 0;
    args.centres = vectors + first;
    args.slopes = args.centres + layout.channels;
    args.offsets = args.slopes + layout.channels;
    args.weights = args.offsets + layout.channels;
  });
}

}  // namespace mp
