#include "int8/product.h"

#include <algorithm>
#include <numeric>

#include "formats/formats.h"
#include "gemm/partition.h"
#include "runtime/arithmetic.h"
#include "runtime/cpu.h"
#include "runtime/scratch.h"
#include "runtime/text.h"
#include "runtime/threads.h"

namespace mp {
namespace {

constexpr int64_t kSpareValues = 32;  // that finish_i8 may read beyond a row

// What the code of zero adds to each sum, negated: [span][channel]. Empty if that code is 0.
std::vector<int32_t> zero_offsets(const Context& context, const Coding& coding,
                                  const Int8Layer& layer) {
  if (coding.zero == 0) return {};
  const int64_t channels = layer.groups * layer.channels;
  std::vector<int32_t> offsets(ceil_div(layer.depth, kLongestSum) * channels);
  parallel_for(ceil_div(channels, MP_INT8_CHANNELS), context.threads, [&](int64_t piece) {
    const int64_t end = min(channels, (piece + 1) * MP_INT8_CHANNELS);
    for (int64_t channel = piece * MP_INT8_CHANNELS; channel < end; ++channel) {
      const int8_t* weights = layer.weights + channel * layer.depth;
      for (int64_t k = 0; k < layer.depth; k += kLongestSum) {
        offsets[k / kLongestSum * channels + channel] =
            -coding.zero *
            std::accumulate(weights + k, weights + min(layer.depth, k + kLongestSum), 0);
      }
    }
  });
  return offsets;
}

// One thread's work: it packs a run of rows once, and passes all its channels over them.
class Worker {
 public:
  Worker(const Context& context, const Coding& coding, const Int8Layer& layer,
         const Int8Output& output, const std::vector<int32_t>& offsets, int64_t max_rows)
      : backend_(context.backend),
        kernel_(*backend_.gemm_i8),
        coding_(coding),
        layer_(layer),
        output_(output),
        offsets_(offsets),
        blocks_(ceil_div(layer.depth, MP_INT8_BLOCK)),
        // An odd number of cache lines, so that the rows of a tile share no cache set.
        stride_((round_up(max_rows, 16) + kSpareValues) | 16) {
    packed_.lanes = kernel_.lanes;
    packed_.panels = max_rows / kernel_.lanes;
    packed_.panel_bytes = round_up(layer.depth, 64) * kernel_.lanes;
    packed_.scales_stride = stride_;
    packed_.codes = scratch_.take<uint8_t>(packed_.panels * packed_.panel_bytes);
    packed_.scales = scratch_.take_zeroed<float>((coding.is_grouped() ? blocks_ : 1) * stride_);
    if (coding.is_grouped()) {
      packed_.multipliers = scratch_.take<int32_t>(blocks_ * max_rows * kBlockGroups);
    }
    notes_ = scratch_.take<char>(blocks_ * packed_.panels * kernel_.note_bytes);
    sums_ = scratch_.take<int32_t>(MP_INT8_CHANNELS * stride_);
    // Zeroed, since a subnormal left in its padding would slow the arithmetic.
    if (layer.depth > coding.span()) {
      partial_ = scratch_.take_zeroed<float>(MP_INT8_CHANNELS * stride_);
    }
    workspace_ = scratch_.take<char>(int64_t{MP_INT8_CHANNELS} * MP_INT8_BLOCK);
    state_ = scratch_.take<char>(MP_UNIT_STATE_BYTES);
    if (kernel_.enter != nullptr) kernel_.enter(state_);
  }

