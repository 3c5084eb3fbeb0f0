#include "ops/conv/planes.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "base/arithmetic.h"
#include "base/scratch.h"
#include "base/threads.h"
#include "ops/conv/image_sink.h"

namespace mp {
namespace {

constexpr int64_t kVector = 16;
constexpr int64_t kLeastPlane = 128;  // under which the work for each plane outweighs a transpose
constexpr int64_t kMaxCopies = 7;
constexpr int64_t kStripValues = 1536;  // three copies and the sums then take 24 KB, and fit L1

// Some rows of one plane in fp32, as the kernels read them.
class Strip {
 public:
  Strip(const Backend& backend, const Values& images, const Walks& walks, Scratch& scratch)
      : rows(even_piece(walks[1].count, max(kStripValues / walks[2].count, 4 * reach(walks[1]) + 1),
                        1)),
        backend_(backend),
        images_(images),
        down_(walks[1]),
        across_(walks[2]),
        margin_(round_up(max(-across_.first, across_.first + reach(across_)), kVector) + kVector),
        // An odd number of cache lines, so that the copies do not compete for the same sets.
        stride_((round_up((rows + reach(down_)) * across_.extent, kVector) + 2 * margin_) |
                kVector),
        values_(scratch.take_zeroed<float>((down_.extent > 1 ? 1 + across_.taps : 1) * stride_) +
                margin_) {
    for (int64_t row = 0; row < down_.taps; ++row) {
      for (int64_t col = 0; col < across_.taps; ++col) {
        offsets.push_back((is_copied(col) ? (1 + col) * stride_ : shift(col)) +
                          row * down_.spacing * across_.extent);
      }
    }
  }

  // Loads what `count` rows of results read, from the `first` on.
  const float* load(int64_t plane, int64_t first, int64_t count) const {
    const int64_t width = across_.extent;
    const int64_t top = first + down_.first;
    const int64_t height = count + reach(down_);
    const int64_t begin = std::clamp<int64_t>(-top, 0, height);
    const int64_t end = std::clamp<int64_t>(down_.extent - top, begin, height);
    std::fill(values_, values_ + begin * width, 0.0F);
    std::fill(values_ + end * width, values_ + height * width + margin_, 0.0F);
    if (end > begin) {
      images_.widen(backend_, (plane * down_.extent + top + begin) * width, 1,
                    (end - begin) * width, 0, values_ + begin * width, 0);
    }
    for (int64_t tap = 0; tap < across_.taps; ++tap) {
      if (!is_copied(tap)) continue;
      float* const own = values_ + (1 + tap) * stride_;
      std::copy_n(values_ + shift(tap), height * width, own);
      const int64_t wrapped = min(std::abs(shift(tap)), width);
      for (int64_t col = shift(tap) < 0 ? 0 : width - wrapped, left = wrapped; left > 0;
           ++col, --left) {
        for (int64_t row = 0; row < height; ++row) own[row * width + col] = 0.0F;
      }
    }
    return values_;
  }

  const int64_t rows;            // of results, at most
  std::vector<int64_t> offsets;  // of each tap

 private:
  static int64_t reach(const Walk& walk) { return (walk.taps - 1) * walk.spacing; }
  [[nodiscard]] int64_t shift(int64_t col) const { return across_.first + col * across_.spacing; }

  // A single row has zeros on both sides already.
  [[nodiscard]] bool is_copied(int64_t col) const { return down_.extent > 1 && shift(col) != 0; }

