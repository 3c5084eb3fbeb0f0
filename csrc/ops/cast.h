// Threaded casts of dense arrays.
#pragma once

#include <optional>

#include "backends/context.h"
#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/scratch.h"

namespace mp {

struct Array {
  void* data;
  mp_dtype type;
  int64_t count;

  [[nodiscard]] Array part(int64_t first, int64_t length) const {
    return {advance(data, first * size_of(type)), type, length};
  }
};

// to = round(from / divisor * multiplier). If `amax` is given, it receives finite_amax(from).
void cast(const Context& context, const Array& from, const Array& to, float divisor = 1.0F,
          float multiplier = 1.0F, float* amax = nullptr);

// An optional vector as fp32, unrounded.
const float* widen_bias(const Context& context, const std::optional<Array>& bias, Scratch& scratch);

// The largest finite magnitude, or 0.
float finite_amax(const Context& context, const Array& values);

}  // namespace mp
