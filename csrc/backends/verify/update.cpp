// Checks `update`.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {
namespace {

constexpr double kTolerance = 2e-6;  // for values up to about 4

struct Element {
  double weight, mean, square, peak;
};

uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }

float joined(uint32_t weight, uint32_t low) {
  return __builtin_bit_cast(float, (weight << 16) + low - (low >= 0x8000 ? 0x10000 : 0));
}

Element stepped(const mp_update_args& args, Element at, double gradient) {
  double g = args.sign * gradient + args.decay * at.weight;
  if (args.rule == MP_SGD && args.mean != nullptr) {
    at.mean = args.mean_keep * at.mean + args.mean_gain * g;
    g = args.nesterov != 0 ? g + args.mean_keep * at.mean : at.mean;
  } else if (args.rule == MP_ADAGRAD) {
    at.square += g * g;
    g /= std::sqrt(at.square) + args.epsilon;
  } else if (args.rule == MP_ADAM) {
    at.mean += args.mean_gain * (g - at.mean);
    at.square = args.square_keep * at.square + args.square_gain * g * g;
    if (args.peak != nullptr) at.peak = std::max(at.peak, at.square);
    const double root = std::sqrt(args.peak != nullptr ? at.peak : at.square);
    g = at.mean / (root * args.root_scale + args.epsilon);
  }
  at.weight = at.weight * args.shrink - args.rate * g;
  return at;
}

void choose_factors(mp_update_args& args, bool plain) {
  args.sign = plain ? 1.0F : -1.0F;
  args.decay = plain ? 0.0F : 0.3F;
  args.shrink = plain ? 1.0F : 0.97F;
  args.rate = 0.1F;
  args.epsilon = 0.01F;
  args.mean_keep = 0.9F;
  args.mean_gain = 0.2F;
  args.square_keep = 0.7F;
  args.square_gain = 0.3F;
  args.root_scale = 1.5F;
}

// Variant 0 has no optional part, 1 has all but Nesterov's, and 2 has them all.
void check_rule(Trial& trial, const mp_backend& table, mp_update_rule rule, int variant,
                int64_t count) {
  trial.begin(printed("rule %d, variant %d, on %" PRId64 " weights", rule, variant, count));
  Grid weight(trial, MP_BF16, 1, count, 0, Fill::kMark);
  Grid low(trial, MP_BF16, 1, count, 0, Fill::kMark);
  Grid gradient(trial, variant == 1 ? MP_F32 : MP_BF16, 1, count, 0, Fill::kNan);
  Grid mean(trial, MP_F32, 1, count, 0, Fill::kMark);
  Grid square(trial, MP_F32, 1, count, 0, Fill::kMark);
  Grid peak(trial, MP_F32, 1, count, 0, Fill::kMark);
  mp_update_args args{};
  args.weight = weight.at<uint16_t>();
  args.low = low.at<int16_t>();
  args.gradient = gradient.at();
  if (rule == MP_ADAM || (rule == MP_SGD && variant > 0)) args.mean = mean.at<float>();
  if (rule != MP_SGD) args.square = square.at<float>();
  if (rule == MP_ADAM && variant > 0) args.peak = peak.at<float>();
  args.count = count;
  args.gradient_type = gradient.type;
  args.rule = rule;
  args.nesterov = variant == 2 ? 1 : 0;
  choose_factors(args, variant == 0);

  const auto element = [&](int64_t i) {
    return Element{joined(weight.code(0, i), low.code(0, i)), mean.get(0, i), square.get(0, i),
                   peak.get(0, i)};
  };
  std::vector<Element> expected;
  for (int64_t i = 0; i < count; ++i) {
    weight.set(0, i, reference::round(MP_BF16, trial.real()));
    low.set_code(0, i, trial.bits() >> 16);
    gradient.set(0, i, reference::round(gradient.type, trial.real()));
    mean.set(0, i, trial.real());
    square.set(0, i, 1.5F + trial.real());
    peak.set(0, i, 1.5F + trial.real());
    expected.push_back(stepped(args, element(i), gradient.get(0, i)));
  }
  table.update(&args);
  for (int64_t i = 0; i < count; ++i) {
    const Element actual = element(i);
    trial.expect("weight", 0, i, actual.weight, expected[i].weight, kTolerance);
    trial.expect("mean", 0, i, actual.mean, expected[i].mean, kTolerance);
    trial.expect("square", 0, i, actual.square, expected[i].square, kTolerance);
    trial.expect("peak", 0, i, actual.peak, expected[i].peak, kTolerance);
  }
}

// With w = 0 - 1 * gradient the sum is exact, so the stored bits are known.
void check_rounding(Trial& trial, const mp_backend& table, bool splits, int64_t count) {
  trial.begin(printed("%s %" PRId64 " weights", splits ? "splitting" : "rounding", count));
  Grid weight(trial, MP_BF16, 1, count, 0, Fill::kMark);
  const Grid low(trial, MP_BF16, 1, count, 0, Fill::kMark);  // stale, beside the zeros
  Grid gradient(trial, MP_F32, 1, count, 0, Fill::kNan);
  for (int64_t i = 0; i < count; ++i) {
    weight.set_code(0, i, 0);
    gradient.set(0, i, i == 3 ? INFINITY : trial.real());
    if (i == 5) gradient.set_code(0, i, 0x7FFFFFFF);
  }
  mp_update_args args{};
  args.weight = weight.at<uint16_t>();
  args.low = splits ? low.at<int16_t>() : nullptr;
  args.gradient = gradient.at();
  args.count = count;
  args.noise = 0xFFFFFFF0;
  args.sign = args.shrink = args.rate = 1.0F;
  table.update(&args);
  for (int64_t i = 0; i < count; ++i) {
    const float exact = -gradient.get(0, i);
    const uint32_t carry =
        splits ? 0x8000 : reference::noise(args.noise + static_cast<uint32_t>(i));
    const float rounded = std::isnan(exact) ? exact : joined((bits_of(exact) + carry) >> 16, 0);
    trial.expect("weight", 0, i, weight.get(0, i), rounded);
    if (splits) trial.expect("joined", 0, i, joined(weight.code(0, i), low.code(0, i)), exact);
  }
}

}  // namespace

void check_update(Trial& trial, const mp_backend& table) {
  for (const int64_t count : trial.sizes(70, {45})) {
    for (const mp_update_rule rule : {MP_SGD, MP_ADAGRAD, MP_ADAM}) {
      for (const int variant : {0, 1, 2}) check_rule(trial, table, rule, variant, count);
    }
    for (const bool splits : {false, true}) check_rounding(trial, table, splits, count);
  }
}

}  // namespace mp
