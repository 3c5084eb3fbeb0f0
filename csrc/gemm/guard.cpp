#include "gemm/guard.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "runtime/arithmetic.h"

namespace mp {
namespace {

constexpr double kLineLimit = 0x1p-18;  // squared, as are the variances and energies
constexpr double kTileLimit = 0x1p-22;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Redoing lines packs the whole other operand, which costs as much as this many more of them.
// It is the partition's cost of packing one value.
constexpr double kPackLines = 24;
// A redone column is stored a value at a time. The estimate is 16 cycles of AVX2's multiply-adds.
constexpr double kStoreCost = 256;

// Sums `term` over four chains, since one would wait for every addition.
template <class Term>
double sum(int64_t count, Term term) {
  double chains[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int chain = 0; chain < 4; ++chain) chains[chain] += term(i + chain);
  }
  for (; i < count; ++i) chains[0] += term(i);
  return (chains[0] + chains[1]) + (chains[2] + chains[3]);
}

// A residual lies in an interval one step wide, so its variance is at most a quarter of step^2.
double noise_bound(float step) { return 0.25 * step * step; }

// Rows with infinite energy were packed as zeros. They fail by themselves, and spoil no others.
void add_line_bounds(double* variance, const IntegerStats& own, int64_t own_rows,
                     const IntegerStats& other, int64_t other_rows) {
  const double noise = sum(other_rows, [&](int64_t i) { return noise_bound(other.step[i]); });
  const double energy =
      sum(other_rows, [&](int64_t i) { return other.step[i] == 0 ? 0.0 : other.energy[i]; });
  for (int64_t i = 0; i < own_rows; ++i) {
    // A row with infinite energy gets NaN if `noise` is 0. `passes` rejects NaN too.
    variance[i] += noise_bound(own.step[i]) * energy + own.energy[i] * noise;
  }
}

bool passes(double variance, double energy, double limit) {
  return variance <= limit * energy && energy < kInfinity;
}

}  // namespace

Guard::Guard(Unit unit, const Sink& out, int64_t max_rows, int64_t max_cols, Scratch& scratch)
    : unit_(unit), tile_limit_(out.rescales() ? kTileLimit / 4 : kTileLimit) {
  if (unit != Unit::kBlockInteger) return;
  rows_ = {scratch.take<double>(max_rows), scratch.take<float>(max_rows)};
  cols_ = {scratch.take<double>(max_cols), scratch.take_zeroed<float>(max_cols + 16)};
}

void Guard::begin(const Tile& tile) {
  tile_ = tile;
  variance_ = 0;
  products_ = 0;
  may_flush_ = false;
  if (unit_ != Unit::kBlockInteger) return;
  std::fill_n(rows_.variance, tile.rows, 0.0);
  std::fill_n(cols_.variance, tile.cols, 0.0);
  forget_sums();
}

void Guard::forget_sums() {
  if (unit_ != Unit::kBlockInteger) return;
  std::fill_n(rows_.energy, tile_.rows, 0.0F);
  std::fill_n(cols_.energy, tile_.cols, 0.0F);
}

void Guard::add_block(const Panels& a, const Panels& b, int64_t first_col, int64_t cols,
                      int64_t depth) {
  if (unit_ == Unit::kBf16) {
    const int a_exponent = a.smallest >> 7;
    const int b_exponent = b.smallest >> 7;
    // Sums are multiples of the last bit of the least product, 14 places below its first.
    const bool tiny_sums = (a_exponent - 127) + (b_exponent - 127) - 14 < -126;
    may_flush_ = may_flush_ || a_exponent == 0 || b_exponent == 0 || tiny_sums;
  }
  if (unit_ != Unit::kBlockInteger) return;
  add_line_bounds(rows_.variance, a.stats, tile_.rows, b.stats, cols);
  add_line_bounds(cols_.variance + first_col, b.stats, cols, a.stats, tile_.rows);
  products_ += depth * cols;
  // A dithered residual's mean magnitude is twice its variance.
  variance_ += 0.5 * sum(round_up(depth, 32), [&](int64_t k) {
                 return double{a.stats.k_residual[k]} * b.stats.k_energy[k] +
                        double{b.stats.k_residual[k]} * a.stats.k_energy[k];
               });
}

void Guard::merge(const Guard& other) {
  variance_ += other.variance_;
  products_ += other.products_;
  may_flush_ = may_flush_ || other.may_flush_;
  if (unit_ != Unit::kBlockInteger) return;
  for (int64_t i = 0; i < tile_.rows; ++i) rows_.variance[i] += other.rows_.variance[i];
  for (int64_t i = 0; i < tile_.cols; ++i) cols_.variance[i] += other.cols_.variance[i];
}

void Guard::measure(const mp_backend& backend, const Tile& part, const float* sums,
                    int64_t stride) {
  if (unit_ != Unit::kBlockInteger) return;
  const mp_measure_args args{sums,
                             part.rows,
                             part.cols,
                             stride,
                             rows_.energy + (part.row - tile_.row),
                             cols_.energy + (part.col - tile_.col)};
  backend.measure(&args);
}

Rejected Guard::rejected() const {
  if (may_flush_) return {true};
  if (unit_ != Unit::kBlockInteger) return {};
  const double energy = sum(tile_.rows, [&](int64_t i) { return rows_.energy[i]; });
  // The dither has 1024 levels, so each residual keeps a bias of up to 2^-11 of a step. Along K
  // that grows faster than the noise; this bounds its square as a multiple of the line bounds.
  const double depth = static_cast<double>(products_) / static_cast<double>(tile_.cols);
  const double bias = 0x1p-19 * depth;
  const double line_bounds = sum(tile_.rows, [&](int64_t i) {
    return rows_.variance[i] < kInfinity ? rows_.variance[i] : 0.0;
  });
  const double line_bias = 1 + std::sqrt(bias) / 4;
  const double deviation = std::sqrt(variance_) + std::sqrt(bias * line_bounds) / 2;
  if (!passes(deviation * deviation, energy, tile_limit_)) return {true};
  const double line_limit = kLineLimit / (line_bias * line_bias);

  const auto failing = [&](const Lines& lines, int64_t first, int64_t count) {
    std::vector<int64_t> found;
    for (int64_t i = 0; i < count; ++i) {
      if (!passes(lines.variance[i], lines.energy[i], line_limit)) found.push_back(first + i);
    }
    return found;
  };
  Rejected rejected{false, failing(rows_, tile_.row, tile_.rows),
                    failing(cols_, tile_.col, tile_.cols)};
  // As a share of the cost of redoing the tile.
  const auto cost = [](const std::vector<int64_t>& lines, double each, int64_t all) {
    if (lines.empty()) return 0.0;
    return (static_cast<double>(lines.size()) * each + kPackLines) /
           (static_cast<double>(all) + kPackLines);
  };
  const double share =
      cost(rejected.rows, 1, tile_.rows) + cost(rejected.cols, 1 + kStoreCost / depth, tile_.cols);
  return share < 1 ? rejected : Rejected{true};
}

}  // namespace mp
