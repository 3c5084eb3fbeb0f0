#include "ops/blocks.h"

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"

namespace mp {

void cast_blocks(const Context& context, const Array& from, const Array& to, int64_t cols,
                 const Blocks& blocks, float* scales) {
  if (from.count == 0) return;
  const int64_t rows = from.count / cols;
  const int64_t threads = from.count < 32768 ? 1 : context.threads;
  const int64_t height = round_up(ceil_div(rows, threads), blocks.rows);
  const int64_t down = ceil_div(rows, height);
  const int64_t width = round_up(ceil_div(cols, threads / down), max(blocks.cols, 32));
  parallel_for(down * ceil_div(cols, width), context.threads, [&](int64_t index) {
    const int64_t col = index / down * width;
    const int64_t end = min((index % down + 1) * height, rows);
    for (int64_t row = index % down * height; row < end; row += blocks.rows) {
      const int64_t offset = row * cols + col;
      const mp_block_cast_args args{
          advance(from.data, offset * size_of(from.type)),
          advance(to.data, offset * size_of(to.type)),
          scales == nullptr
              ? nullptr
              : scales + row / blocks.rows * ceil_div(cols, blocks.cols) + col / blocks.cols,
          min(blocks.rows, end - row),
          min(width, cols - col),
          cols,
          blocks.cols,
          from.type,
          blocks.format,
          to.type,
          blocks.power_of_two ? 1 : 0};
      (is_fp8(to.type) && blocks.cols > 1 ? context.backend.block_encode
                                          : context.backend.block_cast)(&args);
    }
  });
}

}  // namespace mp
