#include "gemm/panels.h"

#include <algorithm>

#include "formats/formats.h"
#include "gemm/dither.h"
#include "runtime/arithmetic.h"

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

}  // namespace

Packer::Packer(const Backend& backend, const Route& route, const Source& source, Side side,
               int64_t max_rows, int64_t max_depth, Scratch& scratch)
    : backend_(backend),
      source_(source),
      route_(route),
      side_(side),
      width_(side == Side::kA ? route.kernel->mr : route.kernel->nr),
      max_depth_(max_depth),
      pack_(side == Side::kA ? route.kernel->pack_a : route.kernel->pack_b) {
  // A piece follows the source's lines, and is small enough to stay near the L1 cache.
  const bool integer = route.unit == Unit::kBlockInteger;
  const int64_t transposed_rows = integer ? kTransposedIntegerRows : kTransposedRows;
  const int64_t rows = source.transposed ? transposed_rows : kPieceValues / max_depth;
  piece_rows_ = round_up(min(rows, max_rows), width_);
  piece_depth_ = source.transposed
                     ? min(round_up(kTransposedPieceValues / piece_rows_, 32), max_depth)
                     : max_depth;
  staging_ = scratch.take<char>(source.transposed ? staging_bytes(piece_depth_, piece_rows_)
                                                  : staging_bytes(piece_rows_, piece_depth_));
  if (integer) integers_ = scratch.take<int16_t>(piece_rows_ * staging_stride(max_depth));
}

int64_t Packer::panel_bytes(int64_t depth) const {
  return width_ * round_up(depth, 32) * size_of(route_.feed());
}

Panels Packer::allocate(int64_t rows, int64_t packed_rows, Scratch& scratch) const {
  Panels panels;
  panels.data = scratch.take<char>(ceil_div(packed_rows, width_) * panel_bytes(max_depth_));
  if (route_.unit == Unit::kBlockInteger) {
    panels.stats.step = scratch.take_zeroed<float>(round_up(rows, width_));
    panels.stats.energy = scratch.take<float>(rows);
    panels.stats.k_energy = scratch.take<float>(max_depth_);
    panels.stats.k_residual = scratch.take<float>(max_depth_);
  }
  return panels;
}

void Packer::begin(Panels& panels, int64_t depth) const {
  panels.panel_bytes = panel_bytes(depth);
  panels.smallest = 0x7F00;  // 2^127 in bf16: nothing small has been seen
  if (route_.unit == Unit::kBlockInteger) {
    std::fill_n(panels.stats.k_energy, max_depth_, 0.0F);
    std::fill_n(panels.stats.k_residual, max_depth_, 0.0F);
  }
}

void Packer::pack(const Window& window, Panels& panels, int64_t first_row, char* to) const {
  for (int64_t row = 0; row < window.rows; row += piece_rows_) {
    const Window piece{window.batch, window.row + row, min(piece_rows_, window.rows - row),
                       window.k, window.depth};
    char* start = to + row / width_ * panels.panel_bytes;
    if (route_.unit == Unit::kBlockInteger) {
      pack_integers(piece, panels, first_row + row, start);
    } else {
      pack_floats(piece, panels, start);
    }
  }
}

void Packer::pack_floats(const Window& window, Panels& panels, char* to) const {
  for (int64_t k = 0; k < window.depth; k += piece_depth_) {
    const Window piece{window.batch, window.row, window.rows, window.k + k,
                       min(piece_depth_, window.depth - k)};
    const mp_pack_args args{source_.read(backend_, piece, route_.feed(), staging_),
                            to + panel_bytes(k), panels.panel_bytes,
                            route_.unit == Unit::kBf16 ? &panels.smallest : nullptr};
    pack_(&args);
  }
}

mp_block Packer::read_along_k(const Window& window) const {
  if (!source_.transposed) return source_.read(backend_, window, MP_BF16, staging_);
  const int64_t stride = staging_stride(max_depth_);
  for (int64_t k = 0; k < window.depth; k += piece_depth_) {
    const Window piece{window.batch, window.row, window.rows, window.k + k,
                       min(piece_depth_, window.depth - k)};
    const mp_block block = source_.read(backend_, piece, MP_BF16, staging_);
    const mp_transpose_args args{
        block.data, integers_ + k, block.depth, block.rows, block.stride, stride, 2};
    backend_.transpose(&args);
  }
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
  args.dst_stride = staging_stride(max_depth_);
  args.dither = dither_table(side_ == Side::kA ? 0 : 1);
  args.phase = dither_phase(window.row, window.k / max_depth_);
  args.step = panels.stats.step + first_row;
  args.energy = panels.stats.energy + first_row;
  args.k_energy = panels.stats.k_energy;
  args.k_residual = panels.stats.k_residual;
  backend_.quantize(&args);
  const mp_pack_args pack_args{{integers_, window.rows, window.depth, args.dst_stride, MP_BF16, 0},
                               to,
                               panels.panel_bytes,
                               nullptr};
  pack_(&pack_args);
}

}  // namespace mp
