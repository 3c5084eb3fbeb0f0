// Which kernel a product gets: a pure function of the table, the formats and the shape.
#pragma once

#include "gemm/product.h"

namespace mp {

enum class Unit : uint8_t { kGemv, kFma, kBlockInteger, kBf16 };

struct Route {
  Unit unit;
  const mp_gemm_kernel* kernel;  // null for GEMV
  const char* reason;

  // The type that the packers are fed, which is as wide as what they write.
  [[nodiscard]] mp_dtype feed() const { return unit == Unit::kFma ? MP_F32 : MP_BF16; }
};

// Up to this many rows, 8-bit weights with scales are read in place.
constexpr int64_t kMaxGemvRowsOfCodes = 16;

inline Entry gemv_entry(const Product& product) {
  return product.wider().has_codes() ? Entry::few_rows_scaled : Entry::few_rows;
}

Route choose_route(const Backend& backend, const Product& product, bool exact);

inline Route fma_route(const Backend& backend, const char* reason = "") {
  return {Unit::kFma, backend.gemm_f32, reason};
}

}  // namespace mp
