#include "gemm/trace.h"

#include "base/text.h"
#include "gemm/legacy.h"
#include "gemm/route.h"

namespace mp {
namespace {

bool int8_uses(Entry entry, const Backend& backend, const Product& product) {
  if (entry == Entry::gemm_codes) return backend.gemm_i8 == nullptr;
  if (entry == Entry::widen_i4) return product.b.widens;
  if (product.rotates()) return entry == Entry::rotate;
  if (product.coding->rule == Coding::Rule::kImage) return entry == Entry::round_image;
  return entry ==
         (product.coding->rule == Coding::Rule::kDynamic ? Entry::round_i16 : Entry::round_i8);
}

bool uses(Entry entry, const Backend& backend, const Product& product, const Plan& plan,
          bool redid) {
  const Unit unit = plan.route.unit;
  if (unit == Unit::kInt8) return int8_uses(entry, backend, product);
  const bool is_gemv = unit == Unit::kGemv;
  const bool integers = unit == Unit::kBlockInteger;
  const bool any_transposed = product.a.transposed || product.b.transposed;
  const Source& weights = plan.swaps ? product.a : product.b;
  switch (entry) {
    case Entry::convert:  // rounds the operands, takes their amax and widens the bias
      return true;
    case Entry::sink:
      return backend.epilogue == nullptr;
    case Entry::transpose:
      return plan.swaps || (is_gemv && product.a.transposed) ||
             (integers && any_transposed && backend.quantize_transposed == nullptr);
    case Entry::quantize_transposed:
      return integers && any_transposed && backend.quantize_transposed != nullptr;
    case Entry::few_rows:
    case Entry::few_rows_scaled:
      return is_gemv && entry == gemv_entry(weights);
    case Entry::rescale:
      return !(is_gemv && weights.has_codes) && (product.a.rescales || product.b.rescales);
    case Entry::quantize:
    case Entry::measure:
    case Entry::gemm_i16:
      return integers;
    case Entry::gemm_f32:
      return unit == Unit::kFma || redid;
    case Entry::gemm_bf16:
      return unit == Unit::kBf16;
    default:
      return false;
  }
}

std::string kernel_name(const Backend& backend, const Product& product, const Plan& plan) {
  if (plan.route.unit == Unit::kInt8) return codes_kernel(backend).name;
  if (plan.route.unit != Unit::kGemv) return plan.route.kernel->name;
  return "few_rows_" + backend.owner_of(gemv_entry(plan.swaps ? product.a : product.b));
}

}  // namespace

Trace trace_product(const Backend& backend, const Product& product, const Plan& plan,
                    double redone) {
  std::vector<std::string> borrowed;
  for_each_entry([&](Entry entry, const char* name, auto) {
    if (backend.borrows(entry) && uses(entry, backend, product, plan, redone > 0)) {
      borrowed.emplace_back(name);
    }
  });
  std::string reason = plan.route.reason;
  if (product.coding != nullptr && product.coding->rule == Coding::Rule::kDynamic) {
    reason += ", with 16 bits for a row's outliers";
  }
  if (product.b.widens) reason += ", on 4-bit weights that are widened in each call";
  if (product.rotates()) reason += ", of rotated blocks";
  if (!borrowed.empty()) reason += " (borrows " + join(borrowed) + " from " + backend.lender + ")";
  return {kernel_name(backend, product, plan), backend.name, reason, redone};
}

}  // namespace mp
