// A block of B stays in the L2 cache while panels of A pass through L1. A strip of A is packed
// once for all its tiles if it fits a budget. Threads share nothing, so none ever waits.
#include "gemm/blocked.h"

#include "formats/formats.h"
#include "gemm/recompute.h"
#include "runtime/arithmetic.h"
#include "runtime/cpu.h"

namespace mp {
namespace {

// These four bound a thread's scratch memory. It keeps a strip of about 8 MB of packed A at most
// or, if K is too long for that, about 4 MB of sums.
constexpr int64_t kStripBytes = int64_t{8} << 20;
constexpr int64_t kMaxStripRows = 2048;
constexpr int64_t kLongKSide = 1024;
constexpr int64_t kMaxBlockCols = 1024;
constexpr int64_t kRunCols = 256;  // of sums that are stored while they are in L1

struct Blocking {
  int64_t depth, block_cols;  // of a block of B
  int64_t rows, cols;         // of a tile, whose sums are kept across K and guarded together
  bool keeps_strip;           // all of A's blocks, from one tile to the next
};

Blocking choose_blocking(const Route& route, const Tile& region, int64_t k, bool one_tile) {
  const int64_t mr = route.kernel->mr;
  const int64_t nr = route.kernel->nr;
  const int64_t bytes = size_of(route.feed());
  Blocking blocking{};
  blocking.depth = block_depth(route, k);
  // Under half of L2, which the source of B and the sums pass through as well.
  const int64_t cols_in_l2 = this_cpu().l2_bytes * 3 / 8 / (blocking.depth * bytes);
  blocking.block_cols = even_piece(region.cols, min(cols_in_l2, kMaxBlockCols), nr);
  const int64_t strip_rows = min(kStripBytes / (round_up(k, 32) * bytes), kMaxStripRows);
  blocking.keeps_strip = !one_tile && region.cols > blocking.block_cols &&
                         strip_rows >= min(region.rows, kLongKSide / 2);
  if (blocking.keeps_strip) {
    blocking.rows = even_piece(region.rows, strip_rows, mr);
    blocking.cols = blocking.block_cols;
  } else {
    blocking.rows = even_piece(region.rows, one_tile ? region.rows : kLongKSide, mr);
    blocking.cols = even_piece(region.cols, one_tile ? region.cols : kLongKSide, nr);
    blocking.block_cols = even_piece(blocking.cols, blocking.block_cols, nr);
  }
  return blocking;
}

class UnitScope {
 public:
  explicit UnitScope(const mp_gemm_kernel& kernel) : kernel_(kernel) {
    if (kernel.enter != nullptr) kernel.enter(state_);
  }
  ~UnitScope() {
    if (kernel_.leave != nullptr) kernel_.leave(state_);
  }
  UnitScope(const UnitScope&) = delete;
  UnitScope& operator=(const UnitScope&) = delete;

 private:
  alignas(64) char state_[MP_UNIT_STATE_BYTES];
  const mp_gemm_kernel& kernel_;
};

class TileMultiplier {
 public:
  TileMultiplier(const Backend& backend, const Route& route, const Product& product,
                 const Blocking& blocking, Scratch& scratch)
      : backend_(backend),
        kernel_(*route.kernel),
        product_(product),
        blocking_(blocking),
        a_packer_(backend, route, product.a, Side::kA, blocking.rows, blocking.depth, scratch),
        b_packer_(backend, route, product.b, Side::kB, blocking.block_cols, blocking.depth,
                  scratch),
        b_(b_packer_.allocate(blocking.block_cols, blocking.block_cols, scratch)),
        value_bytes_(size_of(route.feed())),
        run_cols_(min(round_up(kRunCols, kernel_.nr), blocking.block_cols)),
        run_rows_(kernel_.mr * max(1, kRunCols / max(run_cols_, 32))),
        keeps_sums_(product.k > blocking.depth) {
    // Rows of A that are used once are packed just before, and never leave the near caches.
    const bool reuses_a = blocking.keeps_strip || blocking.cols > blocking.block_cols;
    // 24 rows are whole panels on vector units. Transposed rows come 96 at a time, which are whole
    // cache lines in bf16 as well.
    const int64_t near_rows = max(product.a.transposed ? 96 : 24, 4096 / blocking.depth);
    group_rows_ = reuses_a ? blocking.rows : round_up(near_rows, run_rows_);
    const int64_t blocks = blocking.keeps_strip ? ceil_div(product.k, blocking.depth) : 1;
    a_ = scratch.take<Panels>(blocks);
    for (int64_t i = 0; i < blocks; ++i) {
      a_[i] = a_packer_.allocate(blocking.rows, group_rows_, scratch);
    }
    // An odd number of cache lines, so that rows do not compete for the same sets.
    sums_stride_ = round_up(keeps_sums_ ? blocking.cols : run_cols_, 32) + 16;
    sums_ = scratch.take<float>((keeps_sums_ ? blocking.rows : run_rows_) * sums_stride_);
  }

