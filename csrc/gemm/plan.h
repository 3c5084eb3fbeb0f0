// How a product runs: its unit, its blocking, and its share for each thread. A plan is a pure
// function of the problem and the backend, so it can be tested for any machine.
//
// A product is done in rounds, each over one slab of it, whose size bounds the memory. A round
// first packs the operands that its tasks share. Each task then multiplies some rows by some
// columns over a part of K: a block of B stays in the L2 cache while groups of A's rows pass it.
#pragma once

#include "backends/backends.h"
#include "base/arithmetic.h"
#include "gemm/source.h"

namespace mp {

struct Problem {
  int64_t batch, m, n, k;
  Traits a, b;
  bool is_integer, exact;
  int threads;
  int64_t l2_bytes;
  bool rotates = false;  // an integer product rounds both operands, block by block
};

enum class Unit : uint8_t { kGemv, kFma, kBlockInteger, kBf16, kInt8 };

// A unit, and the shape of its kernel.
struct Route {
  Unit unit;
  const mp_gemm_kernel* kernel;  // null for GEMV and int8
  int64_t mr, nr;
  const char* reason;
  int64_t direct_cols = 0;  // with up to this many columns, `direct_f32` reads A unpacked

  // Of a packed value. A panel of codes reserves twice as many.
  [[nodiscard]] int64_t bytes() const {
    return unit == Unit::kFma ? 4 : unit == Unit::kInt8 ? 1 : 2;
  }
};

// The nested lengths along one axis: of a round, of a task, and of a group or a block.
struct Cut {
  int64_t slab, task, piece;

  [[nodiscard]] int64_t tasks() const { return ceil_div(slab, task); }
  [[nodiscard]] int64_t task_pieces() const { return ceil_div(task, piece); }
  [[nodiscard]] int64_t pieces() const { return tasks() * task_pieces(); }
};

// When an operand is packed.
enum class Feed : uint8_t {
  kStreamed,  // piece by piece, by each task, just before its only use there
  kKept,      // by each task, which uses it for several blocks of columns
  kShared,    // once in a round, for all its tasks
  kHeld,      // never: it is in the kernel's layout already, as a frozen weight is
};

struct Plan {
  Route route;
  bool swaps;       // B and A change sides, and all below is of the transposed product
  int workers;      // that the tasks are cut for
  int team;         // all threads or one, since libgomp ends those that a smaller team leaves out
  int64_t batches;  // in a round
  Cut rows, cols, depth;
  Feed a, b;
  double a_packs, b_packs;  // how often each value is packed
  double cycles;            // an estimate
};

Plan make_plan(const Backend& backend, const Problem& given);

// The same, from a small cache of this thread's: a search would slow a small product.
Plan plan_for(const Backend& backend, const Problem& problem);

}  // namespace mp
