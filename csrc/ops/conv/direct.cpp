#include "ops/conv/direct.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "base/threads.h"
#include "ops/conv/image_sink.h"

namespace mp {
namespace {

constexpr int64_t kMaxFilters = 16;
constexpr int64_t kMaxDepth = 512;  // times 255 times 128 is under 2^24
constexpr int64_t kShallow = 32;
constexpr int64_t kBlockChannels = 16;
constexpr int64_t kBandPositions = 512;
constexpr int64_t kMaxBandValues = 1 << 18;
constexpr int64_t kRun = 16;  // of positions

// The positions that a plane has along an axis, beyond those of the results.
int64_t margin(const Walk& walk) { return (walk.taps - 1) * walk.spacing / walk.step; }

// How many groups, and how many rows of results, are worked on at a time.
int64_t block_groups(const Correlation& work) {
  return min(ceil_div(kBlockChannels, work.to.per_group), work.to.count / work.to.per_group);
}

int64_t band_rows(const Walks& walks) {
  return even_piece(walks[1].count, max(kBandPositions / walks[2].count, 1), 1);
}

// A band holds whole rows, and all those between its taps. Long signals and wide dilations would
// make it larger than the patches.
bool has_small_bands(const Correlation& work) {
  const auto& [depth, height, width] = work.walks.axes();
  const int64_t rows = band_rows(work.walks);
  const int64_t loaded = (rows + margin(height)) * height.step;
  const int64_t length = max(width.extent, (width.count + margin(width)) * width.step);
  return margin(height) <= rows * height.taps &&
         loaded * length <= kMaxBandValues / (block_groups(work) * work.from.per_group);
}

// Reads `rows` runs of `cols` values, `stride` apart, as dense fp32.
void widen(const Backend& backend, const Values& values, int64_t first, int64_t rows, int64_t cols,
           int64_t stride, float* to) {
  if (stride == cols) cols *= std::exchange(rows, 1);
  if (values.type != MP_I8) return values.widen(backend, first, rows, cols, stride, to, cols);
  const char* const from = advance(values.data, first);
  const mp_rescale_args args{from, to, rows, cols, stride, cols, MP_I8, MP_F32, nullptr, nullptr};
  backend.rescale(&args);
}

// What a band of results reads of some channels, less the zero point. A channel has a plane for
// each phase of the strides, so that every tap reads one run. The results for a row's margin are
// computed too, and dropped.
class Planes {
 public:
  Planes(const Backend& backend, const Correlation& work, int64_t rows, int64_t channels,
         Scratch& scratch)
      : backend_(backend),
        images_(work.images),
        channels_(work.from),
        down_(work.walks[1]),
        across_(work.walks[2]),
        pitch_(across_.count + margin(across_)),
        // An odd number of cache lines, so that the planes do not compete for the same sets.
        plane_((round_up((rows + margin(down_)) * pitch_, kRun) + kRun) | kRun),
        pixels_(scratch.take<float>(most_pixels(rows) * channels)),
        flipped_(scratch.take<float>(most_pixels(rows) * channels)),
        // The columns outside the image are never written again.
        values_(scratch.take_zeroed<float>(offset(channels, 0, 0))) {}

  // For `count` rows of results, from the `first` on.
  void load(int64_t image, int64_t first, int64_t count, int64_t channel, int64_t channels) const {
    const int64_t top = first * down_.step + down_.first;
    const int64_t height = (count + margin(down_)) * down_.step;
    const int64_t begin = std::clamp<int64_t>(top, 0, down_.extent);
    const int64_t pixels =
        (std::clamp<int64_t>(top + height, 0, down_.extent) - begin) * across_.extent;
    if (pixels > 0) read(image, channel, channels, begin * across_.extent, pixels);
    for (int64_t row = 0; row < height; ++row) {
      const bool is_inside = pixels > 0 && down_.reaches(top + row);
      for (int64_t phase = 0; phase < across_.step; ++phase) {
        fill_rows(values_ + offset(0, row, phase), channels, across_.first + phase,
                  is_inside ? flipped_ + (top + row - begin) * across_.extent : nullptr, pixels);
      }
    }
  }

  // Of each entry of a filter, from its group's first channel.
  [[nodiscard]] const int64_t* offsets(bool channels_last, Scratch& scratch) const {
    const int64_t channels = channels_.per_group;
    const int64_t taps = down_.taps * across_.taps;
    const int64_t depth = taps * channels;
    auto* const offsets = scratch.take<int64_t>(depth);
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t tap = channels_last ? k / channels : k % taps;
      offsets[k] = offset(channels_last ? k % channels : k / taps,
                          tap / across_.taps * down_.spacing, tap % across_.taps * across_.spacing);
    }
    return offsets;
  }

