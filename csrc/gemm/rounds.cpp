#include "gemm/rounds.h"

#include <algorithm>
#include <atomic>
#include <optional>

#include "base/threads.h"
#include "gemm/cell.h"

namespace mp {
namespace {

struct Range {
  int64_t first, count;

  bool operator==(const Range& other) const { return first == other.first && count == other.count; }
};

// One axis of a round. Its last tasks and pieces may be short, or empty.
struct Extent {
  const Cut& cut;
  Range slab;

  [[nodiscard]] Range task(int64_t index) const { return part(slab, index, cut.task); }
  [[nodiscard]] Range piece(int64_t task_index, int64_t index) const {
    return part(task(task_index), index, cut.piece);
  }
  // By its number in the whole slab.
  [[nodiscard]] Range piece(int64_t index) const {
    return piece(index / cut.task_pieces(), index % cut.task_pieces());
  }
  [[nodiscard]] int64_t pieces_of(int64_t task_index) const {
    return ceil_div(task(task_index).count, cut.piece);
  }

 private:
  static Range part(Range whole, int64_t index, int64_t length) {
    return {whole.first + index * length,
            std::clamp<int64_t>(whole.count - index * length, 0, length)};
  }
};

// A task, by its place along each axis of the round.
struct Place {
  int64_t entry, down, across, part;
};

class Round {
 public:
  // Takes the memory that all rounds share.
  Round(const Backend& backend, const Plan& plan, const Product& product, Scratch& scratch)
      : backend_(backend),
        plan_(plan),
        product_(product),
        rows_{plan.rows, {}},
        cols_{plan.cols, {}},
        depth_{plan.depth, {}},
        keeps_cells_(plan.depth.task < product.k) {
    const int64_t blocks = plan.batches * plan.depth.pieces();
    if (plan.a == Feed::kShared)
      shared_a_ = Packed(plan, Side::kA, blocks * plan.rows.pieces(), scratch);
    if (plan.b == Feed::kShared)
      shared_b_ = Packed(plan, Side::kB, blocks * plan.cols.pieces(), scratch);
    if (keeps_cells_) {
      cells_ = Cell::several(plan.batches * cells_in_entry() * plan.depth.tasks(), plan, scratch);
    }
  }

  void run(Range entries, Range rows, Range cols, Range depth) {
    // An operand that the last round packed is still there.
    const bool is_same_depth = entries == entries_ && depth == depth_.slab;
    const bool packs_a = plan_.a == Feed::kShared && !(is_same_depth && rows == rows_.slab);
    const bool packs_b = plan_.b == Feed::kShared && !(is_same_depth && cols == cols_.slab);
    entries_ = entries;
    rows_.slab = rows;
    cols_.slab = cols;
    depth_.slab = depth;
    const int64_t a_shares = packs_a ? shares(plan_.rows) : 0;
    const int64_t b_shares = packs_b ? shares(plan_.cols) : 0;
    const int64_t parts = plan_.depth.tasks();
    const int64_t tasks = entries.count * plan_.rows.tasks() * plan_.cols.tasks() * parts;
    const bool finishes = keeps_cells_ && depth.first + depth.count == product_.k;
    const int64_t cells = finishes ? entries.count * cells_in_entry() : 0;
    // A few cells are added up in slices, so that every thread has some.
    const int64_t slices = finishes && parts > 1 ? ceil_div(plan_.workers, cells) : 0;
    run_phases({{a_shares + b_shares,
                 [&](int64_t index) {
                   index < a_shares ? pack_share(Side::kA, index, a_shares)
                                    : pack_share(Side::kB, index - a_shares, b_shares);
                 }},
                {tasks, [&](int64_t index) { multiply(place_of(index)); }},
                {cells * slices,
                 [&](int64_t index) { add_parts(index / slices, index % slices, slices); }},
                {cells, [&](int64_t index) { finish(index); }}},
               plan_.team);
  }

  std::atomic<int64_t> redone{0};

 private:
  [[nodiscard]] int64_t cells_in_entry() const { return plan_.rows.pieces() * plan_.cols.pieces(); }

  [[nodiscard]] int64_t shares(const Cut& cut) const {
    return min(entries_.count * cut.pieces() * plan_.depth.pieces(), 4 * int64_t{plan_.workers});
  }

  [[nodiscard]] Place place_of(int64_t index) const {
    Place place{};
    place.across = index % plan_.cols.tasks();
    index /= plan_.cols.tasks();
    place.down = index % plan_.rows.tasks();
    index /= plan_.rows.tasks();
    place.part = index % plan_.depth.tasks();
    place.entry = index / plan_.depth.tasks();
    return place;
  }

  [[nodiscard]] Window window(int64_t entry, Range rows, Range depth) const {
    return {entries_.first + entry, rows.first, rows.count, depth.first, depth.count};
  }

