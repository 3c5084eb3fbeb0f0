#include "ops/conv/indirect.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/cpu.h"
#include "base/formats.h"
#include "base/threads.h"
#include "gemm/guard.h"
#include "ops/conv/pixels.h"

namespace mp {
namespace {

constexpr int64_t kTileCols = 2 * kPanelCols;
constexpr int64_t kMaxFilterBytes = 16 << 20;
constexpr int64_t kLeastPositions = 16;     // of an image: fewer make for short lists
constexpr int64_t kTaskProducts = 1 << 19;  // fewer do not repay waking a thread
constexpr int64_t kWaves = 4;  // tasks for each thread, so that a slower core takes fewer
constexpr int64_t kScanStride =
    128;  // of one long row, where it only sets how far `scan` prefetches
constexpr int64_t kPieceDepth = 256;

// A pair of values never spans two pixels, so an odd number of channels gets one more, of zeros.
int64_t even_channels(const Correlation& work) { return round_up(work.from.count, 2); }

int64_t filter_bytes(const Correlation& work) {
  return 2 * even_channels(work) * work.walks.taps();
}

// The filters, as the kernel's panels.
class FilterPanels {
 public:
  FilterPanels(const Backend& backend, const Correlation& work, Scratch& scratch)
      : count(ceil_div(work.to.count, kPanelCols)),
        backend_(backend),
        work_(work),
        // Packing writes whole pieces of 32 values, also after the last tap.
        panel_bytes_(kPanelCols * (round_up(filter_bytes(work), 64) + 64)),
        panels_(scratch.take<char>(count * panel_bytes_)),
        smallest_(scratch.take<uint16_t>(count)) {}

  void pack(int64_t panel) const {
    Scratch scratch;
    char* const staging = scratch.take<char>(
        max(staging_bytes(kPanelCols, kPieceDepth), staging_bytes(kPieceDepth, kPanelCols)));
    const int64_t depth = work_.from.count * work_.walks.taps();
    const int64_t run = work_.from.count % 2 == 0 ? depth : work_.from.count;
    const int64_t rows = min(kPanelCols, work_.to.count - panel * kPanelCols);
    uint16_t smallest = kNothingSmall;
    char* to = panels_ + panel * panel_bytes_;
    for (int64_t k = 0; k < depth;) {
      const Window piece{0, panel * kPanelCols, rows, k, min(kPieceDepth, run - k % run)};
      const mp_pack_args args{work_.filters.read(backend_, piece, MP_BF16, staging), to,
                              panel_bytes_, &smallest};
      backend_.indirect_bf16->pack_b(&args);
      k += piece.depth;
      to += 2 * kPanelCols * round_up(piece.depth, 2);
    }
    smallest_[panel] = smallest;
  }

  [[nodiscard]] TapWeights weights(Span channels) const {
    const int64_t steps = even_channels(work_) / 2;
    return {panels_ + channels.first / kPanelCols * panel_bytes_, panel_bytes_,
            steps * 4 * kPanelCols, steps, channels};
  }

  [[nodiscard]] uint16_t smallest(Span channels) const {
    const uint16_t* const first = smallest_ + channels.first / kPanelCols;
    return *std::min_element(first, first + ceil_div(channels.count, kPanelCols));
  }

  const int64_t count;

