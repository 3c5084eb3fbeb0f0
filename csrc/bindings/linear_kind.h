// The kinds of Linear that train.
#pragma once

#include <variant>

#include "bindings/call.h"
#include "ops/block_linear.h"
#include "ops/int8_linear.h"

namespace mp {

// For fp8 in blocks, their length and whether the weight's are square. For int8, its products.
using Variant = std::variant<std::monostate, std::pair<int64_t, bool>, int>;

inline void check_variant(const Variant& variant, const Settings& settings, const Tensor& weight,
                          const Tensor& rows) {
  const bool is_float = !is_fp8(weight.type) && !is_fp8(rows.type);
  if (std::holds_alternative<int>(variant)) {
    rows.require(is_float && settings.forward_format == MP_BF16, "be float, as must the weight");
  } else if (const auto* const blocks = std::get_if<1>(&variant)) {
    const int64_t length = blocks->first;
    rows.require(is_float && length > 0 && length < (1LL << 48) && length % 32 == 0 &&
                     is_fp8(settings.forward_format) && is_fp8(settings.gradient_format),
                 "be a float matrix, with fp8 blocks that the kernels support");
  }
}

class LinearKind {
 public:
  LinearKind(const LinearShape& shape, const Variant& variant) : shape(shape), plain_(shape) {
    if (const int* const products = std::get_if<int>(&variant)) in_int8_.emplace(shape, *products);
    if (const auto* const blocks = std::get_if<1>(&variant)) {
      in_blocks_.emplace(shape, blocks->first, blocks->second);
    }
  }

  [[nodiscard]] const Layer& layer() const {
    if (in_int8_) return *in_int8_;
    return in_blocks_ ? *in_blocks_ : plain_;
  }

  const LinearShape shape;

 protected:
  const Linear plain_;
  std::optional<BlockLinear> in_blocks_;
  std::optional<Int8Linear> in_int8_;
};

}  // namespace mp
