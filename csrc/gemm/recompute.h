// Gathers scattered rows or columns of a product into a compact one, to redo them together.
#pragma once

#include <functional>

#include "gemm/guard.h"

namespace mp {

// Computes a part of a product with FMA, the only route that can read gathered lines.
using Redo = std::function<void(const Product&, const Tile&)>;

// Returns how many outputs were computed again.
int64_t redo_lines(const Product& product, const Tile& tile, const Rejected& rejected,
                   const Redo& redo);

}  // namespace mp
