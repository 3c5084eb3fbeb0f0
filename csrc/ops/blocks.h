// Threaded fp8 casts of a dense matrix with a scale for each block.
#pragma once

#include "ops/cast.h"

namespace mp {

struct Blocks {
  int64_t rows, cols;  // of one block; `cols` is 1 or a multiple of 32
  mp_dtype format;
  bool power_of_two;
};

// See mp_block_cast_args. `scales` has a value for each block, if either array is fp8. Only blocks
// of one column can be decoded.
void cast_blocks(const Context& context, const Array& from, const Array& to, int64_t cols,
                 const Blocks& blocks, float* scales);

}  // namespace mp
