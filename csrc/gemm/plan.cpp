#include "gemm/plan.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <tuple>
#include <vector>

#include "gemm/costs.h"
#include "gemm/route.h"

namespace mp {
namespace {

// These bound the memory: of each shared operand, of the sums that outlive their task, and of what
// a task keeps of A.
constexpr int64_t kSharedBytes = int64_t{16} << 20;
constexpr int64_t kSumsBytes = int64_t{16} << 20;
constexpr int64_t kKeptBytes = int64_t{8} << 20;
constexpr int64_t kMaxSide = 2048;  // of a task's sums, and of a slab's
constexpr int64_t kMaxBlockCols = 1024;

// An operand that more tasks than this would each pack is shared.
constexpr int64_t kMaxPacks = 2;
// Where splitting is free, a thread gets up to this many tasks, so that a slower core takes fewer.
constexpr int64_t kWaves = 4;
constexpr int64_t kLeastTaskBytes = 32 << 10;  // of frozen weights

// In cycles. Waking a thread takes about 4 microseconds.
constexpr double kMinWork = 12000;
constexpr double kTaskCycles = 500;
constexpr double kPhaseCycles = 1500;
constexpr double kReduceCycles = 0.8;  // to pass one partial sum between cores

double real(int64_t value) { return static_cast<double>(value); }

// What the search varies.
struct Layout {
  int64_t down, parts;  // the least numbers of tasks along the rows and along K
  bool shares_a, shares_b;
};

class Planner {
 public:
  Planner(const Backend& backend, const Route& route, const Problem& problem)
      : problem_(problem),
        route_(route),
        costs_(backend.rates, route_, problem),
        is_int8_(route_.unit == Unit::kInt8),
        a_bytes_(is_int8_ ? 2 : route_.bytes()) {
    const double work = least_cycles(backend.rates, route_, problem) * real(problem.batch);
    workers_ = static_cast<int64_t>(std::clamp<double>(work / kMinWork, 1, problem.threads));
    // Under half of L2, which A and the sums pass through as well. With one panel of A, a block of
    // frozen weights is read only once.
    const bool is_reused = problem.m > route_.mr || !problem.b.is_packed;
    const int64_t in_l2 =
        problem.l2_bytes * (is_int8_ ? 2 : 3) / 8 / (costs_.depth * route_.bytes());
    block_cols_ = is_reused ? std::clamp(in_l2 / route_.nr * route_.nr, route_.nr, kMaxBlockCols)
                            : kMaxBlockCols;
  }

  [[nodiscard]] Plan best() const {
    Plan best{};
    best.cycles = std::numeric_limits<double>::infinity();
    // 1, 2, 3, 4, 6, 8, 12 and so on, and then the limit itself.
    const auto next = [](int64_t count, int64_t limit) {
      const int64_t step = count < 4 ? 1 : (int64_t{1} << (62 - __builtin_clzll(count)));
      return count == limit ? limit + 1 : min(count + step, limit);
    };
    // The order of int8's float steps may not depend on the threads.
    const int64_t max_parts = is_int8_ ? 1 : min(workers_, ceil_div(problem_.k, costs_.depth));
    for (int64_t parts = 1; parts <= max_parts; parts = next(parts, max_parts)) {
      const int64_t max_down = ceil_div(workers_, parts);
      for (int64_t down = 1; down <= max_down; down = next(down, max_down)) {
        for (int sharing = 0; sharing < (problem_.b.is_packed ? 2 : 4); ++sharing) {
          if (problem_.a.is_packed && (sharing & 1) != 0) continue;
          const auto plan = arrange({down, parts, (sharing & 1) != 0, (sharing & 2) != 0});
          if (plan && plan->cycles < best.cycles) best = *plan;
        }
      }
    }
    return best;
  }

 private:
  // Equal pieces of at most about `limit`, whose number is a multiple of `count` if it can be.
  static int64_t split(int64_t total, int64_t limit, int64_t count, int64_t unit) {
    const int64_t pieces = round_up(ceil_div(total, max(limit, unit)), count);
    return round_up(ceil_div(total, pieces), unit);
  }

