// Amax histories, and the rule that turns an amax into a scale. Real value = stored * scale.
#pragma once

#include <cstdint>

#include "mixprec/kernels.h"

namespace mp {

struct ScaleRule {
  int margin = 0;
  bool power_of_two = false;
  bool most_recent = false;
};

// amax * 2^margin / the format's maximum: always finite, normal and positive. 1 if amax is 0.
float scale_for(float amax, mp_dtype format, const ScaleRule& rule);

// One tensor's state, held by the caller: the pending maximum, then past steps, newest first.
// Passes only raise the pending maximum, so repeating one changes nothing.
class AmaxHistory {
 public:
  AmaxHistory() = default;
  AmaxHistory(float* slots, int64_t length) : slots_(slots), length_(length) {}

  // 0 if there is no past step.
  [[nodiscard]] float amax(const ScaleRule& rule) const;
  void note(float amax) const;
  // Ends a step. One with nothing pending leaves no mark.
  void roll() const;

  explicit operator bool() const { return slots_ != nullptr; }

 private:
  float* slots_ = nullptr;
  int64_t length_ = 0;
};

}  // namespace mp