 private:
  const Backend& backend_;
  const Correlation& work_;
  const int64_t panel_bytes_;
  char* const panels_;
  uint16_t* const smallest_;
};

Pixels read_pixels(const Backend& backend, const Values& images, int64_t channels, Span span,
                   Scratch& scratch) {
  return {read_bf16(backend, images, span.first * channels, span.count * channels, scratch),
          span.first, span.count, channels};
}

Pixels with_even_channels(const Pixels& pixels, Scratch& scratch) {
  const int64_t channels = pixels.channels;
  if (channels % 2 == 0) return pixels;
  auto* const wider = scratch.take<uint16_t>(pixels.count * (channels + 1));
  // The last pixel has no value after it to copy along.
  const int64_t quick = channels == 3 ? max(pixels.count - 1, 0) : 0;
  for (int64_t i = 0; i < quick; ++i) {
    uint64_t four;
    std::memcpy(&four, pixels.values + 3 * i, sizeof four);
    four &= ~uint64_t{0} >> 16;
    std::memcpy(wider + 4 * i, &four, sizeof four);
  }
  for (int64_t i = quick; i < pixels.count; ++i) {
    *std::copy_n(pixels.values + i * channels, channels, wider + i * (channels + 1)) = 0;
  }
  return {wider, pixels.first, pixels.count, channels + 1};
}

// What the pixels of the `next` band add to those of this one.
Bytes memory_after(const Values& images, const Pixels& pixels, Span next) {
  const int64_t bytes = pixels.channels * size_of(images.type);
  const int64_t first = max(next.first, pixels.first + pixels.count);
  return {advance(images.data, first * bytes), 1, max(next.first + next.count - first, 0) * bytes,
          0};
}

// Cuts all lines into bands. A task takes several in a row, so that it can fetch ahead.
class BandTasks {
 public:
  BandTasks(int64_t all_lines, int64_t lines, int64_t most)
      : all_lines_(all_lines),
        lines_(lines),
        bands_(ceil_div(all_lines, lines)),
        count_(min(bands_, most)) {}

  [[nodiscard]] int64_t count() const { return count_; }

  // Calls visit(a band, the one after it), where the last comes after itself.
  template <class Visit>
  void for_each_band(int64_t task, Visit visit) const {
    const int64_t end = bands_ * (task + 1) / count_;
    for (int64_t i = bands_ * task / count_; i < end; ++i)
      visit(band(i), band(min(i + 1, end - 1)));
  }

 private:
  [[nodiscard]] Span band(int64_t i) const {
    return {i * lines_, min(lines_, all_lines_ - i * lines_)};
  }

