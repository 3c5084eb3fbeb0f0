#include "gemm/costs.h"

#include <numeric>

#include "base/formats.h"

namespace mp {
namespace {

int64_t block_depth(const Route& route, const Problem& problem) {
  if (route.unit == Unit::kInt8)
    return min(round_up(problem.k, 64), problem.rotates ? MP_ROTATED_DEPTH : MP_INT8_DEPTH);
  int64_t limit = route.kernel->depth_block;
  if (route.unit == Unit::kBlockInteger) limit = min(limit, MP_INTEGER_BLOCK);
  // A block must lie within the reach of one factor.
  int64_t reach = 0;
  for (const Traits* traits : {&problem.a, &problem.b}) {
    if (traits->factor_depth < problem.k) reach = std::gcd(reach, traits->factor_depth);
  }
  if (reach == 0 || route.unit == Unit::kFma) return even_piece(problem.k, limit, 32);
  return reach <= limit ? reach : std::gcd(reach, limit);
}

// To bring a value from its source into the type that a unit is fed.
double read_cost(const Traits& traits, mp_dtype type) {
  if (traits.in_place && traits.cheapest_type == type) return 0;
  return traits.rescales ? 0.3 : 0.15;
}

// `flips`: the panel runs across the lines of the source.
double pack_cost(const Route& route, const Traits& traits, bool flips, int64_t depth) {
  if (route.unit == Unit::kFma) return read_cost(traits, MP_F32) + (flips ? 0.4 : 0.18);
  const double copy = read_cost(traits, MP_BF16) + (flips ? 0.25 : 0.12);
  if (route.unit == Unit::kBf16) return copy;
  // Each row of a block also has its step chosen and its error bounded.
  return copy + 0.75 + 40 / static_cast<double>(depth);
}

double rate_of(const Rates& rates, Unit unit) {
  const double own = unit == Unit::kBlockInteger ? rates.int16
                     : unit == Unit::kBf16       ? rates.bf16
                     : unit == Unit::kInt8       ? rates.int8
                                                 : rates.fma;
  return own > 0 ? own : 2 * rates.fma;  // a plug-in may have a unit that its lender lacks
}

}  // namespace

Costs::Costs(const Rates& rates, const Route& route, const Problem& problem)
    : product(1 / rate_of(rates, route.unit)),
      sum(route.unit == Unit::kBlockInteger ? 0.45 : 0.15),
      fetch(0.04 * static_cast<double>(route.bytes())),
      depth(block_depth(route, problem)) {
  if (problem.rotates) {
    pack_a = 1.2;
    pack_b = problem.b.is_packed ? 0 : 0.9;
  } else if (route.unit == Unit::kInt8) {
    pack_a = problem.a.is_packed ? 0 : problem.a.format == MP_I8 ? 0.25 : 0.9;
    pack_b = 0.15;
  } else {
    pack_a = pack_cost(route, problem.a, problem.a.transposed, depth);
    pack_b = pack_cost(route, problem.b, !problem.b.transposed, depth);
  }
  if (route.unit != Unit::kFma && problem.a.factor_depth + problem.b.factor_depth > 0) sum += 0.2;
  for (double* cost : {&sum, &pack_a, &pack_b}) *cost *= rates.vector_time;
}

double least_cycles(const Rates& rates, const Route& route, const Problem& problem) {
  const Costs costs(rates, route, problem);
  // Kernels have narrower tiles for the last rows and columns.
  const auto m = static_cast<double>(round_up(problem.m, ceil_div(route.mr, 2)));
  const auto n = static_cast<double>(round_up(problem.n, ceil_div(route.nr, 2)));
  const auto k = static_cast<double>(problem.k);
  return m * n *
             (k * costs.product +
              static_cast<double>(ceil_div(problem.k, costs.depth)) * costs.sum) +
         k * (m * costs.pack_a + n * costs.pack_b);
}

double gemv_cycles(const Rates& rates, const Problem& problem) {
  const Traits& weights = problem.b;
  const auto m = static_cast<double>(problem.m);
  const auto n = static_cast<double>(problem.n);
  // Weights are decoded again for every four rows, and each sum ends in a sum over lanes.
  const bool in_place = weights.in_place || weights.has_codes;
  const double decode = is_fp8(weights.stored_type) ? 0.17 : 0.05;
  // Transposed ones have their sums in memory.
  const double product = (weights.transposed ? 1.5 : 1.1) / rates.fma;
  const double vector_work =
      (in_place ? 0 : 0.3) + decode * static_cast<double>(ceil_div(problem.m, 4));
  return n * static_cast<double>(problem.k) * (m * product + vector_work * rates.vector_time) +
         6 * m * n;
}

}  // namespace mp
