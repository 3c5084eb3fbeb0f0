#include "sharing.h"

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <mutex>
#include <numeric>
#include <utility>

#include "case.h"
#include "formats/blocks.h"
#include "gemm/partition.h"
#include "optim/update.h"
#include "runtime/arithmetic.h"
#include "runtime/threads.h"
#include "verify/trial.h"

namespace mp {
namespace {

constexpr double kMinBalance = 0.7;

// Each has enough work for every thread.
constexpr Shape kLargeShapes[] = {
    {1, 4096, 4096, 4096}, {1, 2048, 50257, 768}, {1, 200704, 64, 576}, {1, 64, 200704, 576},
    {1, 64, 64, 1 << 20},  {96, 1024, 1024, 64},  {3, 4096, 4096, 512}, {1, 12, 128256, 4096}};

// Tiles come row by row, so each must start where the last one ended.
void check_cover(const Partition& parts, int64_t row_unit, int64_t col_unit) {
  Tile next{};
  for (int64_t index = 0; index < parts.tiles(); ++index) {
    const Tile tile = parts.tile(index);
    require(tile.batch == next.batch && tile.row == next.row && tile.col == next.col &&
                (tile.col == 0 || tile.rows == next.rows) && tile.rows > 0 && tile.cols > 0,
            "tiles overlap or leave a gap");
    require(tile.row % row_unit == 0 && tile.col % col_unit == 0, "a tile splits a panel");
    next = tile;
    next.col += tile.cols;
    if (next.col == parts.n) next = {tile.batch, tile.row + tile.rows, 0, 0, 0};
    if (next.row == parts.m) next = {tile.batch + 1, 0, 0, 0, 0};
  }
  require(next.batch == parts.batch && next.row == 0 && next.col == 0, "tiles miss the end");
}

// As in parallel_for, the thread that is free first takes the next task.
double balance(const std::vector<int64_t>& tasks, int threads, const std::string& name) {
  std::vector<int64_t> loads(threads);
  for (const int64_t task : tasks) *std::min_element(loads.begin(), loads.end()) += task;
  const double most = static_cast<double>(*std::max_element(loads.begin(), loads.end()));
  const double share = std::accumulate(loads.begin(), loads.end(), 0.0) / threads / most;
  require(share >= kMinBalance, printed("%s has a balance of %.2f", name.c_str(), share));
  return share;
}

double check_partitions(Case& test) {
  const int threads = test.context.threads;
  for (int i = 0; i < 100; ++i) {
    const Shape shape{test.one_in(2) ? 1 : test.size(200), test.size(1 << 22), test.size(1 << 22),
                      test.size(1 << 22)};
    const int64_t row_unit = test.size(64);
    const int64_t col_unit = test.size(64);
    const bool may_split_k = test.one_in(2);
    const Partition parts = partition(shape, row_unit, col_unit, threads, may_split_k);
    check_cover(parts, row_unit, col_unit);
    require(parts.k_parts == 1 || (may_split_k && parts.tiles() == 1 && parts.k_parts > 1 &&
                                   parts.k_parts <= min(threads, shape.k)),
            "K is split wrongly");
    const int64_t piece = even_piece(shape.m, shape.n, row_unit);
    require(piece > 0 && piece % row_unit == 0 && piece < shape.n + row_unit &&
                ceil_div(shape.m, piece) <= ceil_div(shape.m, shape.n),
            "even_piece is wrong");
  }
  double least = 1;
  for (const Shape& shape : kLargeShapes) {
    for (const auto& [row_unit, col_unit] : {std::pair(6, 16), std::pair(12, 32)}) {
      const Partition parts = partition(shape, row_unit, col_unit, threads, true);
      std::vector<int64_t> tasks;
      for (int64_t i = 0; i < parts.tiles() * parts.k_parts; ++i) {
        const Tile tile = parts.tile(i / parts.k_parts);
        tasks.push_back(tile.rows * tile.cols);
      }
      const std::string name = printed("%" PRId64 " x %" PRId64, shape.m, shape.n);
      least = std::min(least, balance(tasks, threads, name));
    }
  }
  return least;
}

// Stands in for kernels, and notes the runs of 16-bit values that they are given.
class Runs {
 public:
  static void note(const void* first, int64_t count) {
    const std::lock_guard lock(mutex_);
    runs_.emplace_back(static_cast<const uint16_t*>(first), count);
  }

  // Returns the lengths of the runs, which must cover the array once.
  static std::vector<int64_t> take(const Array& array) {
    std::sort(runs_.begin(), runs_.end());
    const auto* next = static_cast<const uint16_t*>(array.data);
    std::vector<int64_t> lengths;
    for (const auto& [first, count] : std::exchange(runs_, {})) {
      require(first == next && count > 0, "pieces overlap or leave a gap");
      next += count;
      lengths.push_back(count);
    }
    require(next - array.count == array.data, "pieces miss the end");
    return lengths;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::vector<std::pair<const uint16_t*, int64_t>> runs_;
};

double check_pieces(Case& test) {
  Backend spy = test.context.backend;
  spy.convert = [](const mp_convert_args* args) { Runs::note(args->src, args->cols); };
  spy.update = [](const mp_update_args* args) { Runs::note(args->weight, args->count); };
  spy.block_cast = [](const mp_block_cast_args* args) {
    for (int64_t row = 0; row < args->rows; ++row) {
      Runs::note(advance(args->src, 2 * row * args->stride), args->cols);
    }
  };
  const int threads = test.context.threads;
  const Context context{spy, threads};
  static const Buffer kMemory(MP_BF16, 1 << 24);
  const int64_t rows = test.size(500);
  const int64_t cols = test.between(1 << 23, 1 << 24) / rows;
  const Array array{kMemory.array.data, MP_BF16, rows * cols};

  cast_blocks(context, array, array, cols, {test.size(200), 32, MP_E4M3, true}, nullptr);
  Runs::take(array);
  cast(context, array, array);
  const double of_cast = balance(Runs::take(array), threads, "a cast");
  std::vector<mp_update_args> updates;
  for (int64_t first = 0; first < array.count; first += updates.back().count) {
    mp_update_args& update = updates.emplace_back();
    update.gradient = update.weight = kMemory.as<uint16_t>() + first;
    update.gradient_type = MP_BF16;
    update.count = test.size(array.count - first);
  }
  update_all(context, updates);
  return std::min(of_cast, balance(Runs::take(array), threads, "an update"));
}

void check_tasks(Case& test) {
  const int threads = test.context.threads;
  const int64_t count = test.size(4 * threads);
  std::vector<std::atomic<int>> runs(count);
  parallel_for(count, threads, [&](int64_t task) { ++runs[task]; });
  require(std::count(runs.begin(), runs.end(), 1) == count, "a task did not run once");
  bool caught = false;
  try {
    parallel_for(count, threads, [&](int64_t task) {
      if (task >= count / 2) throw std::bad_alloc();
    });
  } catch (const std::bad_alloc&) {
    caught = true;
  }
  require(caught, "a task's exception was lost");
}

}  // namespace

double check_sharing(const Context& context) {
  Case test(context, context.threads, 0);
  check_tasks(test);
  const double of_products = check_partitions(test);
  return std::min(of_products, check_pieces(test));
}

}  // namespace mp
