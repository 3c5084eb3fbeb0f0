// Checks `convert`.
#include <cinttypes>
#include <cmath>
#include <limits>

#include "backends/verify/checks.h"
#include "backends/verify/grid.h"
#include "kernels/tables.h"

namespace mp {
namespace {

struct Cast {
  mp_dtype src, format, dst;
  float divisor = 1.0F, multiplier = 1.0F;
  bool takes_amax = false, writes = true;
};

float expected_value(const Cast& cast, float value) {
  double scaled = value / cast.divisor * cast.multiplier;
  if (is_fp8(cast.format) && std::isfinite(value) && std::isinf(scaled)) {
    scaled = std::copysign(std::numeric_limits<float>::max(), scaled);
  }
  return reference::round(cast.format, scaled);
}

// Casts `codes`, repeated or cut to fill the shape.
void check_cast(Trial& trial, const mp_backend& table, const Cast& cast,
                const std::vector<uint32_t>& codes, int64_t rows, int64_t cols) {
  trial.begin(printed("%s to %s as %s, %" PRId64 " x %" PRId64 ", / %g * %g",
                      reference::name(cast.src), reference::name(cast.format),
                      cast.writes ? reference::name(cast.dst) : "amax only", rows, cols,
                      cast.divisor, cast.multiplier));
  Grid src(trial, cast.src, rows, cols, 3, Fill::kLarge);
  const Grid dst(trial, cast.dst, rows, cols, 5, Fill::kMark);
  const Grid portable(trial, cast.dst, rows, cols, 5, Fill::kMark);
  size_t next = trial.bits();
  src.each([&](int64_t row, int64_t col) { src.set_code(row, col, codes[next++ % codes.size()]); });
  float amax = cols % 2 == 0 ? 0.0F : 3.0F;
  float expected_amax = amax;
  mp_convert_args args{src.at(),
                       cast.writes ? dst.at() : nullptr,
                       rows,
                       cols,
                       src.stride,
                       dst.stride,
                       cast.src,
                       cast.format,
                       cast.dst,
                       cast.divisor,
                       cast.multiplier,
                       cast.takes_amax ? &amax : nullptr};
  table.convert(&args);
  args.dst = portable.at();
  args.amax = nullptr;
  mp_backend_portable.convert(&args);

  src.each([&](int64_t row, int64_t col) {
    const float value = src.get(row, col);
    if (std::isfinite(value) && std::abs(value) > expected_amax) expected_amax = std::abs(value);
    if (!cast.writes) return;
    const float actual = dst.get(row, col);
    const float expected = expected_value(cast, value);
    trial.expect("dst", row, col, actual, expected);
    if (expected == 0.0F && std::signbit(actual) != std::signbit(expected)) {
      trial.fail("a zero has the wrong sign");
    }
    trial.expect("against portable, dst", row, col, actual, portable.get(row, col));
  });
  if (cast.takes_amax) trial.expect("amax", 0, 0, amax, expected_amax);
}

// Every code of an fp8 type. For a wider one: specials, and the format's ties with their
// neighbours, all of them in fp8 and a sample otherwise.
std::vector<uint32_t> hard_codes(Trial& trial, mp_dtype type, mp_dtype format) {
  std::vector<uint32_t> codes;
  if (is_fp8(type)) {
    for (uint32_t code = 0; code < 256; ++code) codes.push_back(code);
    return codes;
  }
  const uint32_t sign = 1U << (8 * size_of(type) - 1);
  const auto add_around = [&](double value) {
    const uint32_t code = reference::encode(type, reference::round(type, value));
    const uint32_t flip = (trial.bits() & 1) * sign;
    for (const uint32_t near : {code - 1, code, code + 1}) codes.push_back(near ^ flip);
  };
  for (const double value : {0.0, -0.0, HUGE_VAL, -HUGE_VAL, double{NAN}, 464.0, 61440.0, 65520.0,
                             0x1.FFp127, 0x1p-126, 0x1p-25, 0x1p-17, 0x1p-10}) {
    add_around(value);
  }
  const int ties = trial.thorough() ? 512 : 16;
  for (int i = 0; i < ties; ++i) {
    const uint32_t code = is_fp8(format) && trial.thorough() ? i % 256 : trial.bits();
    const double value = reference::decode(format, code & (~0U >> (32 - 8 * size_of(format))));
    if (std::isfinite(value)) add_around(value + reference::spacing(format, value) / 2);
    codes.push_back(trial.bits());
  }
  return codes;
}

std::vector<uint32_t> mild_codes(Trial& trial, mp_dtype type) {
  std::vector<uint32_t> codes(211);
  for (uint32_t& code : codes) {
    code = reference::encode(type, reference::round(type, 5.0 * trial.real()));
  }
  return codes;
}

void check_values(Trial& trial, const mp_backend& table, Cast cast) {
  const std::vector<uint32_t> codes = hard_codes(trial, cast.src, cast.format);
  const auto count = static_cast<int64_t>(codes.size());
  check_cast(trial, table, cast, codes, 1, count);
  cast.takes_amax = true;
  if (trial.thorough()) check_cast(trial, table, cast, codes, 1, count);
  // A small divisor, so that scaling overflows. It has no exact reciprocal.
  cast.divisor = 0.375F;
  if (cast.format == cast.dst && (trial.bits() & 1) != 0) cast.multiplier = 1.7F;
  check_cast(trial, table, cast, codes, 2, trial.thorough() ? count / 2 + 1 : 37);
  if (cast.format != cast.dst || (!trial.thorough() && cast.dst != MP_F32)) return;
  check_cast(trial, table, {cast.src, cast.dst, cast.dst, 1.0F, 0.3F}, codes, 1, 45);
}

}  // namespace

void check_convert(Trial& trial, const mp_backend& table) {
  for (const mp_dtype src : reference::kTypes) {
    const std::vector<uint32_t> mild = mild_codes(trial, src);
    const Cast amax_only{src, src, src, 1.0F, 1.0F, true, false};
    for (const int64_t cols : trial.sizes(67, {5, 42})) {
      check_cast(trial, table, amax_only, mild, 1 + cols % 3, cols);
    }
    check_cast(trial, table, amax_only, hard_codes(trial, src, src), 2, 130);

    for (const mp_dtype format : reference::kTypes) {
      std::vector<mp_dtype> targets = {format};
      if (format != MP_F32) targets.push_back(MP_F32);
      if (is_fp8(format)) targets.push_back(MP_BF16);
      for (const mp_dtype dst : targets) {
        check_values(trial, table, {src, format, dst});
        if (dst != format) continue;
        for (const int64_t cols : trial.sizes(67, {})) {
          const bool scales = (trial.bits() & 1) != 0;
          check_cast(trial, table, {src, format, dst, scales ? 0.7F : 1.0F, 1.0F, scales}, mild,
                     1 + cols % 2, cols);
        }
      }
    }

    if (trial.thorough() && size_of(src) == 2) {
      std::vector<uint32_t> all(65536);
      for (uint32_t code = 0; code < all.size(); ++code) all[code] = code;
      check_cast(trial, table, {src, MP_F32, MP_F32}, all, 16, 4096);
    }
  }
}

}  // namespace mp