  // `strip_is_packed`: the tile before this one had the same rows.
  void run(const Tile& tile, int64_t first_k, int64_t end_k, bool strip_is_packed, Guard& guard) {
    const UnitScope scope(kernel_);
    for (int64_t k = first_k; k < end_k; k += blocking_.depth) {
      const int64_t depth = min(blocking_.depth, end_k - k);
      Panels& a = a_[blocking_.keeps_strip ? k / blocking_.depth : 0];
      for (int64_t col = 0; col < tile.cols; col += blocking_.block_cols) {
        const Step step{col,
                        min(blocking_.block_cols, tile.cols - col),
                        k,
                        depth,
                        k == first_k,
                        k + depth == end_k};
        run_block(tile, step, a, col == 0 && !(strip_is_packed && blocking_.keeps_strip), guard);
        guard.add_block(a, b_, col, step.cols, depth);
      }
    }
  }

 private:
  // One block of B, by its place in the tile and along K.
  struct Step {
    int64_t col, cols, k, depth;
    bool first, last;
  };

  void run_block(const Tile& tile, const Step& step, Panels& a, bool packs_a, Guard& guard) {
    if (packs_a) a_packer_.begin(a, step.depth);
    for (int64_t group = 0; group < tile.rows; group += group_rows_) {
      const int64_t rows = min(group_rows_, tile.rows - group);
      if (packs_a) {
        a_packer_.pack({tile.batch, tile.row + group, rows, step.k, step.depth}, a, group, a.data);
      }
      if (group == 0) {  // after A, which may be large enough to evict it
        b_packer_.begin(b_, step.depth);
        b_packer_.pack({tile.batch, tile.col + step.col, step.cols, step.k, step.depth}, b_, 0,
                       b_.data);
      }
      upcoming_ = next_source(tile, step, group + rows);
      const char* panels = a.data;
      for (int64_t row = group; row < group + rows; row += run_rows_) {
        for (int64_t col = 0; col < step.cols; col += run_cols_) {
          const Tile run{tile.batch, row, min(run_rows_, group + rows - row), col,
                         min(run_cols_, step.cols - col)};
          multiply_run(tile, step, run, a, panels, guard);
        }
        panels += run_rows_ / kernel_.mr * a.panel_bytes;
      }
    }
  }

  // A narrow product is bound by memory, unless its next values arrive while it multiplies.
  [[nodiscard]] Bytes next_source(const Tile& tile, const Step& step, int64_t next_row) const {
    if (product_.a.transposed && product_.b.transposed && !step.last) {
      return product_.b.memory({tile.batch, tile.col, tile.cols, step.k + step.depth, step.depth});
    }
    if (group_rows_ >= tile.rows) return {};
    return product_.a.memory({tile.batch, tile.row + next_row, group_rows_, step.k, step.depth});
  }