  void choose_slab(const Layout& layout, Plan& plan) const {
    const auto& [batch, m, n, k] = std::tie(problem_.batch, problem_.m, problem_.n, problem_.k);
    // K is cut only if the slab's sides would otherwise be so short that packing shows. Many
    // threads get larger slabs, since memory's bandwidth does not grow with them.
    const int64_t least_side = workers_ > 8 ? kMaxSide : kMaxSide / 2;
    const int64_t room = workers_ > 8 ? kSharedBytes * 3 / 2 : kSharedBytes;
    const int64_t line_bytes = max(layout.shares_a ? min(m, least_side) * a_bytes_ : 1,
                                   layout.shares_b ? min(n, least_side) * route_.bytes() : 1);
    const bool is_shared = layout.shares_a || layout.shares_b;
    const int64_t unit = costs_.depth;
    const int64_t depth =
        is_shared && !is_int8_ ? split(k, room / line_bytes, 1, unit) : round_up(k, unit);
    plan.depth = {depth, split(depth, depth, layout.parts, unit), unit};
    const int64_t side = plan.depth.task < k ? kMaxSide : std::numeric_limits<int64_t>::max() / 2;
    // A panel of codes has a header, which shows if it is shallow.
    const int64_t row_bytes =
        is_int8_ ? MP_CODE_PANEL_BYTES(route_.mr, depth) / route_.mr : depth * a_bytes_;
    const int64_t rows = layout.shares_a ? room / row_bytes : side;
    const int64_t cols = layout.shares_b ? room / (depth * route_.bytes()) : side;
    plan.rows.slab = split(m, min(rows, side), 1, route_.mr);
    plan.cols.slab = split(n, min(cols, side), 1, route_.nr);
    // Small entries of a batch come several to a round. Each has some bookkeeping.
    constexpr int64_t kEntryBytes = 4096;
    int64_t batches = batch;
    const auto limit = [&](int64_t most, int64_t bytes) {
      batches = min(batches, max(1, most / (bytes + kEntryBytes)));
    };
    if (layout.shares_a) limit(room, plan.rows.slab * row_bytes);
    if (layout.shares_b) limit(room, plan.cols.slab * depth * route_.bytes());
    if (plan.depth.task < k) limit(kSumsBytes, sums_bytes(plan));
    plan.batches = even_piece(batch, batches, 1);
  }

  static int64_t sums_bytes(const Plan& plan) {
    return 4 * plan.rows.slab * round_up(plan.cols.slab, 32) * plan.depth.tasks();
  }

  [[nodiscard]] int64_t group_rows(const Layout& layout, const Plan& plan) const {
    if (is_int8_) return 64;
    // Rows that are used once are packed just before, and never leave the near caches.
    const bool is_streamed = !layout.shares_a && plan.cols.task_pieces() == 1;
    if (is_streamed && !problem_.a.transposed && route_.unit != Unit::kBlockInteger) {
      return std::clamp<int64_t>(16384 / (plan.depth.piece * route_.bytes()), 12, 384);
    }
    // The guard judges a group, whose sums must stay in L2 until then. A narrow or shallow block
    // takes more rows, so that the work for each group does not show.
    return std::clamp<int64_t>(24576 / max(plan.cols.piece, plan.depth.piece / 2), 32, 384);
  }