  const Backend& backend_;
  const Values& images_;
  const Walk down_, across_;
  const int64_t margin_, stride_;
  float* const values_;
};

// `weights` has a vector for each tap.
mp_depthwise_args plane_arguments(const Strip& strip, const std::vector<int64_t>& weight_offsets,
                                  float* weights, float* output) {
  return {nullptr,
          weights,
          output,
          strip.offsets.data(),
          weight_offsets.data(),
          static_cast<int64_t>(weight_offsets.size()),
          1,
          0,
          kVector,
          0,
          kVector,
          0,
          kVector};
}

std::vector<int64_t> vector_offsets(const ConvShape& shape, const Walks& walks) {
  std::vector<int64_t> offsets = walks.weight_indices(shape);
  for (int64_t& offset : offsets) offset *= kVector;
  return offsets;
}

int64_t tasks_for(const Context& context, const ConvShape& shape, const Walks& walks,
                  int64_t most) {
  const int64_t work = shape.batch * shape.in_channels * walks.positions();
  return std::clamp<int64_t>(min(work / 8192, most), 1,
                             context.threads == 1 ? 1 : 4 * context.threads);
}

}  // namespace

bool suits_planes(const ConvShape& shape, const std::vector<Walks>& phases) {
  const auto& [depth, height, width] = phases[0].axes();
  const auto is_strided = [](const Axis& axis) { return axis.stride > 1; };
  return !shape.channels_last && std::none_of(shape.axes.begin(), shape.axes.end(), is_strided) &&
         depth.is_identity() && depth.count == 1 && width.count == width.extent &&
         (height.extent == 1 ? height.is_identity() : width.taps <= kMaxCopies) &&
         phases[0].positions() >= kLeastPlane && shape.batch * shape.in_channels >= kVector;
}

void filter_planes(const Context& context, const ConvShape& shape, const Walks& walks,
                   const Values& images, const float* filters, const Output& out) {
  const int64_t channels = shape.in_channels;
  const int64_t planes = shape.batch * channels;
  const int64_t width = walks[2].count;
  const ImageSink sink(out, {channels, channels, false}, walks);
  const std::vector<int64_t> weight_offsets = vector_offsets(shape, walks);
  const int64_t tasks = tasks_for(context, shape, walks, planes);
  parallel_for(tasks, context.threads, [&](int64_t task) {
    Scratch scratch;
    const Strip strip(context.backend, images, walks, scratch);
    mp_depthwise_args args =
        plane_arguments(strip, weight_offsets, scratch.take<float>(shape.taps() * kVector),
                        scratch.take<float>(round_up(strip.rows * width, kVector)));
    for (int64_t plane = planes * task / tasks; plane < planes * (task + 1) / tasks; ++plane) {
      const int64_t channel = plane % channels;
      for (int64_t tap = 0; tap < shape.taps(); ++tap) {
        std::fill_n(args.weights + tap * kVector, kVector, filters[channel * shape.taps() + tap]);
      }
      for (int64_t row = 0; row < walks[1].count; row += strip.rows) {
        const int64_t rows = min(strip.rows, walks[1].count - row);
        args.input = strip.load(plane, row, rows);
        args.cols = ceil_div(rows * width, kVector);
        context.backend.depthwise(&args);
        sink.store(
            context.backend,
            {0, channel, 1, plane / channels * walks.positions() + row * width, rows * width},
            args.output, 0);
      }
    }
  });
}

void correlate_planes(const Context& context, const ConvShape& shape, const Values& gradient,
                      const Values& input, float* sums) {
  const Walks walks = forward_walks(shape);
  const int64_t channels = shape.in_channels;
  const int64_t width = walks[2].count;
  const int64_t taps = shape.taps();
  const std::vector<int64_t> weight_offsets = vector_offsets(shape, walks);
  // With few channels, the images are shared out too.
  const int64_t parts = min(shape.batch, ceil_div(context.threads, channels));
  const int64_t tasks = tasks_for(context, shape, walks, parts * channels);
  Scratch shared;
  auto* const partial = shared.take<float>(parts * channels * taps);
  parallel_for(tasks, context.threads, [&](int64_t task) {
    Scratch scratch;
    const Strip strip(context.backend, input, walks, scratch);
    mp_depthwise_args args =
        plane_arguments(strip, weight_offsets, scratch.take<float>(taps * kVector),
                        scratch.take<float>(strip.rows * width));
    const auto add_plane = [&](int64_t plane) {
      for (int64_t row = 0; row < walks[1].count; row += strip.rows) {
        const int64_t rows = min(strip.rows, walks[1].count - row);
        args.input = strip.load(plane, row, rows);
        args.cols = rows * width / kVector;
        gradient.widen(context.backend, plane * walks.positions() + row * width, 1, rows * width, 0,
                       args.output, 0);
        if (args.cols > 0) context.backend.depthwise_gradient(&args);
        // Zeros in place of the missing gradients could meet an infinite input.
        const int64_t whole = args.cols * kVector;
        for (int64_t tap = 0; tap < taps; ++tap) {
          const float* const values = args.input + strip.offsets[tap] + whole;
          for (int64_t i = 0; i < rows * width - whole; ++i)
            args.weights[tap * kVector + i] += values[i] * args.output[whole + i];
        }
      }
    };
    for (int64_t index = parts * channels * task / tasks;
         index < parts * channels * (task + 1) / tasks; ++index) {
      const int64_t part = index / channels;
      std::fill_n(args.weights, taps * kVector, 0.0F);
      for (int64_t image = shape.batch * part / parts; image < shape.batch * (part + 1) / parts;
           ++image) {
        add_plane(image * channels + index % channels);
      }
      for (int64_t tap = 0; tap < taps; ++tap) {
        partial[index * taps + tap] =
            std::accumulate(args.weights + tap * kVector, args.weights + (tap + 1) * kVector, 0.0F);
      }
    }
  });
  std::copy_n(partial, channels * taps, sums);
  for (int64_t part = 1; part < parts; ++part) {
    std::transform(sums, sums + channels * taps, partial + part * channels * taps, sums,
                   std::plus<>());
  }
}

}  // namespace mp