  // The pieces of one block of K follow each other, as a task reads those of A.
  [[nodiscard]] Panels& shared(Side side, int64_t entry, int64_t block, int64_t piece) const {
    const int64_t pieces = (side == Side::kA ? plan_.rows : plan_.cols).pieces();
    return (side == Side::kA ? shared_a_
                             : shared_b_)[(entry * plan_.depth.pieces() + block) * pieces + piece];
  }

  // The parts of a cell follow each other.
  [[nodiscard]] Cell* parts_of(int64_t cell) const { return cells_ + cell * plan_.depth.tasks(); }

  void pack_share(Side side, int64_t share, int64_t shares) const {
    Scratch scratch;
    const UnitScope unit(backend_, plan_.route.kernel);
    const Packer packer(backend_, plan_, product_, side, scratch);
    const Extent& lines = side == Side::kA ? rows_ : cols_;
    const bool transposed = (side == Side::kA ? product_.a : product_.b).transposed;
    const int64_t pieces = lines.cut.pieces();
    const int64_t blocks = plan_.depth.pieces();
    const int64_t all = entries_.count * pieces * blocks;
    for (int64_t index = all * share / shares; index < all * (share + 1) / shares; ++index) {
      // In the order of the source's memory.
      const int64_t piece = transposed ? index % pieces : index / blocks % pieces;
      const int64_t block = transposed ? index / pieces % blocks : index % blocks;
      const int64_t entry = index / (pieces * blocks);
      const Window part = window(entry, lines.piece(piece), depth_.piece(block));
      if (part.rows > 0 && part.depth > 0) packer.pack(part, shared(side, entry, block, piece));
    }
  }

  // What a task takes for itself.
  struct Workspace {
    Workspace(const Round& round, int64_t groups, int64_t blocks)
        : multiplier(round.backend_, round.plan_, round.product_, scratch) {
      const Plan& plan = round.plan_;
      if (plan.a != Feed::kShared) {
        a_packer.emplace(round.backend_, plan, round.product_, Side::kA, scratch);
        a = Packed(plan, Side::kA, plan.a == Feed::kKept ? groups * blocks : 1, scratch);
      }
      if (plan.b != Feed::kShared) {
        b_packer.emplace(round.backend_, plan, round.product_, Side::kB, scratch);
        b = Packed(plan, Side::kB, 1, scratch);
      }
      if (!round.keeps_cells_) cells = Cell::several(blocks > 1 ? groups : 1, plan, scratch);
    }

    Scratch scratch;
    Multiplier multiplier;
    std::optional<Packer> a_packer, b_packer;
    Packed a, b;
    Cell* cells = nullptr;
  };

  void multiply(const Place& place) {
    const int64_t groups = rows_.pieces_of(place.down);
    const int64_t blocks = depth_.pieces_of(place.part);
    const int64_t strips = cols_.pieces_of(place.across);
    if (groups * blocks * strips == 0) return;
    Workspace own(*this, groups, blocks);
    for (int64_t strip = 0; strip < strips; ++strip) {
      for (int64_t block = 0; block < blocks; ++block) multiply_block(place, strip, block, own);
      if (const int64_t count = own.multiplier.flush()) redone += count;
    }
  }

  // One block of B, times all the task's rows.
  void multiply_block(const Place& place, int64_t strip, int64_t block, Workspace& own) const {
    const int64_t groups = rows_.pieces_of(place.down);
    const int64_t blocks = depth_.pieces_of(place.part);
    const Range cols = cols_.piece(place.across, strip);
    const Range depth = depth_.piece(place.part, block);
    const int64_t slab_strip = place.across * plan_.cols.task_pieces() + strip;
    const int64_t slab_block = place.part * plan_.depth.task_pieces() + block;
    const Step step{depth.count, block == 0 && depth_.slab.first == 0,
                    !keeps_cells_ && block + 1 == blocks};
    Panels& b = own.b_packer ? own.b[0] : shared(Side::kB, place.entry, slab_block, slab_strip);
    for (int64_t group = 0; group < groups; ++group) {
      const Range rows = rows_.piece(place.down, group);
      const int64_t slab_group = place.down * plan_.rows.task_pieces() + group;
      Panels& a = !own.a_packer ? shared(Side::kA, place.entry, slab_block, slab_group)
                                : own.a[plan_.a == Feed::kKept ? block * groups + group : 0];
      const bool packs_a = own.a_packer && (strip == 0 || plan_.a == Feed::kHeld);
      if (packs_a)
        own.a_packer->pack(window(place.entry, rows, depth), a, plan_.a == Feed::kStreamed);
      // After A, which may be large enough to evict it.
      if (group == 0 && own.b_packer) own.b_packer->pack(window(place.entry, cols, depth), b);
      own.multiplier.upcoming = upcoming(place, strip, block, group, packs_a);

      const int64_t index =
          (place.entry * plan_.rows.pieces() + slab_group) * plan_.cols.pieces() + slab_strip;
      Cell& cell = keeps_cells_ ? parts_of(index)[place.part] : own.cells[blocks > 1 ? group : 0];
      if (step.first) {
        cell.guard.begin(
            {entries_.first + place.entry, rows.first, rows.count, cols.first, cols.count});
      }
      own.multiplier.multiply(cell, a, b, step);
    }
  }