  void choose_tasks(const Layout& layout, Plan& plan) const {
    const bool b_is_ready = layout.shares_b || problem_.b.is_packed;
    const int64_t across = ceil_div(workers_, plan.batches * layout.down * plan.depth.tasks());
    // With B ready, fewer rows cost nothing, and their panels and sums then stay in L2.
    const int64_t in_l2 = problem_.l2_bytes * 3 / 8 / (plan.depth.task * route_.bytes());
    const int64_t near_rows = is_int8_ ? std::clamp<int64_t>(in_l2, 64, 256) : 384;
    int64_t max_rows = b_is_ready && !layout.shares_a ? near_rows : kMaxSide;
    if (is_int8_ && !layout.shares_a) {
      max_rows = min(max_rows, kKeptBytes / (plan.depth.task * a_bytes_));
    }
    plan.rows.task = split(plan.rows.slab, max_rows, layout.down, route_.mr);
    int64_t max_cols = plan.cols.slab;
    if (workers_ > 1 && layout.shares_a) max_cols = max(block_cols_, max_cols / (kWaves * across));
    // A few rows, with nothing left to pack. One panel is bound by memory, whichever core reads it.
    if (across > 1 && problem_.a.is_packed && problem_.b.is_packed && problem_.m > route_.mr) {
      max_cols = max(kLeastTaskBytes / plan.depth.task, max_cols / (2 * kWaves * across));
    }
    plan.cols.task = split(plan.cols.slab, max_cols, across, route_.nr);
    plan.cols.piece = split(plan.cols.task, block_cols_, 1, route_.nr);
    plan.rows.piece = split(plan.rows.task, group_rows(layout, plan), 1, route_.mr);
  }

  [[nodiscard]] std::optional<Plan> arrange(const Layout& layout) const {
    Plan plan{};
    plan.route = route_;
    plan.workers = static_cast<int>(workers_);
    choose_slab(layout, plan);
    if (layout.parts > 1 && sums_bytes(plan) > kSumsBytes + kSumsBytes / 8) return std::nullopt;
    choose_tasks(layout, plan);
    const bool reuses_a = plan.cols.task_pieces() > 1;
    plan.a = problem_.a.is_packed ? Feed::kHeld
             : layout.shares_a    ? Feed::kShared
             : reuses_a           ? Feed::kKept
                                  : Feed::kStreamed;
    plan.b = problem_.b.is_packed ? Feed::kHeld : layout.shares_b ? Feed::kShared : Feed::kStreamed;
    const int64_t a_uses = plan.a == Feed::kHeld ? 0 : layout.shares_a ? 1 : plan.cols.tasks();
    const int64_t b_uses = plan.b == Feed::kStreamed ? plan.rows.tasks()
                           : plan.b == Feed::kShared ? 1
                                                     : 0;
    const int64_t kept_bytes = (plan.rows.task - route_.mr) * plan.depth.task * a_bytes_;
    if (max(a_uses, b_uses) > kMaxPacks || (plan.a == Feed::kKept && kept_bytes > kKeptBytes)) {
      return std::nullopt;
    }
    // Rounds go along K, then across, then down. What is shared stays while it does not change.
    const bool is_one_depth = plan.depth.slab >= problem_.k;
    const bool a_stays = layout.shares_a && is_one_depth;
    const bool b_stays = layout.shares_b && is_one_depth && plan.cols.slab >= problem_.n;
    plan.a_packs = real(a_stays ? 1 : a_uses * ceil_div(problem_.n, plan.cols.slab));
    plan.b_packs = real(b_stays ? 1 : b_uses * ceil_div(problem_.m, plan.rows.slab));
    plan.cycles = estimate(plan);
    return plan;
  }

  [[nodiscard]] double estimate(const Plan& plan) const {
    const double rows = real(plan.rows.task);
    const double cols = real(plan.cols.task);
    const double depth = real(min(plan.depth.task, problem_.k));
    const double blocks = real(plan.cols.task_pieces());
    const bool a_is_near =
        plan.rows.task * plan.depth.task * route_.bytes() <= problem_.l2_bytes / 2;
    const double a_fetches = a_is_near ? (plan.a == Feed::kShared || plan.a == Feed::kHeld ? 1 : 0)
                             : plan.a == Feed::kStreamed ? 0
                                                         : blocks;
    const double task =
        kTaskCycles +
        rows * cols * (depth * costs_.product + real(plan.depth.task_pieces()) * costs_.sum) +
        rows * depth * ((plan.a == Feed::kShared ? 0 : costs_.pack_a) + a_fetches * costs_.fetch) +
        cols * depth * (plan.b == Feed::kStreamed ? costs_.pack_b : costs_.fetch);
    const int64_t tasks = plan.batches * plan.rows.tasks() * plan.cols.tasks() * plan.depth.tasks();
    double round = real(ceil_div(tasks, workers_)) * task;

    // Packing is shared out in pieces, of which there may be fewer than threads.
    double shared = 0;
    int64_t pieces = 0;
    for (const auto& [feed, cut, cost] : {std::tuple{plan.a, plan.rows, costs_.pack_a},
                                          std::tuple{plan.b, plan.cols, costs_.pack_b}}) {
      if (feed != Feed::kShared) continue;
      shared +=
          real(plan.batches * cut.slab * min(plan.depth.slab, problem_.k)) * (cost + costs_.fetch);
      pieces += plan.batches * cut.pieces() * plan.depth.pieces();
    }
    if (pieces > 0) round += shared / real(min(pieces, workers_)) + kPhaseCycles;
    if (plan.depth.task < problem_.k) {
      round += real(plan.batches * sums_bytes(plan) / 4) * kReduceCycles / real(workers_) +
               2 * kPhaseCycles;
    }
    return round * real(ceil_div(problem_.batch, plan.batches)) *
           real(ceil_div(problem_.m, plan.rows.slab)) * real(ceil_div(problem_.n, plan.cols.slab)) *
           real(ceil_div(problem_.k, plan.depth.slab));
  }

