#include "gemm/trace.h"

#include "runtime/text.h"

namespace mp {
namespace {

bool uses(Entry entry, const Product& product, const Route& route, bool redid) {
  const bool is_gemv = route.unit == Unit::kGemv;
  const bool integers = route.unit == Unit::kBlockInteger;
  switch (entry) {
    case Entry::convert:  // rounds the operands, takes their amax and widens the bias
    case Entry::epilogue:
      return true;
    case Entry::transpose:
      if (is_gemv) return product.n < product.m || product.a.transposed;
      return integers && (product.a.transposed || product.b.transposed);
    case Entry::few_rows:
    case Entry::few_rows_scaled:
      return is_gemv && entry == gemv_entry(product);
    case Entry::rescale:
      if (product.out.rescales()) return true;
      return !(is_gemv && product.wider().has_codes()) &&
             (product.a.rescales() || product.b.rescales());
    case Entry::quantize:
    case Entry::measure:
    case Entry::gemm_i16:
      return integers;
    case Entry::gemm_f32:
      return route.unit == Unit::kFma || redid;
    case Entry::gemm_bf16:
      return route.unit == Unit::kBf16;
    default:
      return false;
  }
}

}  // namespace

Trace trace_product(const Backend& backend, const Product& product, const Route& route,
                    double redone) {
  std::vector<std::string> borrowed;
  for_each_entry([&](Entry entry, const char* name, auto) {
    if (backend.borrows(entry) && uses(entry, product, route, redone > 0)) {
      borrowed.emplace_back(name);
    }
  });
  std::string reason = route.reason;
  if (!borrowed.empty()) reason += " (borrows " + join(borrowed) + " from " + backend.lender + ")";
  const std::string gemv_owner =
      backend.borrows(gemv_entry(product)) ? backend.lender : backend.name;
  return {route.kernel != nullptr ? route.kernel->name : "few_rows_" + gemv_owner, backend.name,
          reason, redone};
}

}  // namespace mp
