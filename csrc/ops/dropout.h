// Dropout from a counter-based generator, so a backward pass draws the same mask again.
#pragma once

#include "ops/cast.h"

namespace mp {

class Dropout {
 public:
  // Throws std::invalid_argument unless the probability is from 0 to under 1.
  Dropout(double probability, uint64_t seed);

  // On `count` values of one line, from its `first` on. Each line has a stream of its own.
  void apply(const Backend& backend, int64_t line, int64_t first, int64_t count,
             float* values) const;

 private:
  uint64_t seed_;
  uint32_t threshold_;
  float gain_;
};

// result = dropout(input) + residual, on dense lines of `length` values. So attention draws the
// same mask as this does for its weights.
void drop(const Context& context, const Dropout& dropout, int64_t length, const Array& input,
          const std::optional<Array>& residual, const Array& result);

}  // namespace mp