  const Problem& problem_;
  const Route route_;
  const Costs costs_;
  const bool is_int8_;
  const int64_t a_bytes_;
  int64_t workers_, block_cols_;
};

// Each thread takes an equal share of the weights.
Plan plan_gemv(const Backend& backend, const Route& route, const Problem& problem) {
  constexpr double kMemoryCycles = 0.1;  // for a weight, at the least
  Plan plan{};
  plan.route = route;
  plan.cycles = real(problem.batch) * (gemv_cycles(backend.rates, problem) +
                                       kMemoryCycles * real(problem.n) * real(problem.k));
  plan.workers = static_cast<int>(std::clamp<double>(plan.cycles / kMinWork, 1, problem.threads));
  plan.batches = problem.batch;
  const int64_t cols =
      round_up(ceil_div(problem.n, ceil_div(plan.workers, problem.batch)), route.nr);
  plan.rows = {problem.m, problem.m, problem.m};
  plan.cols = {problem.n, cols, cols};
  plan.depth = {problem.k, problem.k, problem.k};
  return plan;
}

auto fields_of(const Traits& t) {
  return std::tie(t.format, t.cheapest_type, t.transposed, t.in_place, t.rescales, t.has_codes,
                  t.is_packed, t.widens, t.stored_type, t.factor_depth);
}

bool is_same(const Problem& p, const Problem& q) {
  const auto fields = [](const Problem& x) {
    return std::tuple_cat(
        std::tie(x.batch, x.m, x.n, x.k, x.is_integer, x.exact, x.threads, x.l2_bytes, x.rotates),
        fields_of(x.a), fields_of(x.b));
  };
  return fields(p) == fields(q);
}

}  // namespace

Plan make_plan(const Backend& backend, const Problem& given) {
  const Choice choice = choose_route(backend, given);
  const Problem problem = choice.swaps ? swapped(given) : given;
  Plan plan = choice.route.unit == Unit::kGemv ? plan_gemv(backend, choice.route, problem)
                                               : Planner(backend, choice.route, problem).best();
  plan.swaps = choice.swaps;
  plan.team = plan.workers > 1 ? problem.threads : 1;
  return plan;
}

Plan plan_for(const Backend& backend, const Problem& problem) {
  struct Known {
    const Backend* backend;  // those that run are never freed
    Problem problem;
    Plan plan;
  };
  constexpr int kBits = 6;
  // On the heap, since glibc ends the process if a thread's variables do not fit.
  thread_local std::vector<Known> known;
  known.resize(1 << kBits);
  uint64_t hash = (problem.a.transposed ? 1 : 0) + (problem.b.transposed ? 2 : 0);
  for (const int64_t size : {problem.m, problem.n, problem.k}) {
    hash = (hash + size) * 0x9E3779B97F4A7C15;
  }
  Known& slot = known[hash >> (64 - kBits)];
  if (slot.backend != &backend || !is_same(slot.problem, problem)) {
    slot = {&backend, problem, make_plan(backend, problem)};
  }
  return slot.plan;
}

}  // namespace mp
