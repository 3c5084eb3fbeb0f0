#include "ops/conv/scatter.h"

#include "base/arithmetic.h"
#include "base/threads.h"
#include "ops/conv/image_sink.h"
#include "ops/conv/patches.h"

namespace mp {
namespace {

// A thread adds into fp32 images: 8 MB at most, and 256 KB, which suits L2, where they are small.
constexpr int64_t kMaxImageValues = int64_t{2} << 20;
constexpr int64_t kChunkValues = 65536;

// Adds into fp32 images, channels first, that start at `first_image`. Rows are a filter's
// entries and columns are positions.
class AddingSink : public Sink {
 public:
  AddingSink(const ConvShape& shape, float* images, int64_t first_image)
      : shape_(shape), walks_(forward_walks(shape)), images_(images), first_image_(first_image) {
    const auto& [depth, height, width] = walks_.axes();
    for (int64_t entry = 0; entry < shape.in_channels * shape.taps(); ++entry) {
      const int64_t tap = shape.channels_last ? entry / shape.in_channels : entry % shape.taps();
      const int64_t col = width.first + tap % width.taps * width.spacing;
      entries_.push_back({shape.channels_last ? entry % shape.in_channels : entry / shape.taps(),
                          depth.first + tap / width.taps / height.taps * depth.spacing,
                          height.first + tap / width.taps % height.taps * height.spacing, col,
                          ceil_div(max(-col, 0), width.step),
                          ceil_div(max(width.extent - col, 0), width.step)});
    }
  }

  void store(const Backend& /*backend*/, const Tile& tile, const float* sums,
             int64_t stride) const override {
    const Walk& depth = walks_[0];
    const Walk& height = walks_[1];
    const Walk& width = walks_[2];
    walks_.for_each_row(tile.col, tile.cols, [&](const PositionRun& run) {
      for (int64_t i = 0; i < tile.rows; ++i) {
        const Entry& entry = entries_[tile.row + i];
        const int64_t slice = run.slice * depth.step + entry.slice;
        const int64_t row = run.row * height.step + entry.row;
        if (!depth.reaches(slice) || !height.reaches(row)) continue;
        const int64_t begin = max(run.col, entry.begin);
        const int64_t channel = (run.image - first_image_) * shape_.in_channels + entry.channel;
        const int64_t row_start =
            ((channel * depth.extent + slice) * height.extent + row) * width.extent;
        add(sums + i * stride + run.index + begin - run.col,
            min(run.col + run.count, entry.end) - begin,
            row_start + begin * width.step + entry.col);
      }
    });
  }

 private:
  // Where an entry lands, and the positions along a row for which that is inside the image.
  struct Entry {
    int64_t channel, slice, row, col, begin, end;
  };

  void add(const float* __restrict from, int64_t count, int64_t target) const {
    const int64_t step = walks_[2].step;
    if (step == 1) {
      for (int64_t i = 0; i < count; ++i) images_[target + i] += from[i];
    } else {
      for (int64_t i = 0; i < count; ++i) images_[target + i * step] += from[i];
    }
  }

  const ConvShape& shape_;
  const Walks walks_;
  float* const images_;
  const int64_t first_image_;
  std::vector<Entry> entries_;
};

}  // namespace

bool prefers_scatter(const ConvShape& shape) {
  return shape.groups == 1 && shape.taps() > 1 && shape.in_channels <= 16 &&
         shape.in_channels < shape.out_channels && forward_walks(shape).positions() > 0 &&
         shape.in_channels * input_walks(shape).positions() <= kMaxImageValues;
}

void scatter_input_gradient(const Context& context, const ConvShape& shape, const Values& gradient,
                            const Values& weight, const Output& out) {
  const Backend& backend = context.backend;
  const int64_t entries = shape.in_channels * shape.taps();
  const int64_t positions = forward_walks(shape).positions();
  const int64_t plane = input_walks(shape).positions();
  const MatrixSource filters(weight, 1, entries);
  const PatchSource gradients(gradient, output_channels(shape), output_walks(shape),
                              PatchSource::Rows::kPositions);
  const ImageSink images(out, input_channels(shape), input_walks(shape));
  const TransposingSink transposed_images(images);
  const Sink& sink = shape.channels_last ? static_cast<const Sink&>(transposed_images) : images;

  const int64_t image_values = shape.in_channels * plane;
  const int64_t chunk =
      min(ceil_div(kChunkValues, image_values), ceil_div(shape.batch, context.threads));
  parallel_for(ceil_div(shape.batch, chunk), context.threads, [&](int64_t index) {
    const int64_t first = index * chunk;
    const int64_t count = min(chunk, shape.batch - first);
    Scratch scratch;
    auto* sums = scratch.take_zeroed<float>(count * image_values);
    // The first chunk stands for all in the trace.
    multiply_tile({backend, 1, context.exact, index == 0 ? context.traces : nullptr},
                  {filters, gradients, AddingSink(shape, sums, first), 1, entries,
                   shape.batch * positions, shape.out_channels},
                  {0, 0, entries, first * positions, count * positions});
    for (int64_t image = 0; image < count; ++image) {
      sink.store(backend, {0, 0, shape.in_channels, (first + image) * plane, plane},
                 sums + image * image_values, plane);
    }
  });
}

}  // namespace mp
