// The cache-blocked loop nest that one thread runs.
#pragma once

#include "gemm/guard.h"

namespace mp {

// Computes and stores a region of the output. Returns how many outputs were redone with FMA.
int64_t multiply_region(const Backend& backend, const Route& route, const Product& product,
                        const Tile& region);

// The depth of the route's blocks along K.
int64_t block_depth(const Route& route, int64_t k);

// Sums k from `first_k` to `end_k` for the guard's whole tile. It leaves judging to the caller.
void multiply_part(const Backend& backend, const Route& route, const Product& product,
                   int64_t first_k, int64_t end_k, Guard& guard);

}  // namespace mp
