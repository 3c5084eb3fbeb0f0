#include "gemm/partition.h"

#include <algorithm>
#include <limits>

#include "runtime/arithmetic.h"

namespace mp {
namespace {

// Estimated costs, in multiply-adds, of which an AVX2 core does 16 in a cycle. So packing a value
// is put at 1.5 cycles, passing a sum at 4, and waking a thread at 4 microseconds of 3 GHz.
constexpr double kPackCost = 24;     // to pack one value
constexpr double kReduceCost = 64;   // to pass one partial sum between cores
constexpr double kMinTask = 200000;  // to be worth waking a thread
constexpr int64_t kMaxSplitValues = int64_t{4} << 20;

double tile_cost(int64_t rows, int64_t cols, int64_t k) {
  const auto area = static_cast<double>(rows) * static_cast<double>(cols);
  return (area + kPackCost * static_cast<double>(rows + cols)) * static_cast<double>(k);
}

}  // namespace

int64_t Partition::tiles() const { return batch * ceil_div(m, rows) * ceil_div(n, cols); }

Tile Partition::tile(int64_t index) const {
  const int64_t down = ceil_div(m, rows);
  const int64_t across = ceil_div(n, cols);
  const int64_t row = index / across % down * rows;
  const int64_t col = index % across * cols;
  return {index / across / down, row, min(rows, m - row), col, min(cols, n - col)};
}

Partition partition(const Shape& shape, int64_t row_unit, int64_t col_unit, int threads,
                    bool may_split_k) {
  const auto [batch, m, n, k] = shape;
  const double work = tile_cost(m, n, k) * static_cast<double>(batch);
  const auto workers = static_cast<int64_t>(std::clamp<double>(work / kMinTask, 1, threads));

  Partition best{batch, m, n, m, n, 1};
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](int64_t down, int64_t across) {
    Partition option = best;
    option.rows = min(shape.m, round_up(ceil_div(shape.m, down), row_unit));
    option.cols = min(shape.n, round_up(ceil_div(shape.n, across), col_unit));
    const double cost = tile_cost(option.rows, option.cols, shape.k) *
                        static_cast<double>(ceil_div(option.tiles(), workers));
    if (cost < least) {
      least = cost;
      best = option;
    }
  };
  for (int64_t down = 1; down <= workers; ++down) {
    consider(down, max(1, workers / (down * batch)));
    if (batch > 1) consider(down, workers / down);
  }

  if (may_split_k && batch == 1 && max(m, n) <= kMaxSplitSide) {
    const int64_t parts = std::min({workers, k / 512, kMaxSplitValues / (m * n)});
    if (parts > 1 &&
        tile_cost(m, n, ceil_div(k, parts)) + kReduceCost * static_cast<double>(m * n * parts) <
            least) {
      return {batch, m, n, m, n, parts};
    }
  }
  return best;
}

}  // namespace mp
