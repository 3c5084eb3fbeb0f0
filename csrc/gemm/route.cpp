#include "gemm/route.h"

#include <utility>

#include "base/formats.h"
#include "gemm/costs.h"
#include "gemm/legacy.h"

namespace mp {
namespace {

constexpr int64_t kMaxGemvRows = 32;
constexpr int64_t kTinySide = 16;
constexpr int64_t kDirectCols = 128;
constexpr double kTransposeCycles = 0.8;  // for each output of a product that swaps sides

Route route_of(Unit unit, const mp_gemm_kernel* kernel, const char* reason) {
  return {unit, kernel, kernel->mr, kernel->nr, reason};
}

struct Option {
  Choice choice;
  double cycles;
};

Option on_best_side(const Backend& backend, const Route& route, const Problem& problem) {
  const Rates& rates = backend.rates;
  const double straight = least_cycles(rates, route, problem);
  const double crossed = least_cycles(rates, route, swapped(problem)) +
                         kTransposeCycles * rates.vector_time * static_cast<double>(problem.m) *
                             static_cast<double>(problem.n);
  return crossed < straight ? Option{{route, true}, crossed} : Option{{route, false}, straight};
}

Option fastest_packed(const Backend& backend, const Problem& problem, bool fits_bf16) {
  const auto fma = [&](const char* reason) {
    Route route = route_of(Unit::kFma, backend.gemm_f32, reason);
    if (backend.direct_f32 != nullptr) route.direct_cols = kDirectCols;
    return on_best_side(backend, route, problem);
  };
  if (!fits_bf16) return fma("the operands have too many bits for the faster routes");
  if (backend.gemm_bf16 != nullptr) {
    return on_best_side(
        backend, route_of(Unit::kBf16, backend.gemm_bf16, "the backend has a bf16 unit"), problem);
  }
  if (backend.gemm_i16 == nullptr) return fma("the backend has no faster unit");
  if (problem.exact) return fma("exact mode rules out the block-integer route");
  const Option floats = fma("too small to repay the conversion to integers");
  const Option integers = on_best_side(
      backend,
      route_of(Unit::kBlockInteger, backend.gemm_i16, "int16 multiply-add is faster than FMA"),
      problem);
  return integers.cycles < floats.cycles ? integers : floats;
}

Choice fastest(const Backend& backend, const Problem& problem, bool fits_bf16) {
  const Choice gemv{{Unit::kGemv, nullptr, 1, 32, "too few rows or columns to repay packing"},
                    problem.n < problem.m};
  const int64_t narrow = min(problem.m, problem.n);
  const int64_t wide = max(problem.m, problem.n);
  // GEMV shares only the wide side among threads, so a long K of a small output is not for it.
  const bool is_shallow = problem.k <= 4096 + 16 * wide;
  if (narrow <= 2 || (wide <= kTinySide && is_shallow)) return gemv;
  const Option packed = fastest_packed(backend, problem, fits_bf16);
  const bool gemv_wins =
      narrow <= kMaxGemvRows && is_shallow &&
      gemv_cycles(backend.rates, gemv.swaps ? swapped(problem) : problem) < packed.cycles;
  return gemv_wins ? gemv : packed.choice;
}

bool is_borrowed(const Backend& backend, const Problem& problem, const Choice& choice) {
  const Unit unit = choice.route.unit;
  if (unit == Unit::kGemv) return backend.borrows(gemv_entry(choice.swaps ? problem.a : problem.b));
  if (unit == Unit::kFma) return backend.borrows(Entry::gemm_f32);
  return backend.borrows(unit == Unit::kBf16 ? Entry::gemm_bf16 : Entry::gemm_i16);
}

}  // namespace

Problem swapped(Problem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  return problem;
}

Choice choose_route(const Backend& backend, const Problem& problem) {
  if (problem.is_integer) {
    const mp_codes_kernel kernel = codes_kernel(backend);
    return {{Unit::kInt8, nullptr, kernel.mr, kernel.nr, "exact int8 sums"}, false};
  }
  const bool fits_bf16 = holds(MP_BF16, problem.a.format) && holds(MP_BF16, problem.b.format);
  const Choice best = fastest(backend, problem, fits_bf16);
  if (!is_borrowed(backend, problem, best)) return best;
  // Whoever selects a plug-in wants its kernels to do the work, even where they are slower.
  for (const auto& [unit, kernel] :
       {std::pair{Unit::kBf16, fits_bf16 ? backend.gemm_bf16 : nullptr},
        std::pair{Unit::kBlockInteger, fits_bf16 && !problem.exact ? backend.gemm_i16 : nullptr},
        std::pair{Unit::kFma, backend.gemm_f32}}) {
    if (kernel == nullptr) continue;
    const Route own = route_of(unit, kernel, "the plug-in's own kernel comes before borrowed ones");
    if (!is_borrowed(backend, problem, {own, false}))
      return on_best_side(backend, own, problem).choice;
  }
  return best;
}

}  // namespace mp
