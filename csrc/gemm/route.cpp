#include "gemm/route.h"

#include "formats/formats.h"
#include "runtime/arithmetic.h"

namespace mp {
namespace {

// In AVX2 cycles for each multiply-add. FMA takes 1/16 of a cycle for one, and int16 about half.
bool integers_repay(const Product& product) {
  constexpr double kSaving = 0.028;
  constexpr double kPerValue = 0.7;  // of an operand, to round it to int16
  constexpr double kPerBlock = 16;   // of a row, to choose its step and bound its error
  constexpr double kPerSum = 0.2;    // to scale and measure it
  const auto depth = static_cast<double>(min(product.k, MP_INTEGER_BLOCK));
  const double reuse = 1 / static_cast<double>(product.m) + 1 / static_cast<double>(product.n);
  return (kPerValue + kPerBlock / depth) * reuse + kPerSum / depth < kSaving;
}

Route fastest_route(const Backend& backend, const Product& product, bool fits_bf16, bool exact) {
  const bool has_bf16 = fits_bf16 && backend.gemm_bf16 != nullptr;
  const int64_t narrow = min(product.m, product.n);
  const int64_t wide = max(product.m, product.n);
  // Weights in place are bound by memory. Staged ones gain less from skipping the packing.
  const Source& weights = product.wider();
  const int64_t few = weights.has_codes()                        ? kMaxGemvRowsOfCodes
                      : !weights.in_place(weights.cheapest_type) ? 4
                      : has_bf16                                 ? 6
                                                                 : 12;
  // Dot products end in a sum over lanes, which a short K cannot repay.
  if (wide <= 16 || (narrow <= few && (product.k >= 128 || narrow <= 2))) {
    return {Unit::kGemv, nullptr, "too few rows or columns to repay packing"};
  }
  if (has_bf16) return {Unit::kBf16, backend.gemm_bf16, "the backend has a bf16 unit"};
  if (!fits_bf16)
    return fma_route(backend, "the operands have too many bits for the faster routes");
  if (backend.gemm_i16 == nullptr) return fma_route(backend, "the backend has no faster unit");
  if (exact) return fma_route(backend, "exact mode rules out the block-integer route");
  if (!integers_repay(product)) {
    return fma_route(backend, "too small to repay the conversion to integers");
  }
  return {Unit::kBlockInteger, backend.gemm_i16, "int16 multiply-add is faster than FMA"};
}

bool is_borrowed(const Backend& backend, const Product& product, Unit unit) {
  if (unit == Unit::kGemv) return backend.borrows(gemv_entry(product));
  if (unit == Unit::kFma) return backend.borrows(Entry::gemm_f32);
  return backend.borrows(unit == Unit::kBf16 ? Entry::gemm_bf16 : Entry::gemm_i16);
}

}  // namespace

Route choose_route(const Backend& backend, const Product& product, bool exact) {
  const bool fits_bf16 = holds(MP_BF16, product.a.format) && holds(MP_BF16, product.b.format);
  const Route fastest = fastest_route(backend, product, fits_bf16, exact);
  if (!is_borrowed(backend, product, fastest.unit)) return fastest;
  // Whoever selects a plug-in wants its kernels to do the work, even where they are slower.
  constexpr const char* kOwn = "the plug-in's own kernel comes before borrowed ones";
  for (const Route& own :
       {Route{Unit::kBf16, fits_bf16 ? backend.gemm_bf16 : nullptr, kOwn},
        Route{Unit::kBlockInteger, fits_bf16 && !exact ? backend.gemm_i16 : nullptr, kOwn},
        fma_route(backend, kOwn)}) {
    if (own.kernel != nullptr && !is_borrowed(backend, product, own.unit)) return own;
  }
  return fastest;
}

}  // namespace mp