  // `run` counts rows from the tile's first, and columns from the block's.
  void multiply_run(const Tile& tile, const Step& step, const Tile& run, const Panels& a,
                    const char* panels, Guard& guard) {
    const Tile part{tile.batch, tile.row + run.row, run.rows, tile.col + step.col + run.col,
                    run.cols};
    float* const sums = keeps_sums_ ? sums_ + run.row * sums_stride_ + step.col + run.col : sums_;
    const Sink::Hint hint = step.last ? product_.out.hint(part) : Sink::Hint{};
    const int64_t fetched_bytes = ceil_div(run.cols, kernel_.nr) * 4 * step.depth * value_bytes_;
    mp_multiply_args args{};
    args.b = b_.data + run.col / kernel_.nr * b_.panel_bytes;
    args.cols = run.cols;
    args.depth = step.depth;
    args.b_panel_bytes = b_.panel_bytes;
    args.c_stride = sums_stride_;
    args.accumulate = step.first ? 0 : 1;
    args.hint_row_bytes = hint.row_bytes;
    args.hint_col_bytes = hint.col_bytes;
    for (int64_t row = 0; row < run.rows; row += kernel_.mr, panels += a.panel_bytes) {
      args.a = panels;
      args.rows = min(kernel_.mr, run.rows - row);
      args.c = sums + row * sums_stride_;
      if (a.stats.step != nullptr) {
        args.a_scale = a.stats.step + run.row + row;
        args.b_scale = b_.stats.step + run.col;
      }
      if (hint.address != nullptr) args.hint = hint.address + row * hint.row_bytes;
      const bool fetches_source = upcoming_.begin < upcoming_.end;
      args.upcoming = fetches_source ? upcoming_.begin : panels + a.panel_bytes;
      if (fetches_source) upcoming_.begin += fetched_bytes;
      kernel_.multiply(&args);
    }
    if (step.last) {
      guard.measure(backend_, part, sums, sums_stride_);
      product_.out.store(backend_, part, sums, sums_stride_);
    }
  }

  const Backend& backend_;
  const mp_gemm_kernel& kernel_;
  const Product& product_;
  const Blocking blocking_;
  const Packer a_packer_, b_packer_;
  Panels b_;
  Panels* a_;
  const int64_t value_bytes_, run_cols_, run_rows_;
  const bool keeps_sums_;
  int64_t group_rows_, sums_stride_;
  float* sums_;
  Bytes upcoming_;
};

}  // namespace

int64_t block_depth(const Route& route, int64_t k) {
  int64_t limit = route.kernel->depth_block;
  if (route.unit == Unit::kBlockInteger) limit = min(limit, MP_INTEGER_BLOCK);
  return even_piece(k, limit, 32);
}

int64_t multiply_region(const Backend& backend, const Route& route, const Product& product,
                        const Tile& region) {
  Scratch scratch;
  const Blocking blocking = choose_blocking(route, region, product.k, false);
  TileMultiplier multiplier(backend, route, product, blocking, scratch);
  Guard guard(route.unit, product.out, blocking.rows, blocking.cols, scratch);
  int64_t redone = 0;
  for (int64_t row = 0; row < region.rows; row += blocking.rows) {
    for (int64_t col = 0; col < region.cols; col += blocking.cols) {
      Tile tile{region.batch, region.row + row, min(blocking.rows, region.rows - row),
                region.col + col, min(blocking.cols, region.cols - col)};
      guard.begin(tile);
      multiplier.run(tile, 0, product.k, col > 0, guard);
      const Rejected rejected = guard.rejected();
      if (!rejected.whole) {
        redone += redo_lines(product, tile, rejected, [&](const Product& lines, const Tile& part) {
          multiply_region(backend, fma_route(backend), lines, part);
        });
        continue;
      }
      // In a strip's first tile the cause is likely in the rows, so the others would fail as well.
      if (col == 0) tile.cols = region.cols;
      multiply_region(backend, fma_route(backend), product, tile);
      redone += tile.rows * tile.cols;
      if (col == 0) break;
    }
  }
  return redone;
}

void multiply_part(const Backend& backend, const Route& route, const Product& product,
                   int64_t first_k, int64_t end_k, Guard& guard) {
  Scratch scratch;
  const Tile whole{0, 0, product.m, 0, product.n};
  TileMultiplier(backend, route, product, choose_blocking(route, whole, product.k, true), scratch)
      .run(whole, first_k, end_k, false, guard);
}

}  // namespace mp
