#include "gemm/packed.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/formats.h"
#include "gemm/dither.h"
#include "gemm/guard.h"
#include "gemm/legacy.h"

namespace mp {
namespace {

// A staged piece is about 32 KB of fp32, the size of the smallest L1 cache. A transposed one aims
// at 24 KB, but its depth is rounded up to a multiple of 32, which makes 48 KB of 384 rows.
constexpr int64_t kPieceValues = 8192;
constexpr int64_t kTransposedPieceValues = 6144;
// Multiples of every built-in kernel's mr and nr. The integer route holds a piece's rows over a
// whole block of K, so it takes fewer.
constexpr int64_t kTransposedRows = 384;
constexpr int64_t kTransposedIntegerRows = 96;

// The rows of one panel.
int64_t width_of(const Route& route, Side side) {
  if (side == Side::kA) return route.mr;
  return route.unit == Unit::kInt8 ? MP_PANEL_COLS : route.nr;
}

int64_t panel_bytes(const Route& route, Side side, int64_t depth) {
  if (route.unit != Unit::kInt8) return width_of(route, side) * round_up(depth, 32) * route.bytes();
  return side == Side::kA ? MP_CODE_PANEL_BYTES(route.mr, depth) : weight_panel_bytes(depth);
}

// Whether A is used too few times to repay packing it for FMA.
bool is_narrow(const Plan& plan) {
  return plan.route.direct_cols > 0 && plan.a == Feed::kStreamed &&
         plan.cols.piece <= plan.route.direct_cols;
}

}  // namespace

Packed::Packed(const Plan& plan, Side side, int64_t pieces, Scratch& scratch)
    : pieces_(scratch.take<Panels>(pieces)) {
  const int64_t rows = side == Side::kA ? plan.rows.piece : plan.cols.piece;
  const int64_t depth = plan.depth.piece;
  const int64_t each = panel_bytes(plan.route, side, depth);
  const bool is_held = (side == Side::kA ? plan.a : plan.b) == Feed::kHeld;
  int64_t bytes = is_held ? 0 : rows / width_of(plan.route, side) * each;
  if (side == Side::kA && is_narrow(plan)) {
    bytes = max(staging_bytes(rows, depth), staging_bytes(depth, rows)) + 4 * 64;
  }
  const bool has_stats = plan.route.unit == Unit::kBlockInteger;
  const int64_t floats = round_up(has_stats ? 3 * rows + 2 * depth : rows, 16);
  char* const values = scratch.take<char>(pieces * bytes);
  auto* const numbers = scratch.take<float>(pieces * floats);
  for (int64_t piece = 0; piece < pieces; ++piece) {
    Panels& panels = *new (pieces_ + piece) Panels;
    panels.panel_bytes = each;
    panels.room = values + piece * bytes;
    float* const own = numbers + piece * floats;
    panels.factor_room = own + floats - rows;
    if (has_stats) panels.stats = {own + 2 * depth, own + 2 * depth + rows, own, own + depth};
  }
}

Packer::Packer(const Backend& backend, const Plan& plan, const Source& source, const Coding* coding,
               int64_t k, Side side, Scratch& scratch)
    : backend_(backend),
      plan_(plan),
      source_(source),
      coding_(coding),
      side_(side),
      width_(width_of(plan.route, side)),
      k_(k) {
  if (source_.is_packed || source_.widens) return;
  // A piece follows the source's lines, and is small enough to stay near the L1 cache.
  const int64_t depth = plan.depth.piece;
  if (rotates()) {
    piece_rows_ = std::lcm(width_, MP_ROTATED_ROWS);
    piece_depth_ = depth;
    if (!source_.in_place)
      staging_ = scratch.take<char>(
          max(staging_bytes(depth, piece_rows_), staging_bytes(piece_rows_, depth)));
    if (side == Side::kA) integers_ = scratch.take<int16_t>(piece_rows_ * depth / 2);
    return;
  }
  const bool integer = plan.route.unit == Unit::kBlockInteger;
  const int64_t transposed_rows = integer ? kTransposedIntegerRows : kTransposedRows;
  const int64_t rows = source_.transposed ? transposed_rows : max(1, kPieceValues / depth);
  piece_rows_ = even_piece(side == Side::kA ? plan.rows.piece : plan.cols.piece, rows, width_);
  piece_depth_ =
      source_.transposed ? min(round_up(kTransposedPieceValues / piece_rows_, 32), depth) : depth;
  if (coding_ == nullptr || !source_.in_place) {
    staging_ = scratch.take<char>(source_.transposed
                                      ? staging_bytes(integer ? depth : piece_depth_, piece_rows_)
                                      : staging_bytes(piece_rows_, depth));
  }
  if (integer || (coding_ != nullptr && side == Side::kA)) {
    integers_ =
        scratch.take<int16_t>(round_up(piece_rows_, integer ? 32 : 1) * staging_stride(depth));
  }
}

void Packer::pack(const Window& window, Panels& panels, bool may_stay) const {
  const Unit unit = plan_.route.unit;
  panels.data = panels.room;
  panels.stride = 0;
  panels.smallest = kNothingSmall;
  if (source_.factor_depth > 0 && unit != Unit::kFma) {
    panels.factors = source_.factors(window, panels.factor_room);
    if (unit != Unit::kInt8) panels.largest_factor = largest_magnitude(panels.factors, window.rows);
  }
  if (source_.is_packed) {
    panels.data = source_.panels(window);
    if (side_ == Side::kB) panels.panel_bytes = weight_panel_bytes(k_);
    return;
  }
  if (source_.widens) {
    panels.factors = panels.factor_room;
    return source_.widen(backend_, window, panels.room, panels.panel_bytes, panels.factor_room);
  }
  if (may_stay && (leave_in_place(window, panels) || leave_staged(window, panels))) return;
  if (unit == Unit::kBlockInteger) {
    std::fill(panels.stats.step + window.rows, panels.stats.step + round_up(window.rows, width_),
              0.0F);
    std::fill_n(panels.stats.k_energy, plan_.depth.piece, 0.0F);
    std::fill_n(panels.stats.k_residual, plan_.depth.piece, 0.0F);
  }
  for (int64_t row = 0; row < window.rows; row += piece_rows_) {
    const Window piece{window.batch, window.row + row, min(piece_rows_, window.rows - row),
                       window.k, window.depth};
    char* const to = panels.room + row / width_ * panels.panel_bytes;
    if (unit == Unit::kBlockInteger) {
      pack_integers(piece, panels, row, to);
    } else if (rotates()) {
      pack_rotated(piece, panels, row, to);
    } else if (unit == Unit::kInt8) {
      pack_codes(piece, panels, row, to);
    } else {
      pack_floats(piece, panels, to);
    }
  }
  if (unit == Unit::kBlockInteger) total_up(panels.stats, window.rows);
}

bool Packer::leave_staged(const Window& window, Panels& panels) const {
  if (!is_narrow(plan_)) return false;
  const mp_block rows = source_.read(backend_, window, MP_F32, panels.room);
  if (rows.data != panels.room) return false;  // the source's own memory lacks the padding
  panels.stride = rows.stride;
  panels.transposed = rows.transposed != 0;
  return true;
}

bool Packer::leave_in_place(const Window& window, Panels& panels) const {
  if (plan_.route.unit != Unit::kBf16 || backend_.direct_bf16 == nullptr || source_.transposed ||
      !source_.in_place || source_.cheapest_type != MP_BF16 || window.depth % 32 != 0) {
    return false;
  }
  mp_block rows = source_.read(backend_, window, MP_BF16, nullptr);
  // Rows that split cache lines load at half the rate. Those that fall into the same cache sets
  // come from L2 for each panel of B, which only a narrow block can afford.
  const bool is_aligned = (reinterpret_cast<uintptr_t>(rows.data) | 2 * rows.stride) % 64 == 0;
  if (!is_aligned || rows.stride == 0 || (2 * rows.stride % 2048 == 0 && plan_.cols.piece > 128))
    return false;
  rows.rows = window.rows / width_ * width_;
  if (rows.rows == 0) return false;
  backend_.direct_bf16->scan(&rows, &panels.smallest);
  panels.data = static_cast<const char*>(rows.data);
  panels.stride = rows.stride;
  panels.last = panels.room;
  if (rows.rows < window.rows) {
    pack_floats(
        {window.batch, window.row + rows.rows, window.rows - rows.rows, window.k, window.depth},
        panels, panels.room);
  }
  return true;
}

void Packer::pack_floats(const Window& window, Panels& panels, char* to) const {
  const Route& route = plan_.route;
  const bool is_bf16 = route.unit == Unit::kBf16;
  for (int64_t k = 0; k < window.depth; k += piece_depth_) {
    const Window piece{window.batch, window.row, window.rows, window.k + k,
                       min(piece_depth_, window.depth - k)};
    const mp_pack_args args{source_.read(backend_, piece, is_bf16 ? MP_BF16 : MP_F32, staging_),
                            to + panel_bytes(route, side_, k), panels.panel_bytes,
                            is_bf16 ? &panels.smallest : nullptr};
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only int8's route has no kernel
    (side_ == Side::kA ? route.kernel->pack_a : route.kernel->pack_b)(&args);
  }
}

// A plug-in's `quantize` may have no transposed form.
mp_block Packer::read_along_k(const Window& window) const {
  const mp_block block = source_.read(backend_, window, MP_BF16, staging_);
  if (block.transposed == 0 || backend_.quantize_transposed != nullptr) return block;
  const int64_t stride = staging_stride(plan_.depth.piece);
  const mp_transpose_args args{block.data, integers_, block.depth, block.rows, block.stride,
                               stride,     2};
  backend_.transpose(&args);
  return {integers_, window.rows, window.depth, stride, MP_BF16, 0};
}

void Packer::pack_integers(const Window& window, Panels& panels, int64_t first_row,
                           char* to) const {
  const mp_block block = read_along_k(window);
  mp_quantize_args args{};
  args.src = static_cast<const uint16_t*>(block.data);
  args.dst = integers_;
  args.rows = window.rows;
  args.depth = window.depth;
  args.src_stride = block.stride;
  args.dst_stride =
      block.transposed != 0 ? round_up(window.rows, 32) : staging_stride(plan_.depth.piece);
  args.dither = dither_table(side_ == Side::kA ? 0 : 1);
  args.phase = dither_phase(window.row, window.k / plan_.depth.piece);
  args.step = panels.stats.step + first_row;
  args.energy = panels.stats.energy + first_row;
  args.k_energy = panels.stats.k_energy;
  args.k_residual = panels.stats.k_residual;
  (block.transposed != 0 ? backend_.quantize_transposed : backend_.quantize)(&args);
  const mp_pack_args packing{
      {integers_, window.rows, window.depth, args.dst_stride, MP_BF16, block.transposed},
      to,
      panels.panel_bytes,
      nullptr};
  (side_ == Side::kA ? plan_.route.kernel->pack_a : plan_.route.kernel->pack_b)(&packing);
}

void Packer::pack_codes(const Window& window, Panels& panels, int64_t first_row, char* to) const {
  mp_block block = source_.read(backend_, window, source_.cheapest_type, staging_);
  if (side_ == Side::kB) {
    const mp_pack_args args{block, to, panels.panel_bytes, nullptr};
    return backend_.gemm_codes->pack_b(&args);
  }
  if (block.type != MP_I8) {
    panels.factors = panels.factor_room;
    float* const scales = panels.factor_room + first_row;
    const int64_t stride = staging_stride(window.depth);
    const bool is_wide = coding_->rule == Coding::Rule::kDynamic;
    if (is_wide) {
      const mp_round_i16_args args{block.data,   integers_, block.rows, block.depth,
                                   block.stride, stride,    block.type, scales};
      backend_.round_i16(&args);
    } else {
      mp_round_i8_args args = coding_->arguments();
      args.src = block.data;
      args.dst = reinterpret_cast<uint8_t*>(integers_);
      args.rows = block.rows;
      args.depth = block.depth;
      args.src_stride = block.stride;
      args.dst_stride = stride;
      args.src_type = block.type;
      args.scales = scales;
      backend_.round_i8(&args);
    }
    block = {integers_, block.rows, block.depth, stride, is_wide ? MP_I16 : MP_I8, 0};
  }
  pack_rows(block, to, panels.panel_bytes);
}

void Packer::pack_rotated(const Window& window, Panels& panels, int64_t first_row, char* to) const {
  const bool is_b = side_ == Side::kB;
  const int64_t stride = is_b ? panels.panel_bytes : plan_.depth.piece;
  panels.factors = panels.factor_room;
  rotate_rows(backend_, {source_.read(backend_, window, source_.cheapest_type, staging_),
                         is_b ? static_cast<void*>(to) : integers_, stride, is_b ? 1 : 0,
                         panels.factor_room + first_row, nullptr});
  if (!is_b)
    pack_rows({integers_, window.rows, round_up(window.depth, 32), stride, MP_I8, 0}, to,
              panels.panel_bytes);
}

void Packer::pack_rows(const mp_block& codes, char* to, int64_t panel_bytes) const {
  const auto pack_a = codes_kernel(backend_).pack_a;
  for (int64_t row = 0; row < codes.rows; row += width_, to += panel_bytes) {
    const mp_pack_codes_args args{
        {advance(codes.data, row * codes.stride * size_of(codes.type)),
         min(width_, codes.rows - row), codes.depth, codes.stride, codes.type, 0},
        to,
        coding_->zero};
    pack_a(&args);
  }
}

void rotate_rows(const Backend& backend, mp_rotate_args args) {
  Scratch scratch;
  args.workspace = scratch.take<float>(int64_t{MP_ROTATED_ROWS} * MP_ROTATED_DEPTH);
  const int64_t row_bytes =
      (args.src.transposed != 0 ? 1 : args.src.stride) * size_of(args.src.type);
  for (int64_t left = args.src.rows; left > 0; left -= MP_ROTATED_ROWS) {
    args.src.rows = min(left, MP_ROTATED_ROWS);
    backend.rotate(&args);
    args.src.data = advance(args.src.data, MP_ROTATED_ROWS * row_bytes);
    args.dst = advance(
        args.dst, MP_ROTATED_ROWS / (args.as_weights != 0 ? MP_PANEL_COLS : 1) * args.dst_stride);
    args.scales += MP_ROTATED_ROWS;
  }
}

}  // namespace mp
