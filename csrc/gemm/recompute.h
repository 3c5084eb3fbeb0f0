// Computes scattered rows or columns of a product again with FMA, gathered into a compact product.
#pragma once

#include <vector>

#include "gemm/product.h"

namespace mp {

// Stores the product's `rows`, which ascend, over the tile's columns.
void redo_rows(const Backend& backend, const Product& product, const Tile& tile,
               const std::vector<int64_t>& rows);

// Overwrites the product's `cols`, which ascend, in the sums of a tile.
void redo_cols(const Backend& backend, const Product& product, const Tile& tile,
               const std::vector<int64_t>& cols, float* sums, int64_t stride);

}  // namespace mp
