#include "sharing.h"

#include <algorithm>
#include <atomic>
#include <cinttypes>
#include <mutex>
#include <numeric>
#include <utility>

#include "backends/built_in.h"
#include "backends/verify/trial.h"
#include "base/arithmetic.h"
#include "base/threads.h"
#include "case.h"
#include "gemm/plan.h"
#include "ops/blocks.h"
#include "ops/update.h"

namespace mp {
namespace {

constexpr double kMinBalance = 0.7;

struct Shape {
  int64_t batch, m, n, k;
};

// Each has enough work for every thread.
constexpr Shape kLargeShapes[] = {
    {1, 4096, 4096, 4096}, {1, 2048, 50257, 768}, {1, 200704, 64, 576}, {1, 64, 200704, 576},
    {1, 64, 64, 1 << 20},  {96, 1024, 1024, 64},  {3, 4096, 4096, 512}, {1, 12, 128256, 4096}};

// Rounds cover a product and tasks a round by construction, if the lengths nest.
void check_cuts(const Plan& plan, const Problem& problem) {
  require(plan.workers >= 1 && plan.workers <= problem.threads && plan.batches >= 1,
          "there is no plan");
  if (plan.route.unit == Unit::kGemv) return;
  for (const auto& [cut, unit] :
       {std::pair(plan.rows, plan.route.mr), std::pair(plan.cols, plan.route.nr),
        std::pair(plan.depth, plan.depth.piece)}) {
    require(cut.piece > 0 && cut.piece <= cut.task && cut.task <= cut.slab,
            "the lengths do not nest");
    require(cut.piece % unit == 0 && cut.task % unit == 0 && cut.slab % unit == 0,
            "a cut splits a panel");
  }
  require(!problem.is_integer || plan.depth.task >= problem.k, "an integer sum is split");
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

// For every backend of this build, whether or not it can run here.
double check_plans(Case& test) {
  const int threads = test.context.threads;
  const auto problem_of = [&](const Shape& shape, bool is_integer) {
    Problem problem{shape.batch,
                    shape.m,
                    shape.n,
                    shape.k,
                    {MP_BF16, MP_BF16},
                    {MP_BF16, MP_BF16},
                    is_integer,
                    false,
                    threads,
                    test.pick<int64_t>({1 << 18, 1 << 19, 1 << 21})};
    problem.a.transposed = !is_integer && test.one_in(2);
    problem.b.transposed = !is_integer && test.one_in(2);
    problem.b.is_packed = is_integer && test.one_in(2);
    return problem;
  };
  const std::vector<const mp_backend*> tables = built_in_tables();
  const Backend backend = describe_backend(tables[threads % tables.size()]->name);
  for (int i = 0; i < 100; ++i) {
    const Shape shape{test.one_in(2) ? 1 : test.size(200), test.size(1 << 22), test.size(1 << 22),
                      test.size(1 << 22)};
    const Problem problem = problem_of(shape, test.one_in(3));
    check_cuts(make_plan(backend, problem), problem);
    const int64_t unit = test.size(64);
    const int64_t piece = even_piece(shape.m, shape.n, unit);
    require(piece > 0 && piece % unit == 0 && piece < shape.n + unit &&
                ceil_div(shape.m, piece) <= ceil_div(shape.m, shape.n),
            "even_piece is wrong");
  }
  double least = 1;
  for (const Shape& shape : kLargeShapes) {
    const Plan plan = make_plan(backend, problem_of(shape, false));
    const auto lengths = [](const Cut& cut, int64_t whole) {
      std::vector<int64_t> all;
      for (int64_t left = min(cut.slab, whole); left > 0; left -= cut.task)
        all.push_back(min(left, cut.task));
      return all;
    };
    std::vector<int64_t> tasks;
    for (int64_t entry = 0; entry < plan.batches; ++entry) {
      for (const int64_t depth : lengths(plan.depth, shape.k)) {
        for (const int64_t rows : lengths(plan.rows, plan.swaps ? shape.n : shape.m)) {
          for (const int64_t cols : lengths(plan.cols, plan.swaps ? shape.m : shape.n))
            tasks.push_back(rows * cols * depth);
        }
      }
    }
    const std::string name =
        printed("%" PRId64 " x %" PRId64 " on %s", shape.m, shape.n, backend.name);
    least = std::min(least, balance(tasks, threads, name));
  }
  return least;
}

// Stands in for kernels, and notes the runs of 16-bit values that they are given.
class NotedRuns {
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
  spy.convert = [](const mp_convert_args* args) { NotedRuns::note(args->src, args->cols); };
  spy.update = [](const mp_update_args* args) { NotedRuns::note(args->weight, args->count); };
  spy.block_cast = [](const mp_block_cast_args* args) {
    for (int64_t row = 0; row < args->rows; ++row) {
      NotedRuns::note(advance(args->src, 2 * row * args->stride), args->cols);
    }
  };
  const int threads = test.context.threads;
  const Context context{spy, threads};
  static const Buffer kMemory(MP_BF16, 1 << 24);
  const int64_t rows = test.size(500);
  const int64_t cols = test.between(1 << 23, 1 << 24) / rows;
  const Array array{kMemory.array.data, MP_BF16, rows * cols};

  cast_blocks(context, array, array, cols, {test.size(200), 32, MP_E4M3, true}, nullptr);
  NotedRuns::take(array);
  cast(context, array, array);
  const double of_cast = balance(NotedRuns::take(array), threads, "a cast");
  std::vector<Update> updates;
  for (int64_t first = 0; first < array.count; first += updates.back().args.count) {
    mp_update_args& update = updates.emplace_back().args;
    update.gradient = update.weight = kMemory.as<uint16_t>() + first;
    update.gradient_type = MP_BF16;
    update.count = test.size(array.count - first);
  }
  update_all(context, updates);
  return std::min(of_cast, balance(NotedRuns::take(array), threads, "an update"));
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

// No task may start early. With one thread asked for, the others are threads that never arrive.
void check_phases(Case& test) {
  const int threads = test.one_in(4) ? 1 : test.context.threads;
  const int64_t count = test.size(3 * test.context.threads);
  std::atomic<int64_t> ended{0};
  std::atomic<bool> was_early{false};
  const auto phase = [&](int64_t earlier) {
    return Phase{count, [&, earlier](int64_t) {
                   if (ended++ < earlier * count) was_early = true;
                 }};
  };
  run_phases({phase(0), {0, {}}, phase(1), phase(2)}, threads);
  require(ended == 3 * count && !was_early, "a phase began before the last one had ended");
  bool caught = false;
  try {
    run_phases({{count, [](int64_t) { throw std::bad_alloc(); }}, phase(0)}, threads);
  } catch (const std::bad_alloc&) {
    caught = true;
  }
  require(caught && ended == 3 * count, "a phase ran after one that had failed");
}

}  // namespace

double check_sharing(const Context& context) {
  Case test(context, context.threads, 0);
  check_tasks(test);
  check_phases(test);
  const double of_products = check_plans(test);
  return std::min(of_products, check_pieces(test));
}

}  // namespace mp
