#include "backends/verify/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace mp::reference {
namespace {

struct Format {
  const char* name;
  int bits, mantissa_bits, least_exponent;
  double largest;
};

// In the order of mp_dtype.
constexpr Format kFormats[] = {{"fp32", 32, 23, -126, 0x1.FFFFFEp127},
                               {"bf16", 16, 7, -126, 0x1.FEp127},
                               {"fp16", 16, 10, -14, 65504.0},
                               {"E4M3", 8, 3, -6, 448.0},
                               {"E5M2", 8, 2, -14, 57344.0}};

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// Subnormals count as having the least normal exponent.
int exponent_in(const Format& format, double value) {
  const int exponent = static_cast<int>(same_bits<uint64_t>(value) >> 52 & 0x7FF) - 1023;
  return std::max(exponent, format.least_exponent);
}

}  // namespace

const char* name(mp_dtype type) { return type == MP_I8 ? "int8" : kFormats[type].name; }

double power_of_two(int exponent) {
  return same_bits<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

double spacing(mp_dtype type, double value) {
  return power_of_two(exponent_in(kFormats[type], value) - kFormats[type].mantissa_bits);
}

float round(mp_dtype type, double value) {
  const Format& format = kFormats[type];
  if (!std::isfinite(value)) return type == MP_E4M3 ? NAN : static_cast<float>(value);
  const double step = spacing(type, value);
  double magnitude = std::rint(std::abs(value) / step) * step;
  if (magnitude > format.largest) magnitude = format.bits == 8 ? format.largest : HUGE_VAL;
  return static_cast<float>(std::copysign(magnitude, value));
}

float decode(mp_dtype type, uint32_t code) {
  if (type == MP_I8) return static_cast<int8_t>(code);
  const Format& format = kFormats[type];
  if (format.least_exponent == -126) return same_bits<float>(code << (32 - format.bits));
  const uint32_t sign = 1U << (format.bits - 1);
  const uint32_t one = 1U << format.mantissa_bits;
  const auto field = static_cast<int>((code & ~sign) >> format.mantissa_bits);
  const uint32_t fraction = code & (one - 1);
  double magnitude =
      (field == 0 ? fraction : one + fraction) *
      power_of_two(std::max(field, 1) - 1 + format.least_exponent - format.mantissa_bits);
  if (magnitude > format.largest) magnitude = fraction == 0 ? HUGE_VAL : double{NAN};
  return static_cast<float>((code & sign) != 0 ? -magnitude : magnitude);
}

uint32_t encode(mp_dtype type, float value) {
  if (type == MP_I8) return static_cast<uint8_t>(static_cast<int>(value));
  const Format& format = kFormats[type];
  const uint32_t sign_bit = 1U << (format.bits - 1);
  if (std::isnan(value)) return sign_bit - 1;
  if (format.least_exponent == -126) return same_bits<uint32_t>(value) >> (32 - format.bits);
  const double magnitude =
      std::min<double>(std::abs(value), format.largest + spacing(type, format.largest));
  const uint32_t binade = exponent_in(format, magnitude) - format.least_exponent;
  const auto steps = static_cast<uint32_t>(magnitude / spacing(type, magnitude));
  return (std::signbit(value) ? sign_bit : 0) | ((binade << format.mantissa_bits) + steps);
}

uint32_t noise(uint32_t x) {
  x *= 0x9E3779B1U;
  x = (x ^ (x >> 15)) * 0x85EBCA6BU;
  return ((x ^ (x >> 13)) * 0xC2B2AE35U) >> 16;
}

}  // namespace mp::reference