  const int64_t all_lines_, lines_, bands_, count_;
};

int threads_for(const Context& context, int64_t products) {
  return products < 2 * kTaskProducts ? 1 : context.threads;
}

}  // namespace

bool prefers_indirect(const Backend& backend, const Correlation& work) {
  const Source& filters = work.filters;
  if (backend.indirect_bf16 == nullptr || work.from.per_group != work.from.count) return false;
  if (!holds(MP_BF16, filters.format) || filters.is_packed || filters.factor_depth > 0)
    return false;
  const auto skips_pixels = [](const Walk& walk) { return walk.step > walk.taps; };
  // A tile's filters are read again for every few positions, so they must stay in L2.
  return suits_pixels(work.walks, work.images, work.from) && filter_bytes(work) > 0 &&
         std::none_of(work.walks.begin(), work.walks.end(), skips_pixels) &&
         work.walks.positions() >= kLeastPositions &&
         kTileCols * filter_bytes(work) <= this_cpu().l2_bytes * 5 / 8 &&
         work.to.count <= kMaxFilterBytes / filter_bytes(work);
}

void correlate_indirectly(const Context& context, const Correlation& work, const Output& out,
                          const Product& product) {
  const Backend& backend = context.backend;
  const int threads = threads_for(context, product.m * product.n * product.k);
  const int64_t in_l2 = this_cpu().l2_bytes * 3 / 8 / filter_bytes(work) / kTileCols * kTileCols;
  // Few positions are shared out by columns.
  const int64_t splits = ceil_div(2 * threads, ceil_div(product.m, 192));
  const int64_t cols =
      even_piece(product.n, max(min(in_l2, product.n / splits), kTileCols), kTileCols);
  const int64_t blocks = ceil_div(product.n, cols);
  const int64_t all_lines = work.batch * work.walks[1].count;
  const int64_t lines = band_lines(work.walks, work.batch, work.from.count, min(cols, product.n),
                                   threads == 1 ? 1 : ceil_div(2 * threads, blocks));
  const BandTasks tasks(all_lines, lines, kWaves * threads);
  Scratch shared;
  const FilterPanels filters(backend, work, shared);
  const Regions regions(work.walks, work.to, out);
  const auto multiply_band = [&](Span channels, Span band, Span next) {
    Scratch scratch;
    const Pixels pixels =
        read_pixels(backend, work.images, work.from.count, regions.pixels_of(band), scratch);
    uint16_t smallest = kNothingSmall;
    const mp_block values{pixels.values, 1,       pixels.count * pixels.channels,
                          kScanStride,   MP_BF16, 0};
    if (pixels.count > 0) backend.indirect_bf16->scan(&values, &smallest);
    if (may_flush(smallest, filters.smallest(channels))) {
      const int64_t width = work.walks[2].count;
      return multiply_tile(
          {backend, 1, context.exact}, product,
          {0, band.first * width, band.count * width, channels.first, channels.count});
    }
    regions.run(backend, backend.indirect_bf16->multiply, band, with_even_channels(pixels, scratch),
                filters.weights(channels),
                memory_after(work.images, pixels, regions.pixels_of(next)));
  };
  const auto multiply_bands = [&](int64_t task) {
    const int64_t first = task / tasks.count() * cols;
    tasks.for_each_band(task % tasks.count(), [&](Span band, Span next) {
      multiply_band({first, min(cols, product.n - first)}, band, next);
    });
  };
  run_phases({{filters.count, [&](int64_t panel) { filters.pack(panel); }},
              {blocks * tasks.count(), multiply_bands}},
             threads);
  if (context.traces != nullptr) context.traces->push_back(indirect_trace(backend));
}

bool filters_indirectly(const Backend& backend, const ConvShape& shape,
                        const std::vector<Walks>& phases, const Values& images) {
  return backend.depthwise_bf16 != nullptr &&
         std::all_of(phases.begin(), phases.end(), [&](const Walks& phase) {
           return suits_pixels(phase, images, input_channels(shape));
         });
}

void filter_indirectly(const Context& context, const ConvShape& shape,
                       const std::vector<Walks>& phases, const Values& images, const float* filters,
                       const Output& out) {
  const int64_t channels = shape.in_channels;
  const int64_t half = round_up(channels, kPanelCols) / 2;
  Scratch shared;
  std::vector<Regions> regions;
  std::vector<TapWeights> weights;
  for (const Walks& phase : phases) {
    regions.emplace_back(phase, input_channels(shape), out);
    float* to = shared.take_zeroed<float>(phase.taps() * 2 * half);
    weights.push_back({to, 4 * half, 8 * half, 0, {0, channels}});
    for (const int64_t tap : phase.weight_indices(shape)) {
      const int64_t taps = shape.taps();
      for (int64_t odd = 0; odd < 2; ++odd, to += half) {
        for (int64_t i = 0; 2 * i + odd < channels; ++i)
          to[i] = filters[(2 * i + odd) * taps + tap];
      }
    }
  }
  // The first phase has the most lines. All take the same rows, while those are in the cache.
  const Walks& first = phases[0];
  const int64_t height = first[1].count;
  const int64_t touched = first.product(&Walk::step) + first.product(&Walk::target_step);
  const int threads =
      threads_for(context, shape.batch * first.positions() * channels * touched * 32);
  const int64_t lines = band_lines(first, shape.batch, channels,
                                   channels * first.product(&Walk::target_step), 2 * threads);
  const auto filter_band = [&](Span band, Span next) {
    Scratch scratch;
    for (size_t i = 0; i < phases.size(); ++i) {
      const auto own_line = [&](int64_t line) {
        return line / height * phases[i][1].count + min(line % height, phases[i][1].count);
      };
      const Span own{own_line(band.first),
                     own_line(band.first + band.count) - own_line(band.first)};
      if (own.count == 0) continue;
      const Pixels pixels =
          read_pixels(context.backend, images, channels, regions[i].pixels_of(own), scratch);
      regions[i].run(context.backend, context.backend.depthwise_bf16, own, pixels, weights[i],
                     i == 0 ? memory_after(images, pixels, regions[0].pixels_of(next)) : Bytes{});
    }
  };
  const BandTasks tasks(shape.batch * height, lines, kWaves * threads);
  parallel_for(tasks.count(), threads,
               [&](int64_t task) { tasks.for_each_band(task, filter_band); });
}

Trace indirect_trace(const Backend& backend) {
  return {std::string("indirect_bf16_") + backend.name, backend.name,
          "the bf16 unit reads the pixels where they lie", 0};
}

}  // namespace mp
