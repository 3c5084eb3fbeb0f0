#include "ops/conv/indirect_gradient.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "base/arithmetic.h"
#include "base/cpu.h"
#include "base/formats.h"
#include "base/threads.h"
#include "gemm/guard.h"
#include "ops/conv/indirect.h"
#include "ops/conv/pixels.h"

namespace mp {
namespace {

constexpr int64_t kPairedBytes = 192 << 10;
constexpr int64_t kMaxPairedBytes = 1 << 20;
constexpr int64_t kLeastImagePositions = 128;  // of an image, which share each pass over the sums
constexpr int64_t kPartProducts = 1 << 20;     // fewer do not repay waking a thread

// The sums are [entry of a filter][filter], and each thread has its own.
struct Layout {
  explicit Layout(const ConvShape& shape)
      : down(shape.axes[1]),
        across(shape.axes[2]),
        channels(shape.in_channels),
        filters(shape.out_channels),
        entries(channels * shape.taps()),
        stride(round_up(filters, 16)),
        pitch(max(span(across, across.out), across.padding + across.in)),
        rows(even_piece(down.out, max(kPairedBytes / (band_bytes(2) - band_bytes(1)), 1), 1)) {}

  // How many padded inputs some results read.
  static int64_t span(const Axis& axis, int64_t count) {
    return (count - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
  }

  [[nodiscard]] int64_t band_bytes(int64_t count) const {
    return 4 * (span(down, count) * pitch * channels +
                count * across.out * round_up(filters, kPanelCols));
  }

  const Axis down, across;
  const int64_t channels, filters, entries, stride, pitch;
  const int64_t rows;  // of results in a band
};

// One thread's work.
class Summer {
 public:
  Summer(const Backend& backend, const ConvShape& shape, const Layout& layout, float* sums,
         Scratch& scratch)
      : backend_(backend),
        layout_(layout),
        batch_(shape.batch),
        panel_(layout.rows * layout.across.out * kPanelCols),
        // The columns outside the image are never written again.
        inputs_(scratch.take_zeroed<uint32_t>(Layout::span(layout.down, layout.rows) *
                                              layout.pitch * layout.channels)),
        gradients_(scratch.take_zeroed<uint32_t>(ceil_div(layout.filters, kPanelCols) * panel_)),
        runs_(scratch.take<mp_run>(layout.rows)) {
    const auto& [down, across] = std::tie(layout.down, layout.across);
    auto* const rows = scratch.take<int64_t>(layout.entries);
    auto* const targets = scratch.take<int64_t>(layout.entries);
    std::iota(targets, targets + layout.entries, 0);
    for (int64_t tap = 0; tap < shape.taps(); ++tap) {
      const int64_t pixel = tap / across.kernel * down.dilation * layout.pitch +
                            tap % across.kernel * across.dilation;
      for (int64_t i = 0; i < layout.channels; ++i)
        rows[tap * layout.channels + i] = 4 * (pixel * layout.channels + i);
    }
    for (int64_t row = 0; row < layout.rows; ++row) {
      runs_[row] = {4 * row * down.stride * layout.pitch * layout.channels,
                    4 * row * across.out * kPanelCols, across.out};
    }
    args_ = {inputs_,
             gradients_,
             rows,
             targets,
             runs_,
             0,
             4 * across.stride * layout.channels,
             4 * panel_,
             sink_into(sums, MP_F32, layout.entries, layout.filters, layout.stride),
             nullptr,
             0};
  }

  // Some rows of results, of this image and the next. Returns false if the unit could flush.
  bool add(const Values& gradient, const Values& input, int64_t image, Span rows) {
    const auto& [down, across] = std::tie(layout_.down, layout_.across);
    const int64_t line = layout_.pitch * layout_.channels;
    const int64_t top = rows.first * down.stride - down.padding;
    const int64_t height = Layout::span(down, rows.count);
    const int64_t begin = std::clamp<int64_t>(-top, 0, height);
    const int64_t end = std::clamp(down.in - top, begin, height);
    std::fill(inputs_, inputs_ + begin * line, 0);
    std::fill(inputs_ + end * line, inputs_ + height * line, 0);
    const int64_t length = across.in * layout_.channels;
    const uint16_t input_smallest =
        pair(input, image, down.in * length, (top + begin) * length,
             {nullptr, nullptr, inputs_ + begin * line + across.padding * layout_.channels,
              end - begin, length, length, line, kPanelCols, nullptr});
    const int64_t results = across.out * layout_.filters;
    const uint16_t gradient_smallest =
        pair(gradient, image, down.out * results, rows.first * results,
             {nullptr, nullptr, gradients_, rows.count * across.out, layout_.filters,
              layout_.filters, kPanelCols, panel_, nullptr});
    if (may_flush(input_smallest, gradient_smallest)) return false;
    args_.run_count = rows.count;
    backend_.indirect_bf16->multiply(&args_);
    args_.sink.addend = static_cast<const float*>(args_.sink.dst);
    args_.sink.addend_stride = args_.sink.dst_stride;
    return true;
  }

