#include "gemm/cell.h"

#include <utility>

#include "base/formats.h"
#include "gemm/legacy.h"
#include "gemm/recompute.h"

namespace mp {
namespace {

constexpr int64_t kRunCols = 256;  // of sums that are stored while they are in L1

// Has a multiply prefetch the start of some memory, and drops the `bytes` that it will get through.
void hand_over(Bytes& memory, int64_t bytes, mp_multiply_args& args) {
  args.upcoming = memory.begin;
  if (memory.lines == 1) {
    memory = {memory.begin + bytes, memory.length > bytes ? 1 : 0, memory.length - bytes, 0};
    return;
  }
  const bool is_aligned = (reinterpret_cast<uintptr_t>(memory.begin) | memory.stride) % 64 == 0;
  args.upcoming_line_bytes = round_up(memory.length, 64) + (is_aligned ? 0 : 64);
  args.upcoming_stride = memory.stride;
  const int64_t lines = max(1, bytes / args.upcoming_line_bytes);
  memory.begin += lines * memory.stride;
  memory.lines -= lines;
}

// Drops the lines that it has fetched.
void prefetch_for_writing(Bytes& memory, int64_t lines) {
  for (; lines > 0 && memory.lines > 0; --lines, --memory.lines, memory.begin += memory.stride) {
    for (int64_t at = 0; at < memory.length + 63; at += 64)
      __builtin_prefetch(memory.begin + at, 1, 2);
  }
}

}  // namespace

Multiplier::Multiplier(const Backend& backend, const Plan& plan, const Product& product,
                       Scratch& scratch)
    : backend_(backend),
      route_(plan.route),
      product_(product),
      fuses_(route_.unit == Unit::kBf16 && backend.direct_bf16 != nullptr &&
             !owns_sink_alone(backend)),
      run_cols_(fuses_ ? plan.cols.piece : even_piece(plan.cols.piece, kRunCols, route_.nr)),
      run_rows_(route_.mr * max(1, kRunCols / max(run_cols_, 32))),
      run_stride_(odd_stride(run_cols_)),
      run_sums_(route_.unit == Unit::kInt8 ? nullptr
                                           : scratch.take<float>(run_rows_ * run_stride_)),
      unit_(backend, route_.kernel) {}

void Multiplier::multiply(Cell& cell, const Panels& a, const Panels& b, const Step& step) {
  cell.guard.add_block(a, b, step.depth);
  // Sums that need no judging go to the sink as soon as they are ready.
  const bool stores = step.last && cell.guard.is_sure() && !product_.out.transposes;
  const Work work{cell, a, b, step, stores};
  const Tile& tile = cell.guard.tile();
  if (route_.unit == Unit::kInt8) {
    multiply_integers(work);
  } else {
    for (int64_t row = 0; row < tile.rows; row += run_rows_) {
      for (int64_t col = 0; col < tile.cols; col += run_cols_) multiply_run(work, row, col);
    }
  }
  if (step.last && !stores) finish(cell);
}

void Multiplier::multiply_integers(const Work& work) {
  const auto& [cell, a, b, step, stores] = work;
  const Tile& tile = cell.guard.tile();
  mp_multiply_codes_args args{a.data,
                              reinterpret_cast<const uint8_t*>(b.data),
                              product_.rotates() ? round_up(step.depth, 32) : step.depth,
                              b.panel_bytes,
                              {},
                              upcoming.begin,
                              upcoming.length / ceil_div(tile.rows, route_.mr),
                              stores ? product_.out.hint(tile) : mp_hint{}};
  const bool is_direct = stores && product_.out.describe(tile, args.sink);
  if (!is_direct) args.sink = sink_into(cell.sums, MP_F32, tile.rows, tile.cols, cell.stride);
  if (b.factors == nullptr) args.sink.dst_type = MP_I32;
  fold(work, 0, 0, args.sink);
  // Transposed sums go to short pieces of many lines, which no hardware prefetcher foresees.
  Bytes place = step.last ? product_.out.memory(tile) : Bytes{};
  const int64_t lines_each = ceil_div(place.lines, ceil_div(tile.rows, route_.mr));
  for (int64_t row = 0; row < tile.rows; row += route_.mr) {
    prefetch_for_writing(place, lines_each);
    args.sink.rows = min(route_.mr, tile.rows - row);
    multiply_codes(backend_, args);
    args.a = advance(args.a, a.panel_bytes);
    args.upcoming += args.upcoming_bytes;
    for (const char*& each : args.hint.places) {
      if (each != nullptr) each += route_.mr * args.hint.row_bytes;
    }
    void* const sums = args.sink.dst;
    skip_rows(args.sink, args.sink.rows);
    if (!stores || is_direct) continue;
    // At once, and the next panel's sums take the same place, so that they stay in L1.
    product_.out.store(backend_, {tile.batch, tile.row + row, args.sink.rows, tile.col, tile.cols},
                       cell.sums, cell.stride);
    args.sink.dst = sums;
  }
}

void Multiplier::fold(const Work& work, int64_t row, int64_t col, mp_sink_args& sink) {
  if (work.a.factors != nullptr) sink.row_scales = work.a.factors + row;
  if (work.b.factors != nullptr) sink.col_scales = work.b.factors + col;
  if (!work.step.first) sink.addend = work.cell.sums + row * work.cell.stride + col;
  sink.addend_stride = work.cell.stride;
}

void Multiplier::multiply_run(const Work& work, int64_t row, int64_t col) {
  const auto& [cell, a, b, step, stores] = work;
  const Tile& tile = cell.guard.tile();
  const Tile run{tile.batch, tile.row + row, min(run_rows_, tile.rows - row), tile.col + col,
                 min(run_cols_, tile.cols - col)};
  // A block with factors is summed apart, and then folded into the cell.
  const bool folds = a.factors != nullptr || b.factors != nullptr;
  const bool is_brief = stores && step.first && !folds;
  float* const sums = is_brief ? run_sums_ : cell.sums + row * cell.stride + col;
  const int64_t stride = is_brief ? run_stride_ : cell.stride;
  mp_sink_args place;
  const bool is_direct = stores && fuses_ && !folds && product_.out.describe(run, place);
  const bool has_sink = is_direct || folds;
  mp_sink_args sink = is_direct ? place : sink_into(sums, MP_F32, run.rows, run.cols, stride);
  if (folds) fold(work, row, col, sink);

  mp_multiply_args args{};
  args.b = b.data + col / route_.nr * b.panel_bytes;
  args.b_panel_bytes = b.panel_bytes;
  if (b.stats.step != nullptr) args.b_scale = b.stats.step + col;
  args.cols = run.cols;
  args.depth = step.depth;
  args.c_stride = folds ? run_stride_ : stride;
  args.accumulate = step.first || folds ? 0 : 1;
  const mp_hint hint = step.last ? product_.out.hint(run) : mp_hint{};
  args.hint_row_bytes = hint.row_bytes;
  args.hint_col_bytes = hint.col_bytes;
  const int64_t height = is_unpacked_f32(a) ? run.rows : route_.mr;
  for (int64_t first = 0; first < run.rows; first += height) {
    args.rows = sink.rows = min(height, run.rows - first);
    args.c = folds ? run_sums_ : sums + first * stride;
    if (hint.places[0] != nullptr) args.hint = hint.places[0] + first * hint.row_bytes;
    multiply_panel(a, row + first, args, has_sink ? &sink : nullptr);
    if (has_sink) skip_rows(sink, args.rows);
  }
  if (stores && !is_direct) product_.out.store(backend_, run, sums, stride);
  if (step.last && !stores) cell.guard.measure(backend_, run, sums, stride);
}

void Multiplier::multiply_panel(const Panels& a, int64_t row, mp_multiply_args& args,
                                const mp_sink_args* sink) {
  const bool stays = a.stride != 0 && (is_unpacked_f32(a) || args.rows == route_.mr);
  args.a = stays           ? a.data + route_.bytes() * row * (a.transposed ? 1 : a.stride)
           : a.stride != 0 ? a.last
                           : a.data + row / route_.mr * a.panel_bytes;
  if (a.stats.step != nullptr) args.a_scale = a.stats.step + row;
  args.upcoming = advance(args.a, a.panel_bytes);
  args.upcoming_line_bytes = 0;
  if (upcoming.lines > 0) {
    const int64_t tiles = ceil_div(args.rows, route_.mr) * ceil_div(args.cols, route_.nr);
    hand_over(upcoming, tiles * 4 * args.depth * route_.bytes(), args);
  }
  if (is_unpacked_f32(a)) {
    const mp_direct_f32_args direct{args, a.stride, a.transposed ? 1 : 0};
    return backend_.direct_f32(&direct);
  }
  if (stays || (fuses_ && sink != nullptr)) {
    const mp_direct_args direct{args, stays ? a.stride : 0, fuses_ ? sink : nullptr};
    backend_.direct_bf16->multiply(&direct);
  } else {
    route_.kernel->multiply(&args);
  }
  if (sink == nullptr || fuses_) return;
  mp_sink_args folding = *sink;
  folding.sums = args.c;
  folding.sums_stride = args.c_stride;
  backend_.sink(&folding);
}

void Multiplier::finish(Cell& cell) {
  const Tile& tile = cell.guard.tile();
  Rejected rejected = cell.guard.rejected(backend_, product_, cell.sums, cell.stride);
  if (!rejected.cols.empty()) {
    for (int64_t& col : rejected.cols) col += tile.col;
    redo_cols(backend_, product_, tile, rejected.cols, cell.sums, cell.stride);
    redone_ += static_cast<int64_t>(rejected.cols.size()) *
               (tile.rows - static_cast<int64_t>(rejected.rows.size()));
  }
  int64_t first = 0;
  const auto store_until = [&](int64_t end) {
    if (end > first) {
      product_.out.store(backend_, {tile.batch, tile.row + first, end - first, tile.col, tile.cols},
                         cell.sums + first * cell.stride, cell.stride);
    }
    first = end + 1;
  };
  for (const int64_t row : rejected.rows) {
    store_until(row);
    failed_rows_.push_back(tile.row + row);
  }
  store_until(tile.rows);
  failed_tile_ = tile;
}

int64_t Multiplier::flush() {
  if (!failed_rows_.empty()) redo_rows(backend_, product_, failed_tile_, failed_rows_);
  redone_ += static_cast<int64_t>(failed_rows_.size()) * failed_tile_.cols;
  failed_rows_.clear();
  return std::exchange(redone_, 0);
}

}  // namespace mp
