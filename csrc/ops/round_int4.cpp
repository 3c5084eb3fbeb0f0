#include "ops/round_int4.h"

#include "base/threads.h"

namespace mp {
namespace {

// One value of each of four rows.
using Quad = float __attribute__((vector_size(16)));
using QuadBits = uint32_t __attribute__((vector_size(16)));
constexpr int64_t kQuadRows = 4;

// The fit has many local minima, so it starts from several spans, as shares of the group's own.
constexpr float kSpans[] = {1.0F, 0.93F, 1.05F};
constexpr int kRefits = 4;

Quad clamped(Quad value, float least, float most) {
  value = value > least ? value : Quad{} + least;
  return value < most ? value : Quad{} + most;
}

Quad nearest(Quad value) { return value + 0x1.8p23F - 0x1.8p23F; }

Quad in_bf16(Quad value) {
  return __builtin_bit_cast(Quad, (__builtin_bit_cast(QuadBits, value) + 0x8000) & 0xFFFF0000);
}

struct Levels {
  Quad scale, zero;

  [[nodiscard]] Quad inverse() const { return scale > 0x1p-126F ? 1.0F / scale : Quad{}; }
  [[nodiscard]] Quad code(Quad value, Quad inverse) const {
    return nearest(clamped(value * inverse + zero, 0, 15));
  }
};

Quad in_sixteenths(Quad zero) { return nearest(clamped(zero * 16, 0, 255)) / 16; }

class Group {
 public:
  Group(const Quad* values, const float* importance, int64_t count)
      : values_(values), importance_(importance), count_(count) {
    for (int64_t k = 0; k < count; ++k) {
      low_ = values[k] < low_ ? values[k] : low_;
      high_ = values[k] > high_ ? values[k] : high_;
      fault += values[k] * 0.0F;
      total_ += weight(k);
      sum_ += weight(k) * values[k];
      energy += weight(k) * values[k] * values[k];
    }
    best = spanning(1.0F);
    if (importance == nullptr) return;
    error = Quad{} + __builtin_inff();
    for (const float span : kSpans) {
      Levels levels = spanning(span);
      for (int round = 0; round <= kRefits; ++round) levels = try_and_refit(levels);
    }
  }

  Levels best{};
  Quad error{}, energy{};
  Quad fault{};  // NaN for values that are not all finite

 private:
  [[nodiscard]] float weight(int64_t k) const {
    return importance_ != nullptr ? importance_[k] : 1;
  }

  [[nodiscard]] Levels spanning(float share) const {
    const Quad scale = high_ / 15 - low_ / 15;
    return {in_bf16(scale * share), in_sixteenths(7.5F + (-low_ / scale - 7.5F) / share)};
  }

  // Keeps the levels if they are the best so far, and returns those that fit their codes.
  Levels try_and_refit(const Levels& levels) {
    const Quad inverse = levels.inverse();
    Quad codes{};
    Quad squares{};
    Quad products{};
    Quad own{};
    for (int64_t k = 0; k < count_; ++k) {
      // Centred on the zero, so that the sums cancel less.
      const Quad code = levels.code(values_[k], inverse) - levels.zero;
      const Quad weighted = importance_[k] * code;
      const Quad difference = values_[k] - levels.scale * code;
      codes += weighted;
      squares += weighted * code;
      products += weighted * values_[k];
      own += importance_[k] * difference * difference;
    }
    const auto is_better = own < error;
    best = {is_better ? levels.scale : best.scale, is_better ? levels.zero : best.zero};
    error = is_better ? own : error;

    const Quad slope = (total_ * products - codes * sum_) / (total_ * squares - codes * codes);
    const Quad zero = in_sixteenths(levels.zero + (codes - sum_ / slope) / total_);
    const Quad shift = zero - levels.zero;
    const Quad scale = (products - shift * sum_) / (squares - shift * (2 * codes - shift * total_));
    const auto is_usable = scale > 0 && scale < 2 * levels.scale;
    return {is_usable ? in_bf16(scale) : levels.scale, is_usable ? zero : levels.zero};
  }

  const Quad* values_;
  const float* importance_;
  int64_t count_;
  Quad low_{}, high_{}, sum_{};
  float total_ = 0;
};

}  // namespace

void round_to_int4(const Context& context, const Array& weights, int64_t depth, int64_t group_depth,
                   const float* importance, const Int4Rows& out) {
  const int64_t all_rows = weights.count / depth;
  const int64_t groups = ceil_div(depth, group_depth);
  parallel_for(ceil_div(all_rows, kQuadRows), context.threads, [&](int64_t task) {
    const int64_t first = task * kQuadRows;
    const int64_t rows = min(kQuadRows, all_rows - first);
    Scratch scratch;
    const Array wide{scratch.take_zeroed<float>(kQuadRows * depth), MP_F32, rows * depth};
    cast({context.backend}, weights.part(first * depth, wide.count), wide);
    auto* const values = scratch.take<Quad>(depth);
    const auto* const from = static_cast<const float*>(wide.data);
    for (int64_t k = 0; k < depth; ++k) {
      values[k] = Quad{from[k], from[depth + k], from[2 * depth + k], from[3 * depth + k]};
    }
    Quad error{};
    Quad energy{};
    for (int64_t index = 0, k = 0; index < groups; ++index) {
      const int64_t end = min(depth, k + group_depth);
      const Group group(values + k, importance != nullptr ? importance + k : nullptr, end - k);
      error += group.error;
      energy += group.energy;
      const Quad inverse = group.best.inverse();
      for (; k < end; ++k) {
        const Quad code = group.best.code(values[k], inverse);
        for (int64_t row = 0; row < rows; ++row) {
          out.codes[(first + row) * depth + k] = static_cast<uint8_t>(code[row]);
        }
      }
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t at = (first + row) * groups + index;
        out.scales[at] = group.best.scale[row] + group.fault[row];
        out.zeros[at] = static_cast<uint8_t>(16 * group.best.zero[row]);
      }
    }
    for (int64_t row = 0; row < rows; ++row) {
      out.errors[2 * (first + row)] = error[row];
      out.errors[2 * (first + row) + 1] = energy[row];
    }
  });
}

}  // namespace mp