 private:
  // From the value at `first` on, in images of `size` values. Returns their least magnitude.
  uint16_t pair(const Values& images, int64_t image, int64_t size, int64_t first,
                mp_pair_args args) const {
    uint16_t smallest = kNothingSmall;
    const int64_t count = args.rows * args.cols;
    if (count == 0) return smallest;
    Scratch scratch;
    args.first = read_bf16(backend_, images, image * size + first, count, scratch);
    args.second = image + 1 < batch_
                      ? read_bf16(backend_, images, (image + 1) * size + first, count, scratch)
                      : scratch.take_zeroed<uint16_t>(count);
    args.smallest = &smallest;
    backend_.indirect_bf16->pair(&args);
    return smallest;
  }

  const Backend& backend_;
  const Layout& layout_;
  const int64_t batch_, panel_;
  uint32_t* const inputs_;
  uint32_t* const gradients_;
  mp_run* const runs_;
  mp_indirect_args args_;
};

bool suits(const Backend& backend, const ConvShape& shape, const Values& gradient,
           const Values& input) {
  const Walks walks = forward_walks(shape);
  const auto suits_axis = [](const Axis& axis) {
    return axis.stride <= axis.kernel && axis.padding <= axis.in &&
           axis.dilation <= kMaxPairedBytes / axis.kernel;
  };
  // An image with no partner takes the time of two.
  const bool has_pairs = shape.batch % 2 == 0 ? shape.batch > 0 : shape.batch >= 7;
  return backend.indirect_bf16 != nullptr && shape.groups == 1 && has_pairs &&
         holds(MP_BF16, gradient.format) && suits_pixels(walks, input, input_channels(shape)) &&
         walks.positions() >= kLeastImagePositions &&
         std::all_of(shape.axes.begin(), shape.axes.end(), suits_axis);
}

}  // namespace

bool indirect_weight_gradient(const Context& context, const ConvShape& shape,
                              const Values& gradient, const Values& input, const Sink& filters) {
  const Backend& backend = context.backend;
  if (!suits(backend, shape, gradient, input)) return false;
  const Layout layout(shape);
  const int64_t count = layout.entries * layout.stride;
  if (4 * count > this_cpu().l2_bytes * 5 / 8 || layout.band_bytes(layout.rows) > kMaxPairedBytes)
    return false;
  const int64_t bands = ceil_div(layout.down.out, layout.rows);
  const int64_t pieces = ceil_div(shape.batch, 2) * bands;
  const int64_t products = shape.batch * layout.down.out * layout.across.out * count;
  const int64_t parts = std::clamp<int64_t>(products / kPartProducts, 1, context.threads);
  // The product shares out few images better.
  if (pieces < parts) return false;
  Scratch shared;
  auto* const sums = shared.take<float>(parts * count);
  std::atomic<bool> is_sure = true;
  const auto sum_part = [&](int64_t part) {
    Scratch scratch;
    Summer summer(backend, shape, layout, sums + part * count, scratch);
    for (int64_t i = pieces * part / parts; is_sure && i < pieces * (part + 1) / parts; ++i) {
      const int64_t row = i % bands * layout.rows;
      if (!summer.add(gradient, input, i / bands * 2,
                      {row, min(layout.rows, layout.down.out - row)}))
        is_sure = false;
    }
  };
  // In a fixed order, so that the bits are the same in every run.
  const auto finish = [&](int64_t block) {
    if (!is_sure) return;
    const int64_t entries = min(64, layout.entries - 64 * block);
    float* const total = sums + 64 * block * layout.stride;
    for (int64_t part = 1; part < parts; ++part) {
      for (float* row = total; row < total + entries * layout.stride; row += layout.stride)
        std::transform(row, row + layout.filters, row + part * count, row, std::plus<>());
    }
    TransposingSink(filters).store(backend, {0, 64 * block, entries, 0, layout.filters}, total,
                                   layout.stride);
  };
  run_phases({{parts, sum_part}, {ceil_div(layout.entries, 64), finish}},
             parts > 1 ? context.threads : 1);
  if (is_sure && context.traces != nullptr) context.traces->push_back(indirect_trace(backend));
  return is_sure;
}

}  // namespace mp
