#include "gemm/dither.h"

#include <array>
#include <numeric>
#include <random>

#include "mixprec/kernels.h"

namespace mp {
namespace {

constexpr int kLanes = 16;
constexpr int kPhases = MP_DITHER_PERIOD / kLanes;

struct alignas(64) Table {
  std::array<float, MP_DITHER_PERIOD + MP_INTEGER_BLOCK> values;
};

// std::shuffle differs between standard libraries; the generator does not.
template <int Count>
std::array<int, Count> permutation(std::mt19937& random) {
  std::array<int, Count> order{};
  std::iota(order.begin(), order.end(), 0);
  for (int i = Count - 1; i > 0; --i) std::swap(order[i], order[random() % (i + 1)]);
  return order;
}

// Every level appears once, and over all phases each k meets one level from each 64th of the
// range. So a residual that repeats along a long K still averages out.
Table make_table(unsigned seed) {
  std::mt19937 random(seed);
  std::array<std::array<int, kLanes>, kPhases> levels{};
  for (auto& stratum : levels) stratum = permutation<kLanes>(random);
  Table table{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto strata = permutation<kPhases>(random);
    for (int phase = 0; phase < kPhases; ++phase) {
      const int level = strata[phase] * kLanes + levels[strata[phase]][lane];
      table.values[phase * kLanes + lane] =
          (static_cast<float>(level) + 0.5F) / MP_DITHER_PERIOD - 0.5F;
    }
  }
  for (int i = 0; i < MP_INTEGER_BLOCK; ++i) table.values[MP_DITHER_PERIOD + i] = table.values[i];
  return table;
}

}  // namespace

const float* dither_table(int operand) {
  static const std::array<Table, 2> tables = {make_table(1), make_table(2)};
  return tables[operand].values.data();
}

}  // namespace mp