  // What will be packed or read next. A narrow product is bound by memory, unless that arrives
  // while it multiplies.
  [[nodiscard]] Bytes upcoming(const Place& place, int64_t strip, int64_t block, int64_t group,
                               bool packs_a) const {
    const int64_t groups = rows_.pieces_of(place.down);
    const bool is_last_block = block + 1 == depth_.pieces_of(place.part);
    const Range next_depth = depth_.piece(place.part, is_last_block ? 0 : block + 1);
    const Range next_cols = cols_.piece(place.across, is_last_block ? strip + 1 : strip);
    if (plan_.route.unit == Unit::kInt8) {
      // Each group fetches its share of the next weights. A lone panel cannot get ahead of its own.
      if (rows_.task(place.down).count <= plan_.route.mr && plan_.b == Feed::kHeld) return {};
      // After its last block, a thread is likely to take the first task that the others have not.
      Range cols = next_cols.count > 0 ? next_cols : cols_.piece(place.across + plan_.workers, 0);
      if (cols.count == 0) cols = cols_.piece(place.across, 0);
      const Bytes all = product_.b.memory(window(place.entry, cols, next_depth));
      return {all.begin + group * (all.length / groups), 1, all.length / groups, 0};
    }
    if (group + 1 < groups) {
      const Window next =
          window(place.entry, rows_.piece(place.down, group + 1), depth_.piece(place.part, block));
      return packs_a ? product_.a.memory(next) : Bytes{};
    }
    if (plan_.b == Feed::kStreamed && next_cols.count > 0)
      return product_.b.memory(window(place.entry, next_cols, next_depth));
    return packs_a && !is_last_block
               ? product_.a.memory(window(place.entry, rows_.piece(place.down, 0), next_depth))
               : Bytes{};
  }

  // The first round is the longest, and a cell or a part that it did not reach was never begun.
  [[nodiscard]] int64_t parts_in(int64_t cell) const {
    const int64_t strip = cell % plan_.cols.pieces();
    const int64_t group = cell / plan_.cols.pieces() % plan_.rows.pieces();
    if (rows_.piece(group).count == 0 || cols_.piece(strip).count == 0) return 0;
    return min(plan_.depth.tasks(), ceil_div(product_.k, plan_.depth.task));
  }

  // In a fixed order, so that the bits are the same in every run.
  void add_parts(int64_t cell, int64_t slice, int64_t slices) const {
    const int64_t count = parts_in(cell);
    if (count == 0) return;
    const Cell* const parts = parts_of(cell);
    const Tile& tile = parts->guard.tile();
    for (int64_t row = tile.rows * slice / slices; row < tile.rows * (slice + 1) / slices; ++row) {
      float* const total = parts->sums + row * parts->stride;
      for (int64_t part = 1; part < count; ++part) {
        const float* const more = parts[part].sums + row * parts->stride;
        std::transform(total, total + tile.cols, more, total, std::plus<>());
      }
    }
  }

  void finish(int64_t index) {
    const int64_t count = parts_in(index);
    if (count == 0) return;
    Cell& cell = *parts_of(index);
    for (int64_t part = 1; part < count; ++part) cell.guard.merge(parts_of(index)[part].guard);
    cell.guard.measure(backend_, cell.guard.tile(), cell.sums, cell.stride);
    Scratch scratch;
    Multiplier multiplier(backend_, plan_, product_, scratch);
    multiplier.finish(cell);
    redone += multiplier.flush();
  }

  const Backend& backend_;
  const Plan& plan_;
  const Product& product_;
  Range entries_{};
  Extent rows_, cols_, depth_;
  const bool keeps_cells_;  // their sums outlive a task, since it covers only a part of K
  Packed shared_a_, shared_b_;
  Cell* cells_ = nullptr;
};

template <class Visit>
void for_each_slab(Range whole, int64_t length, Visit visit) {
  for (int64_t done = 0; done < whole.count; done += length) {
    visit(Range{whole.first + done, min(length, whole.count - done)});
  }
}

}  // namespace

int64_t run_rounds(const Backend& backend, const Plan& plan, const Product& product,
                   const Tile& region, int64_t batches) {
  Scratch scratch;
  Round round(backend, plan, product, scratch);
  for_each_slab({region.batch, batches}, plan.batches, [&](Range entries) {
    for_each_slab({region.row, region.rows}, plan.rows.slab, [&](Range rows) {
      for_each_slab({region.col, region.cols}, plan.cols.slab, [&](Range cols) {
        for_each_slab({0, product.k}, plan.depth.slab,
                      [&](Range depth) { round.run(entries, rows, cols, depth); });
      });
    });
  });
  return round.redone;
}

}  // namespace mp
