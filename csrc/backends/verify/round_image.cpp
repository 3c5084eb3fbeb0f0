// Checks `round_image` against scalar code, which it must match exactly.
#include <algorithm>
#include <cinttypes>
#include <cmath>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"

namespace mp {
namespace {

struct ImageCase {
  mp_dtype type;
  int64_t positions, channels, gap;
  bool transposed;
  int64_t groups = 1;
};

void check_image(Trial& trial, const mp_backend& table, const ImageCase& given) {
  const auto [type, positions, channels, gap, transposed, groups] = given;
  trial.begin(printed("%" PRId64 " positions of %" PRId64 " %s channels in %" PRId64
                      " groups, %s, with gaps of %" PRId64,
                      positions, channels, reference::name(type), groups,
                      transposed ? "first" : "last", gap));
  Grid src(trial, type, transposed ? channels : positions, transposed ? positions : channels, gap,
           Fill::kNan);
  const Grid dst(trial, MP_I8, positions, channels, gap, Fill::kMark);
  src.each([&](int64_t row, int64_t col) {
    const int exponent = trial.integer(5) - 5;
    const float value = std::ldexp(static_cast<float>(trial.integer(255)), exponent);
    src.set(row, col, exponent == -3 ? value * 0 : value);
  });
  std::vector<mp_code_counts> counts(groups, {1, 2, 3, 0});
  std::vector<mp_code_counts> wanted = counts;
  const mp_round_image_args args{
      {src.at(), positions, channels, src.stride, type, transposed ? 1 : 0},
      dst.at<int8_t>(),
      dst.stride,
      0.75F,
      gap == 0 ? 0 : -70,
      counts.data(),
      channels / groups};
  table.round_image(&args);
  dst.each([&](int64_t position, int64_t channel) {
    const float x = given.transposed ? src.get(channel, position) : src.get(position, channel);
    const int64_t code = std::clamp<int64_t>(std::lrint(x / args.scale) + args.zero, -128, 127);
    trial.expect("dst", position, channel, *dst.at<int8_t>(position, channel),
                 static_cast<double>(code));
    mp_code_counts& expected = wanted[channel / args.group_depth];
    expected.values += x != 0 ? 1 : 0;
    expected.codes += code != args.zero ? 1 : 0;
    expected.energy += (code - args.zero) * (code - args.zero);
  });
  const auto expect = [&](const char* what, int64_t group, int64_t actual, int64_t expected) {
    trial.expect(what, 0, group, static_cast<double>(actual), static_cast<double>(expected));
  };
  for (int64_t group = 0; group < groups; ++group) {
    expect("values", group, counts[group].values, wanted[group].values);
    expect("codes", group, counts[group].codes, wanted[group].codes);
    expect("energy", group, counts[group].energy, wanted[group].energy);
    expect("faults", group, counts[group].faults, 0);
  }
  const int64_t position = trial.bits() % positions;
  const int64_t channel = trial.bits() % channels;
  src.set(transposed ? channel : position, transposed ? position : channel,
          gap == 0 ? NAN : -INFINITY);
  table.round_image(&args);
  const int64_t group = channel / args.group_depth;
  expect("faults", group, counts[group].faults != 0 ? 1 : 0, 1);
}

}  // namespace

void check_round_image(Trial& trial, const mp_backend& table) {
  for (const mp_dtype type : {MP_F32, MP_BF16, MP_F16}) {
    for (const bool transposed : {false, true}) {
      for (const int64_t size : trial.sizes(67, {type == MP_F32 ? 67 : 3})) {
        check_image(trial, table, {type, 18, size, 3, transposed});
        check_image(trial, table, {type, size, 5, 0, transposed});
        check_image(trial, table, {type, 9, 7 * (size % 20 + 1), size % 2, transposed, 7});
      }
      if (trial.thorough())
        check_image(trial, table, {type, 64, MP_IMAGE_VALUES / 64, 1, transposed});
    }
  }
}

}  // namespace mp
