#include "ops/scaling.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>

#include "base/formats.h"

namespace mp {
namespace {

// Several threads may run one layer.
std::mutex pending_mutex;

float first_nonzero(const float* values, int64_t count) {
  const float* found = std::find_if(values, values + count, [](float v) { return v != 0.0F; });
  return found == values + count ? 0.0F : *found;
}

}  // namespace

float scale_for(float amax, mp_dtype format, const ScaleRule& rule) {
  if (amax == 0.0F || !std::isfinite(amax)) return 1.0F;
  double scale = std::ldexp(double{amax} / fp8_layout(format).max, rule.margin);
  if (rule.power_of_two) {
    int exponent = 0;
    if (std::frexp(scale, &exponent) != 0.5) scale = std::ldexp(1.0, exponent);
  }
  return static_cast<float>(std::clamp(scale, 0x1p-126, 0x1p127));
}

float AmaxHistory::amax(const ScaleRule& rule) const {
  if (rule.most_recent) return first_nonzero(slots_ + 1, length_);
  // Magnitudes order as their bits do, and a maximum of integers vectorises.
  int32_t largest = 0;
  for (int64_t step = 1; step <= length_; ++step) {
    largest = std::max(largest, __builtin_bit_cast(int32_t, slots_[step]));
  }
  return __builtin_bit_cast(float, largest);
}

void AmaxHistory::note(float amax) const {
  const std::scoped_lock lock(pending_mutex);
  // Subnormals count as zeros: their scale would saturate all of the next batch.
  slots_[0] = std::max(slots_[0], amax < 0x1p-126F ? 0.0F : amax);
  // The sign tells a step that saw only zeros from one that saw nothing.
  if (slots_[0] == 0.0F) slots_[0] = -0.0F;
}

void AmaxHistory::roll() const {
  const std::scoped_lock lock(pending_mutex);
  if (__builtin_bit_cast(int32_t, slots_[0]) == 0) return;
  slots_[0] = std::fabs(slots_[0]);
  // Zeros age the history, but never push out the last value that gives a scale.
  if (first_nonzero(slots_, length_) != 0.0F) {
    std::memmove(slots_ + 1, slots_, static_cast<size_t>(length_) * sizeof(float));
  }
  slots_[0] = 0.0F;
}

}  // namespace mp
