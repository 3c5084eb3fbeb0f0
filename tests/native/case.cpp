#include "case.h"

#include <algorithm>
#include <cinttypes>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "backends/verify/reference.h"
#include "backends/verify/trial.h"
#include "base/arithmetic.h"
#include "base/formats.h"

namespace mp {

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::runtime_error(problem);
}

Buffer::Buffer(mp_dtype type, int64_t count, bool shifted) : array{nullptr, type, count} {
  const int64_t shift = shifted ? size_of(type) : 0;
  memory_ = std::make_unique<char[]>(shift + count * size_of(type));
  array.data = memory_.get() + shift;
  std::memset(array.data, 0xFF, count * size_of(type));
}

float Buffer::get(int64_t index) const {
  if (array.type == MP_F32) return as<float>()[index];
  const uint32_t bits = size_of(array.type) == 1 ? as<uint8_t>()[index] : as<uint16_t>()[index];
  return reference::decode(array.type, bits);
}

void Buffer::set(int64_t index, float value) const {
  set_bits(index, reference::encode(array.type, value));
}

void Buffer::set_bits(int64_t index, uint32_t bits) const {
  with_unsigned(size_of(array.type), [&](auto zero) {
    as<decltype(zero)>()[index] = static_cast<decltype(zero)>(bits);
  });
}

void Buffer::expect(const std::vector<double>& expected) const {
  for (int64_t i = 0; i < array.count; ++i) {
    const float actual = get(i);
    if (actual == expected[i]) continue;
    const float wanted = reference::round(array.type, static_cast<float>(expected[i]));
    if (actual == wanted || (std::isnan(actual) && std::isnan(wanted))) continue;
    require(false, printed("%s element %" PRId64 " of %" PRId64 " is %.9g, not %.9g",
                           reference::name(array.type), i, array.count, actual, wanted));
  }
}

void Numbers::set(int64_t index, float value) {
  buffer.set(index, value);
  real[index] = value;
}

const float* Result::bias_data() const {
  return bias.real.empty() ? nullptr : bias.buffer.as<float>();
}

Output Result::output() const { return {buffer.array.data, buffer.array.type, 1.0, bias_data()}; }

void Result::check(int64_t run) {
  for (size_t i = 0; i < expected.size() && !bias.real.empty(); ++i) {
    expected[i] += bias.real[i / run % bias.real.size()];
  }
  buffer.expect(expected);
}

int64_t Case::between(int64_t least, int64_t most) {
  return least + static_cast<int64_t>(random_() % static_cast<uint64_t>(most - least + 1));
}

int64_t Case::size(int64_t most) {
  most = max(most, 1);
  const int64_t power = int64_t{1} << between(0, std::ilogb(most) + 1);
  const int64_t size = one_in(3) ? power + between(-1, 1) : between(power / 2, power);
  return size > most ? between(ceil_div(most, 2), most) : max(size, 1);
}

std::array<int64_t, 3> Case::sides() {
  // Bounds the operands and the result, which cost more to fill and compare than to multiply.
  const int64_t area = work / 16;
  const int64_t first = size(static_cast<int64_t>(std::sqrt(area)));
  const int64_t second = size(min(area / first, 2 * static_cast<int64_t>(std::sqrt(area))));
  const int64_t room =
      std::min<int64_t>({work / (first * second), area / max(first, second), 70000});
  std::array<int64_t, 3> sides{first, second, one_in(2) ? size(room) : between(1, room)};
  std::swap(sides[2], sides[between(0, 2)]);
  return sides;
}

Numbers Case::numbers(mp_dtype type, int64_t count, int least, int most) {
  Numbers made{buffer(type, count), std::vector<double>(count), {}};
  made.values = {made.buffer.array.data, type, type};
  std::vector<uint32_t> bits;
  for (int value = least; value <= most; ++value) {
    bits.push_back(reference::encode(type, static_cast<float>(value)));
  }
  for (int64_t i = 0; i < count; ++i) {
    const int64_t value = between(least, most);
    made.buffer.set_bits(i, bits[value - least]);
    made.real[i] = static_cast<double>(value);
  }
  return made;
}

Numbers Case::operand(mp_dtype format, int64_t count) {
  const mp_dtype type = one_in(2) ? format : float_type();
  Numbers made = numbers(type, count);
  made.values.format = format;
  if (is_fp8(format)) made.values.scale = pick({0.5F, 1.0F, 2.0F});
  for (int64_t i = 0; i < count; ++i) {
    if (is_fp8(type)) made.real[i] *= made.values.scale;
    // Every format rounds this away, and a result shows it if none did.
    if (type == MP_F32) made.buffer.as<float>()[i] *= 1 + 0x1p-14F;
  }
  return made;
}

Numbers Case::scales(int64_t count, std::initializer_list<float> options) {
  Numbers made = numbers(MP_F32, count, 1, 1);
  for (int64_t i = 0; i < count; ++i) made.set(i, pick(options));
  return made;
}

Result Case::result(int64_t count, int64_t channels) {
  return {buffer(one_in(2) ? MP_F32 : float_type(), count),
          numbers(MP_F32, one_in(2) ? channels : 0), std::vector<double>(count)};
}

void add_products(const std::vector<double>& a, bool a_transposed, const std::vector<double>& b,
                  bool b_transposed, const std::array<int64_t, 3>& sides, double* sums) {
  const auto [m, n, k] = sides;
  const int64_t a_step = a_transposed ? m : 1;
  const int64_t b_step = b_transposed ? n : 1;
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t col = 0; col < n; ++col) {
      const int64_t a_first = a_transposed ? row : row * k;
      const int64_t b_first = b_transposed ? col : col * k;
      double sum = 0;
      for (int64_t i = 0; i < k; ++i) sum += a[a_first + i * a_step] * b[b_first + i * b_step];
      sums[row * n + col] += sum;
    }
  }
}

}  // namespace mp
