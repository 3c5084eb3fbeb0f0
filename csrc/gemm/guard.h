// Decides which parts of an output tile a fast route may have got wrong.
//
// Block-integer: the dither makes residuals independent with mean zero, so their variance adds
// up. A row or column is redone if a bound on its error's deviation passes 2^-9 of its norm,
// and the tile if the estimate for all of it passes 2^-11. Each tile is judged by its own
// norms, so a result made of passing tiles passes too. A sink's factors can make an error up to
// twice as large beside a line's norm, and four times beside the tile's, whose limit is then
// halved.
//
// bf16 units flush subnormals: a tile is redone if an operand or a product could be one.
#pragma once

#include <vector>

#include "gemm/panels.h"

namespace mp {

// What to compute again with FMA: a whole tile, or some rows and columns of the product within it.
struct Rejected {
  bool whole = false;
  std::vector<int64_t> rows{}, cols{};
};

class Guard {
 public:
  Guard(Unit unit, const Sink& out, int64_t max_rows, int64_t max_cols, Scratch& scratch);

  void begin(const Tile& tile);

  // Accounts for one K block: all the tile's rows, times `cols` of its columns from `first_col`.
  void add_block(const Panels& a, const Panels& b, int64_t first_col, int64_t cols, int64_t depth);

  // Accounts for the blocks that `other` saw of the same tile.
  void merge(const Guard& other);

  // Drops what was measured, which for a part of K says nothing of the whole.
  void forget_sums();

  // Takes the finished sums of a part of the tile.
  void measure(const mp_backend& backend, const Tile& part, const float* sums, int64_t stride);

  [[nodiscard]] Rejected rejected() const;

 private:
  struct Lines {
    double* variance = nullptr;
    float* energy = nullptr;
  };

  Unit unit_;
  double tile_limit_;
  Tile tile_{};
  Lines rows_, cols_;
  double variance_ = 0;
  int64_t products_ = 0;  // in one row of the tile
  bool may_flush_ = false;
};

}  // namespace mp
