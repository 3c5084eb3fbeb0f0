#include "gemm/int4.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/scratch.h"
#include "base/threads.h"

namespace mp {
namespace {

int64_t groups_of(const mp_int4_panels& weights) {
  return ceil_div(weights.depth, weights.group_depth);
}

int64_t panel_bytes_of(const mp_int4_panels& weights) {
  return MP_INT4_PANEL_BYTES(groups_of(weights), weights.depth);
}

mp_int4_panels panels_in(const mp_int4_panels& all, const Window& window) {
  return some_panels(all, window.row / MP_PANEL_COLS, ceil_div(window.rows, MP_PANEL_COLS));
}

// Rows as the two entries take them.
struct PieceRows {
  PieceRows(const Backend& backend, const Values& input, int64_t rows, int64_t depth, bool rounds,
            Scratch& scratch)
      : pieces(ceil_div(depth, 32)),
        row_bytes(32 * pieces * (rounds ? 1 : 4)),
        x(scratch.take<char>(rows * row_bytes)),
        totals(scratch.take<float>(rows * pieces)),
        steps(rounds ? scratch.take<float>(rows * pieces) : nullptr) {
    rounds ? round(backend, input, rows, depth) : widen(backend, input, rows, depth);
  }

  const int64_t pieces, row_bytes;
  char* const x;
  float* const totals;
  float* const steps;

 private:
  void round(const Backend& backend, const Values& input, int64_t rows, int64_t depth) const {
    constexpr int64_t kBlockPieces = MP_INT8_BLOCK / MP_INT8_GROUP;
    const int64_t blocks = ceil_div(pieces, kBlockPieces);
    Scratch scratch;
    mp_round_i8_args args{input.data,
                          reinterpret_cast<uint8_t*>(x),
                          rows,
                          depth,
                          depth,
                          row_bytes,
                          input.type,
                          MP_GROUP_SCALES,
                          1.0F,
                          0,
                          -128,
                          scratch.take<float>(blocks * rows),
                          scratch.take<int32_t>(rows * blocks * kBlockPieces),
                          rows,
                          blocks * kBlockPieces};
    backend.round_i8(&args);
    const auto* codes = reinterpret_cast<const int8_t*>(x);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t piece = 0; piece < pieces; ++piece, codes += 32) {
        totals[row * pieces + piece] =
            static_cast<float>(std::accumulate(codes, codes + 32, 0)) / 16;
        steps[row * pieces + piece] =
            static_cast<float>(args.multipliers[row * args.multipliers_stride + piece]) *
            args.scales[piece / kBlockPieces * rows + row];
      }
    }
  }

  void widen(const Backend& backend, const Values& input, int64_t rows, int64_t depth) const {
    std::memset(x, 0, rows * row_bytes);
    auto* values = reinterpret_cast<float*>(x);
    input.widen(backend, 0, rows, depth, depth, values, 32 * pieces);
    for (int64_t at = 0; at < rows * pieces; ++at, values += 32) {
      totals[at] = std::accumulate(values, values + 32, 0.0F) / 16;
    }
  }
};

Trace trace_in_place(const Backend& backend, bool rounds) {
  return {rounds ? "multiply_i4_" + backend.owner_of(Entry::multiply_i4)
                 : "few_rows_i4_" + backend.owner_of(Entry::few_rows_i4),
          backend.name, "a few rows read 4-bit weights in place", 0.0};
}

// Writes w(n, k) of the window, whose rows are channels, to to[k * stride + n].
void decode_window(const mp_backend& backend, const mp_int4_panels& weights, const Window& window,
                   float* to, int64_t stride) {
  const int64_t end = window.k + window.depth;
  for (int64_t row = window.row; row < window.row + window.rows;) {
    const mp_int4_panels panel = some_panels(weights, row / MP_PANEL_COLS, 1);
    const uint8_t* const lines = panel.codes + MP_INT4_ZERO_BYTES(groups_of(weights));
    const Values stored_scales{panel.scales, panel.scale_type, panel.scale_type};
    const int64_t skipped = row % MP_PANEL_COLS;
    const int64_t count = min(MP_PANEL_COLS - skipped, window.row + window.rows - row);
    for (int64_t k = window.k; k < end;) {
      const int64_t group = k / weights.group_depth;
      float scales[MP_PANEL_COLS];
      float zeros[MP_PANEL_COLS];
      stored_scales.widen(backend, group * MP_PANEL_COLS, 1, MP_PANEL_COLS, 0, scales, 0);
      for (int64_t n = 0; n < MP_PANEL_COLS; ++n) {
        zeros[n] = static_cast<float>(panel.codes[group * MP_PANEL_COLS + n]) / 16;
      }
      for (; k < min(end, (group + 1) * weights.group_depth); ++k) {
        int32_t words[MP_PANEL_COLS];
        float values[MP_PANEL_COLS];
        std::memcpy(words, lines + k / 8 * sizeof(words), sizeof(words));
        const auto shift = static_cast<int>(k % 4 * 8 + (k & 4));
        for (int64_t n = 0; n < MP_PANEL_COLS; ++n) {
          values[n] = scales[n] * (static_cast<float>(words[n] >> shift & 15) - zeros[n]);
        }
        float* const line = to + (k - window.k) * stride + row - window.row;
        count == MP_PANEL_COLS ? std::copy_n(values, MP_PANEL_COLS, line)
                               : std::copy_n(values + skipped, count, line);
      }
    }
    row += count;
  }
}

}  // namespace

