// The sums of one group of rows and one block of columns, on their way to the sink.
#pragma once

#include "gemm/guard.h"
#include "gemm/unit_scope.h"

namespace mp {

struct Cell {
  Cell(const Plan& plan, Scratch& scratch)
      : guard(plan, scratch),
        stride(odd_stride(plan.cols.piece)),
        sums(scratch.take<float>(plan.rows.piece * stride)) {}

  static Cell* several(int64_t count, const Plan& plan, Scratch& scratch) {
    auto* const cells = scratch.take<Cell>(count);
    for (int64_t i = 0; i < count; ++i) new (cells + i) Cell(plan, scratch);
    return cells;
  }

  Guard guard;
  const int64_t stride;
  float* const sums;
};

// One block of K, and whether it is the first and the last of a cell's sums.
struct Step {
  int64_t depth;
  bool first, last;
};

// One thread's work on cells. It holds the unit's state while it lives.
class Multiplier {
 public:
  Multiplier(const Backend& backend, const Plan& plan, const Product& product, Scratch& scratch);

  // Adds a x b to the cell. After the last step it finishes the cell.
  void multiply(Cell& cell, const Panels& a, const Panels& b, const Step& step);

  // Judges measured sums, and stores all but the rows that failed.
  void finish(Cell& cell);

  // Redoes the rows that failed. They share the packing of B, so this is called when the columns
  // change. Returns how many outputs were computed again since the last call.
  int64_t flush();

  // Memory to prefetch during the next multiplies, which use it up.
  Bytes upcoming;

 private:
  struct Work {
    Cell& cell;
    const Panels& a;
    const Panels& b;
    const Step& step;
    bool stores;  // the sums go straight to the sink, and the cell is never finished
  };

  [[nodiscard]] bool is_unpacked_f32(const Panels& a) const {
    return route_.unit == Unit::kFma && a.stride != 0;
  }

  // In these, `row` and `col` count from the cell's first.
  void multiply_integers(const Work& work);
  void multiply_run(const Work& work, int64_t row, int64_t col);
  void multiply_panel(const Panels& a, int64_t row, mp_multiply_args& args,
                      const mp_sink_args* sink);
  // Has the sink apply the block's factors, and add the sums of the blocks before it.
  static void fold(const Work& work, int64_t row, int64_t col, mp_sink_args& sink);

  const Backend& backend_;
  const Route& route_;
  const Product& product_;
  const bool fuses_;  // the float kernel has a sink of its own
  int64_t run_cols_, run_rows_, run_stride_;
  float* run_sums_;
  const UnitScope unit_;
  std::vector<int64_t> failed_rows_;
  Tile failed_tile_{};
  int64_t redone_ = 0;
};

}  // namespace mp
