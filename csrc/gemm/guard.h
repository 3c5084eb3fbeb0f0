// Decides which sums of a tile a fast route may have got wrong.
//
// Block-integer: the dither makes residuals independent with mean zero, so their variance adds
// up. A row or column is redone if a bound on its error's deviation passes 2^-9 of its norm,
// and the tile if the estimate for all of it passes 2^-11. Each tile is judged by its own
// norms, so a result made of passing tiles passes too. A sink's factors can make an error up to
// twice as large beside a norm, and the tile's limit is then halved.
//
// bf16 units flush subnormals. If an operand or a product could be one, the sums that are too
// small to hide the loss are redone.
#pragma once

#include <vector>

#include "gemm/packed.h"

namespace mp {

// The rows and columns to compute again with FMA, counted from the tile's first.
struct Rejected {
  std::vector<int64_t> rows, cols;
};

// Sets the totals over the rows.
void total_up(IntegerStats& stats, int64_t rows);

float largest_magnitude(const float* values, int64_t count);

// Whether a bf16 unit could meet a subnormal, given each operand's least nonzero magnitude.
bool may_flush(uint16_t a_smallest, uint16_t b_smallest);

class Guard {
 public:
  // For tiles of up to a group by a block.
  Guard(const Plan& plan, Scratch& scratch);

  void begin(const Tile& tile);

  // Accounts for one block of K.
  void add_block(const Panels& a, const Panels& b, int64_t depth);

  // Accounts for the blocks that `other` saw of the same tile.
  void merge(const Guard& other);

  // Whether all sums will pass, whatever they are.
  [[nodiscard]] bool is_sure() const { return unit_ != Unit::kBlockInteger && !may_flush_; }

  // Takes the finished sums of a part of the tile.
  void measure(const mp_backend& backend, const Tile& part, const float* sums, int64_t stride);

  // All sums have been measured.
  [[nodiscard]] Rejected rejected(const Backend& backend, const Product& product, const float* sums,
                                  int64_t stride) const;

  [[nodiscard]] const Tile& tile() const { return tile_; }

 private:
  struct Lines {
    double* variance = nullptr;
    float* energy = nullptr;
  };

  [[nodiscard]] Rejected too_noisy(const Product& product) const;
  [[nodiscard]] double flushed_bound(const Backend& backend, const Product& product) const;

  Unit unit_;
  Tile tile_{};
  Lines rows_, cols_;
  double variance_ = 0;
  double largest_factor_ = 0;
  bool may_flush_ = false, a_flushes_ = false, b_flushes_ = false;
};

}  // namespace mp