  [[nodiscard]] const float* at(int64_t channel) const { return values_ + offset(channel, 0, 0); }
  [[nodiscard]] int64_t pitch() const { return pitch_; }

 private:
  // Leaves a run of pixels for each channel in `flipped_`.
  void read(int64_t image, int64_t channel, int64_t channels, int64_t pixel, int64_t pixels) const {
    const int64_t plane = down_.extent * across_.extent;
    if (!channels_.last || channels_.count == 1) {
      return widen(backend_, images_, (image * channels_.count + channel) * plane + pixel, channels,
                   pixels, plane, flipped_);
    }
    widen(backend_, images_, (image * plane + pixel) * channels_.count + channel, pixels, channels,
          channels_.count, pixels_);
    const mp_transpose_args flip{pixels_, flipped_, pixels, channels, channels, pixels, 4};
    backend_.transpose(&flip);
  }

  [[nodiscard]] int64_t most_pixels(int64_t rows) const {
    return (rows + margin(down_)) * down_.step * across_.extent;
  }

  // `row` and `col` count from the corner of what the band reads, padding included.
  [[nodiscard]] int64_t offset(int64_t channel, int64_t row, int64_t col) const {
    const int64_t plane =
        (channel * down_.step + row % down_.step) * across_.step + col % across_.step;
    return plane * plane_ + row / down_.step * pitch_ + col / across_.step;
  }

  // One row of each channel, from the image's column `col` on. Without `from`, it is padding.
  void fill_rows(float* to, int64_t channels, int64_t col, const float* from,
                 int64_t stride) const {
    const int64_t step = across_.step;
    const int64_t begin = ceil_div(max(-col, 0), step);
    const int64_t count = min(ceil_div(max(across_.extent - col, 0), step), pitch_) - begin;
    const auto zero = static_cast<float>(static_cast<int8_t>(images_.zero_byte));
    const int64_t next = offset(1, 0, 0);
    for (int64_t channel = 0; channel < channels && count > 0; ++channel) {
      float* __restrict const row = to + channel * next + begin;
      if (from == nullptr) {
        std::fill_n(row, count, 0.0F);
        continue;
      }
      const float* __restrict const values = from + channel * stride + col + begin * step;
      if (step == 1) {
        for (int64_t i = 0; i < count; ++i) row[i] = values[i] - zero;
      } else {
        for (int64_t i = 0; i < count; ++i) row[i] = values[2 * i] - zero;
      }
    }
  }

  const Backend& backend_;
  const Values& images_;
  const Channels channels_;
  const Walk down_, across_;
  const int64_t pitch_, plane_;
  float* const pixels_;
  float* const flipped_;
  float* const values_;
};

// Drops the margins of one filter's sums, and scales them in the order of the integer product.
void scale_rows(const float* __restrict sums, int64_t rows, int64_t cols, int64_t pitch,
                float weight_scale, float image_scale, float* __restrict to) {
  for (int64_t row = 0; row < rows; ++row, sums += pitch, to += cols) {
    for (int64_t col = 0; col < cols; ++col) to[col] = sums[col] * weight_scale * image_scale;
  }
}

// One thread's work on bands of results, for a block of groups at a time.
class Correlator {
 public:
  Correlator(const Backend& backend, const Correlation& work, int64_t rows, int64_t groups,
             Scratch& scratch)
      : backend_(backend),
        work_(work),
        planes_(backend, work, rows, groups * work.from.per_group, scratch),
        filters_(work.to.per_group),
        depth_(work.from.per_group * work.walks.taps()),
        offsets_(planes_.offsets(work.from.last || work.is_coded(), scratch)),
        stride_(round_up(rows * planes_.pitch(), kRun) | kRun),
        staging_(scratch.take<float>(
            max(staging_bytes(filters_, depth_), staging_bytes(depth_, filters_)) / 4)),
        sums_(scratch.take<float>(filters_ * stride_)),
        results_(scratch.take<float>(groups * filters_ * stride_)) {}