mp_int4_panels some_panels(const mp_int4_panels& all, int64_t first, int64_t count) {
  mp_int4_panels part = all;
  part.codes += first * panel_bytes_of(all);
  part.scales =
      advance(all.scales, first * groups_of(all) * MP_PANEL_COLS * size_of(all.scale_type));
  part.panels = count;
  return part;
}

void multiply_in_place(const Context& context, const Values& input, int64_t rows, bool rounds,
                       const mp_int4_panels& weights, int64_t channels, const Sink& out) {
  constexpr int64_t kRunCols = 256;         // of sums that are stored together
  constexpr int64_t kTaskProducts = 49152;  // to be worth a thread
  constexpr int64_t kNearBytes = 16384;     // of weights that several groups of rows read
  const Backend& backend = context.backend;
  Scratch scratch;
  const PieceRows all(backend, input, rows, weights.depth, rounds, scratch);
  const int64_t tasks =
      std::clamp<int64_t>(rows * channels * weights.depth / kTaskProducts, 1, context.threads);
  const int64_t task_cols = round_up(ceil_div(channels, tasks), MP_PANEL_COLS);
  const int64_t step =
      rows == 1 ? kRunCols : max(1, kNearBytes / panel_bytes_of(weights)) * MP_PANEL_COLS;
  parallel_for(ceil_div(channels, task_cols), context.threads, [&](int64_t task) {
    alignas(64) float sums[kInt4InPlaceRows][kRunCols];
    const int64_t end = min(channels, (task + 1) * task_cols);
    for (int64_t first = task * task_cols; first < end; first += kRunCols) {
      const int64_t cols = min(kRunCols, end - first);
      for (int64_t col = 0; col < cols; col += step) {
        for (int64_t row = 0; row < rows; row += MP_INT4_ROWS) {
          const mp_multiply_i4_args args{
              panels_in(weights, {0, first + col, min(step, cols - col), 0, 0}),
              all.x + row * all.row_bytes,
              all.totals + row * all.pieces,
              rounds ? all.steps + row * all.pieces : nullptr,
              sums[row] + col,
              min(MP_INT4_ROWS, rows - row),
              32 * all.pieces,
              kRunCols};
          (rounds ? backend.multiply_i4 : backend.few_rows_i4)(&args);
        }
      }
      out.store(backend, {0, 0, rows, first, cols}, sums[0], kRunCols);
    }
  });
  if (context.traces != nullptr) context.traces->push_back(trace_in_place(backend, rounds));
}

WidenedSource::WidenedSource(const mp_int4_panels& weights)
    : Source({MP_I8, MP_I8}), weights_(weights) {
  widens = true;
}

Bytes WidenedSource::memory(const Window& window) const {
  const mp_int4_panels part = panels_in(weights_, window);
  return {advance(part.codes, 0), 1, part.panels * panel_bytes_of(part), 0};
}

void WidenedSource::widen(const mp_backend& backend, const Window& window, char* panels,
                          int64_t panel_bytes, float* factors) const {
  const mp_widen_i4_args args{panels_in(weights_, window), reinterpret_cast<uint8_t*>(panels),
                              panel_bytes, factors};
  backend.widen_i4(&args);
}

DecodedSource::DecodedSource(const mp_int4_panels& weights, bool rows_are_channels)
    : Source({MP_F32, MP_F32, rows_are_channels}), weights_(weights) {
  rescales = true;
}

mp_block DecodedSource::read(const mp_backend& backend, const Window& window, mp_dtype /*type*/,
                             void* staging) const {
  const Window part =
      transposed ? window : Window{0, window.k, window.depth, window.row, window.rows};
  const int64_t stride = staging_stride(part.rows);
  decode_window(backend, weights_, part, static_cast<float*>(staging), stride);
  return {staging, window.rows, window.depth, stride, MP_F32, transposed ? 1 : 0};
}

void decode_int4(const Context& context, const mp_int4_panels& weights, int64_t channels,
                 float* to) {
  const int64_t depth = weights.depth;
  parallel_for(weights.panels, context.threads, [&](int64_t panel) {
    Scratch scratch;
    auto* const lines = scratch.take<float>(depth * MP_PANEL_COLS);
    const int64_t row = panel * MP_PANEL_COLS;
    const int64_t rows = min(MP_PANEL_COLS, channels - row);
    decode_window(context.backend, weights, {0, row, rows, 0, depth}, lines, MP_PANEL_COLS);
    const mp_transpose_args args{lines, to + row * depth, depth, rows, MP_PANEL_COLS, depth, 4};
    context.backend.transpose(&args);
  });
}

}  // namespace mp