  ~Worker() {
    if (kernel_.leave != nullptr) kernel_.leave(state_);
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // `channel` counts over all groups.
  void run(const CodeSource& source, int64_t row, int64_t rows, int64_t channel, int64_t channels) {
    source.pack(channel / layer_.channels, row, rows, packed_);
    for (int64_t block = 0; block < blocks_; ++block) {
      const mp_int8_panels input = panels(block, rows);
      kernel_.prepare(&input);
    }
    // Up to 32 rows, the widest built-in panel, reading the weights is the limit. 16 channels at a
    // time are few enough streams for the hardware prefetcher to follow.
    const int64_t step = rows <= 32 && blocks_ > 2 ? 16 : MP_INT8_CHANNELS;
    for (int64_t done = 0; done < channels; done += step) {
      const int64_t next = done + step < channels ? done + step : 0;
      multiply(row, rows, channel + done, min(step, channels - done), channel + next);
    }
  }

 private:
  [[nodiscard]] int64_t width() const { return layer_.groups * layer_.channels; }

  [[nodiscard]] char* destination(int64_t row, int64_t channel) const {
    const int64_t plane = max(output_.plane, 1);
    const int64_t index = (row / plane * width() + channel) * plane + row % plane;
    return advance(output_.data, index * size_of(output_.type));
  }

  [[nodiscard]] mp_int8_panels panels(int64_t block, int64_t rows) const {
    const int64_t panel = block * packed_.panels;
    return {
        packed_.codes + block * MP_INT8_BLOCK * packed_.lanes,
        coding_.is_grouped() ? packed_.multipliers + panel * kBlockGroups * packed_.lanes : nullptr,
        notes_ + panel * kernel_.note_bytes,
        rows,
        min(MP_INT8_BLOCK, layer_.depth - block * MP_INT8_BLOCK),
        packed_.panel_bytes,
        coding_.is_unsigned() ? 1 : 0};
  }

  void multiply(int64_t row, int64_t rows, int64_t channel, int64_t channels,
                int64_t next_channel) {
    const bool scales = layer_.scales != nullptr;
    const int64_t span = scales ? coding_.span() : layer_.depth;
    for (int64_t k = 0; k < layer_.depth; k += MP_INT8_BLOCK) {
      const bool last = k + MP_INT8_BLOCK >= layer_.depth;
      const int8_t* weights = layer_.weights + channel * layer_.depth + k;
      const mp_multiply_i8_args args{
          panels(k / MP_INT8_BLOCK, rows),
          weights,
          sums_,
          channels,
          layer_.depth,
          stride_,
          k % span != 0 ? 1 : 0,
          workspace_,
          last ? layer_.weights + next_channel * layer_.depth : weights + MP_INT8_BLOCK,
          last ? destination(row, channel) : nullptr,
          (output_.plane > 0 ? 1 : width()) * size_of(output_.type),
          max(output_.plane, 1) * size_of(output_.type)};
      kernel_.multiply(&args);
      if (scales && (last || (k + MP_INT8_BLOCK) % span == 0)) {
        finish(row, rows, channel, channels, k / span, last);
      }
    }
    if (scales) return;
    const mp_transpose_args args{sums_,   destination(row, channel), channels, rows,
                                 stride_, layer_.channels,           4};
    backend_.transpose(&args);
  }

  void finish(int64_t row, int64_t rows, int64_t channel, int64_t channels, int64_t span,
              bool last) {
    const int64_t plane = output_.plane;
    for (int64_t done = 0, count = 0; done < rows; done += count) {
      const int64_t at = row + done;
      count = last && plane > 0 ? min(rows - done, plane - at % plane) : rows;
      const mp_finish_i8_args args{
          sums_ + done,
          partial_ != nullptr ? partial_ + done : nullptr,
          last ? destination(at, channel) : nullptr,
          channels,
          count,
          stride_,
          plane > 0 ? plane : width(),
          output_.type,
          plane > 0 ? 0 : 1,
          span > 0 ? 1 : 0,
          offsets_.empty() ? nullptr : offsets_.data() + span * width() + channel,
          layer_.scales + channel,
          packed_.scales + (coding_.is_grouped() ? span * stride_ : 0) + done,
          layer_.bias != nullptr ? layer_.bias + channel : nullptr};
      backend_.finish_i8(&args);
    }
  }

  const Backend& backend_;
  const mp_int8_kernel& kernel_;
  const Coding& coding_;
  const Int8Layer& layer_;
  const Int8Output& output_;
  const std::vector<int32_t>& offsets_;
  const int64_t blocks_, stride_;
  Scratch scratch_;
  PackedRows packed_{};
  char *notes_, *workspace_, *state_;
  int32_t* sums_;
  float* partial_ = nullptr;
};

}  // namespace

Coding::Coding(const mp_int8_kernel& kernel, mp_int8_rule rule, float scale, int32_t zero_point)
    : rule(rule), scale(scale) {
  if (zero_point == kSigned) return;
  // Kernels on vpmaddubsw are fastest when the code of zero is small.
  if (kernel.takes_unsigned != 0 && zero_point < 64) least = 0;
  zero = zero_point + least;
}

mp_round_i8_args Coding::arguments(const void* values, mp_dtype type) const {
  mp_round_i8_args args{};
  args.src = values;
  args.src_type = type;
  args.rule = rule;
  args.scale = scale;
  args.zero = zero;
  args.least = least;
  return args;
}

void multiply_codes(const Context& context, const CodeSource& source, const Coding& coding,
                    int64_t rows, const Int8Layer& layer, const Int8Output& output) {
  const int64_t lanes = context.backend.gemm_i8->lanes;
  const std::vector<int32_t> offsets = zero_offsets(context, coding, layer);
  const Partition parts = partition({layer.groups, rows, layer.channels, layer.depth}, lanes, 16,
                                    context.threads, false);
  // The packed rows take half of L2 while the weights stream past them. At 64 rows each weight
  // is used often enough to repay its copy, and at 256 the sums of 64 channels take 64 KB.
  const int64_t limit = std::clamp<int64_t>(this_cpu().l2_bytes / 2 / layer.depth, 64, 256);
  const int64_t piece = even_piece(parts.rows, limit, lanes);
  // Each piece is a task, so that a slower core takes fewer.
  parallel_for(parts.tiles() * ceil_div(parts.rows, piece), context.threads, [&](int64_t task) {
    const Tile tile = parts.tile(task % parts.tiles());
    const int64_t done = task / parts.tiles() * piece;
    if (done >= tile.rows) return;
    Worker(context, coding, layer, output, offsets, piece)
        .run(source, tile.row + done, min(piece, tile.rows - done),
             tile.batch * layer.channels + tile.col, tile.cols);
  });
}

void trace_int8(const Context& context, const Coding& coding, bool is_gemv) {
  if (context.traces == nullptr) return;
  const Backend& backend = context.backend;
  std::string reason =
      coding.is_grouped() ? "exact int8 sums, with a scale for each 32 inputs" : "exact int8 sums";
  if (is_gemv) reason += "; few rows, so the weights are read in place";
  std::vector<std::string> borrowed;
  if (backend.borrows(Entry::round_i8)) borrowed.emplace_back("round_i8");
  if (backend.borrows(Entry::finish_i8) && !is_gemv) borrowed.emplace_back("finish_i8");
  if (backend.borrows(Entry::gemm_i8)) borrowed.emplace_back("gemm_i8");
  if (!borrowed.empty()) reason += " (borrows " + join(borrowed) + " from " + backend.lender + ")";
  context.traces->push_back({backend.gemm_i8->name, backend.name, reason, 0.0});
}

}  // namespace mp