  void run(const Sink& sink, int64_t image, int64_t row, int64_t rows, int64_t first,
           int64_t groups) const {
    const int64_t channels = work_.from.per_group;
    const int64_t width = work_.walks[2].count;
    const int64_t pitch = planes_.pitch();
    const bool is_coded = work_.is_coded();
    planes_.load(image, row, rows, first * channels, groups * channels);
    for (int64_t group = 0; group < groups; ++group) {
      const Window window{first + group, 0, filters_, 0, depth_};
      const mp_correlate_args args{planes_.at(group * channels),
                                   offsets_,
                                   weights(window),
                                   sums_,
                                   round_up((rows - 1) * pitch + width, kRun),
                                   stride_};
      backend_.correlate(&args);
      const float* const scales = is_coded ? work_.filters.factors(window, nullptr) : nullptr;
      for (int64_t i = 0; i < filters_; ++i) {
        scale_rows(sums_ + i * stride_, rows, width, pitch, is_coded ? scales[i] : 1.0F,
                   is_coded ? work_.image_scales[image] : 1.0F,
                   results_ + (group * filters_ + i) * stride_);
      }
    }
    const int64_t position = image * work_.walks.positions() + row * width;
    sink.store(backend_, {0, first * filters_, groups * filters_, position, rows * width}, results_,
               stride_);
  }

 private:
  [[nodiscard]] mp_block weights(const Window& window) const {
    const mp_block block = work_.filters.read(backend_, window, MP_F32, staging_);
    if (block.type == MP_F32) return block;
    widen(backend_, {block.data, MP_I8, MP_I8}, 0, filters_, depth_, block.stride, staging_);
    return {staging_, filters_, depth_, depth_, MP_F32, 0};
  }

  const Backend& backend_;
  const Correlation& work_;
  const Planes planes_;
  const int64_t filters_, depth_;
  const int64_t* const offsets_;
  const int64_t stride_;
  float* const staging_;
  float* const sums_;
  float* const results_;
};

}  // namespace

bool prefers_direct(const Backend& backend, const Correlation& work) {
  const auto& [depth, height, width] = work.walks.axes();
  const auto suits = [](const Walk& walk) { return walk.step <= 2 && margin(walk) <= walk.count; };
  const int64_t entries = work.from.per_group * work.walks.taps();
  // Whoever selects a plug-in wants its kernels to do the work.
  if (backend.borrows(Entry::correlate) || work.filters.is_packed) return false;
  // The integer product would transpose both the codes and its results.
  const bool is_shallow = work.is_coded() && !work.to.last && entries <= kShallow;
  const bool is_narrow = work.to.per_group <= (is_shallow ? 4 : 1) * kMaxFilters;
  // Pointwise floats are a matrix already.
  if (!work.is_coded() && work.walks.taps() <= 1) return false;
  return depth.is_identity() && depth.target_extent == 1 && suits(height) && suits(width) &&
         is_narrow && entries > 0 && entries <= kMaxDepth && has_small_bands(work);
}

void correlate_directly(const Context& context, const Correlation& work, const Output& out) {
  const int64_t height = work.walks[1].count;
  const int64_t groups = work.to.count / work.to.per_group;
  const int64_t block = block_groups(work);
  const int64_t blocks = ceil_div(groups, block);
  const int64_t rows = band_rows(work.walks);
  const int64_t bands = ceil_div(height, rows);
  const int64_t pieces = work.batch * bands * blocks;
  const int64_t results = work.batch * work.walks.positions() * work.to.count;
  const int64_t tasks = std::clamp<int64_t>(min(results / 8192, pieces), 1,
                                            context.threads == 1 ? 1 : 2 * context.threads);
  const ImageSink images(out, {work.to.count, work.to.count, work.to.last}, work.walks);
  const TransposingSink crossed(images, work.is_coded());
  const Sink& sink = work.to.last ? static_cast<const Sink&>(crossed) : images;
  parallel_for(tasks, context.threads, [&](int64_t task) {
    Scratch scratch;
    const Correlator correlator(context.backend, work, rows, block, scratch);
    for (int64_t piece = pieces * task / tasks; piece < pieces * (task + 1) / tasks; ++piece) {
      const int64_t row = piece / blocks % bands * rows;
      const int64_t first = piece % blocks * block;
      correlator.run(sink, piece / blocks / bands, row, min(rows, height - row), first,
                     min(block, groups - first));
    }
  });
  if (context.traces == nullptr) return;
  const std::string name = context.backend.name;
  const std::string sums = work.is_coded() ? "exact int8 sums, " : "";
  context.traces->push_back(
      {"correlate_f32_" + name, name, sums + "too narrow to repay packing", 0});
}

}  // namespace mp
