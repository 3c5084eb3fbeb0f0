// How a product is shared among threads.
#pragma once

#include "gemm/product.h"

namespace mp {

// Equal tiles over every batch entry, or else equal parts of K over the whole output.
struct Partition {
  int64_t batch, m, n;
  int64_t rows, cols;  // of a tile
  int64_t k_parts;

  [[nodiscard]] int64_t tiles() const;
  [[nodiscard]] Tile tile(int64_t index) const;
};

// The largest output that is split along K. Each part holds a copy of it.
constexpr int64_t kMaxSplitSide = 1024;

struct Shape {
  int64_t batch, m, n, k;
};

// Tiles are multiples of row_unit x col_unit.
Partition partition(const Shape& shape, int64_t row_unit, int64_t col_unit, int threads,
                    bool may_split_k);

}  // namespace mp
