#include "gemm/guard.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace mp {
namespace {

constexpr double kLineLimit = 0x1p-18;  // squared, as are the variances and energies
constexpr double kTileLimit = 0x1p-22;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Sums `term` over eight chains, since one would wait for every addition.
template <class Term>
double sum(int64_t count, Term term) {
  constexpr int kChains = 8;
  double chains[kChains] = {};
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int chain = 0; chain < kChains; ++chain) chains[chain] += term(i + chain);
  }
  for (; i < count; ++i) chains[0] += term(i);
  return std::accumulate(chains, chains + kChains, 0.0);
}

// A residual lies in an interval one step wide, so its variance is at most a quarter of step^2.
double noise_bound(float step) { return 0.25 * step * step; }

void add_line_bounds(double* variance, const IntegerStats& own, int64_t rows,
                     const IntegerStats& other, double gain) {
  const double energy = gain * other.all_energy;
  const double noise = gain * other.all_noise;
  // A row with infinite energy gets NaN if `noise` is 0. `passes` rejects NaN too.
  for (int64_t i = 0; i < rows; ++i) {
    variance[i] += noise_bound(own.step[i]) * energy + own.energy[i] * noise;
  }
}

bool passes(double variance, double energy, double limit) {
  return variance <= limit * energy && energy < kInfinity;
}

Rejected all_rows(const Tile& tile) {
  Rejected rejected{std::vector<int64_t>(tile.rows), {}};
  std::iota(rejected.rows.begin(), rejected.rows.end(), 0);
  return rejected;
}

// The largest magnitude of some rows, as a bf16 unit is fed them. It is infinite if any is.
double largest_value(const Backend& backend, const Source& source, Window window) {
  constexpr int64_t kDepth = 256;
  Scratch scratch;
  char* const staging = scratch.take<char>(source.transposed ? staging_bytes(kDepth, window.rows)
                                                             : staging_bytes(window.rows, kDepth));
  int16_t largest = 0;
  for (const int64_t end = window.depth; window.k < end; window.k += kDepth) {
    window.depth = min(kDepth, end - window.k);
    const mp_block block = source.read(backend, window, MP_BF16, staging);
    const int64_t length = source.transposed ? block.rows : block.depth;
    for (int64_t line = 0; line < (source.transposed ? block.depth : block.rows); ++line) {
      const auto* bits = static_cast<const int16_t*>(block.data) + line * block.stride;
      for (int64_t i = 0; i < length; ++i)
        largest = std::max<int16_t>(largest, static_cast<int16_t>(bits[i] & 0x7FFF));
    }
  }
  return __builtin_bit_cast(float, std::min<int32_t>(largest, 0x7F80) << 16);
}

// Covers the sums that are not surely at least `least` in magnitude with few lines.
Rejected cover_small(const Tile& tile, const float* sums, int64_t stride, double least) {
  const auto is_small = [&](int64_t row, int64_t col) {
    return !(std::abs(sums[row * stride + col]) > least);
  };
  std::vector<int64_t> counts(tile.cols);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t col = 0; col < tile.cols; ++col) counts[col] += is_small(row, col) ? 1 : 0;
  }
  Rejected rejected;
  for (int64_t col = 0; col < tile.cols; ++col) {
    if (2 * counts[col] <= tile.rows) continue;
    rejected.cols.push_back(col);
    counts[col] = 0;
  }
  for (int64_t row = 0; row < tile.rows; ++row) {
    int64_t col = 0;
    while (col < tile.cols && (counts[col] == 0 || !is_small(row, col))) ++col;
    if (col < tile.cols) rejected.rows.push_back(row);
  }
  return rejected;
}

}  // namespace

// Rows with infinite energy were packed as zeros. They fail by themselves, and spoil no others.
void total_up(IntegerStats& stats, int64_t rows) {
  stats.all_noise = sum(rows, [&](int64_t i) { return noise_bound(stats.step[i]); });
  stats.all_energy =
      sum(rows, [&](int64_t i) { return stats.step[i] == 0 ? 0.0 : stats.energy[i]; });
}

// Magnitudes order as their bits do, with NaN on top, and a maximum of integers vectorises.
float largest_magnitude(const float* values, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max(largest, __builtin_bit_cast(int32_t, values[i]) & 0x7FFFFFFF);
  }
  return __builtin_bit_cast(float, largest);
}

Guard::Guard(const Plan& plan, Scratch& scratch) : unit_(plan.route.unit) {
  if (unit_ != Unit::kBlockInteger) return;
  rows_ = {scratch.take<double>(plan.rows.piece), scratch.take<float>(plan.rows.piece)};
  cols_ = {scratch.take<double>(plan.cols.piece), scratch.take<float>(plan.cols.piece + 16)};
}

void Guard::begin(const Tile& tile) {
  tile_ = tile;
  variance_ = largest_factor_ = 0;
  may_flush_ = a_flushes_ = b_flushes_ = false;
  if (unit_ != Unit::kBlockInteger) return;
  std::fill_n(rows_.variance, tile.rows, 0.0);
  std::fill_n(cols_.variance, tile.cols, 0.0);
  std::fill_n(rows_.energy, tile.rows, 0.0F);
  std::fill_n(cols_.energy, tile.cols + 16, 0.0F);
}

bool may_flush(uint16_t a_smallest, uint16_t b_smallest) {
  const int a_exponent = a_smallest >> 7;
  const int b_exponent = b_smallest >> 7;
  // Sums are multiples of the last bit of the least product, 14 places below its first.
  const bool tiny_sums = (a_exponent - 127) + (b_exponent - 127) - 14 < -126;
  return a_exponent == 0 || b_exponent == 0 || tiny_sums;
}

void Guard::add_block(const Panels& a, const Panels& b, int64_t depth) {
  const double factor = double{a.largest_factor} * b.largest_factor;
  if (unit_ == Unit::kBf16) {
    a_flushes_ = a_flushes_ || a.smallest >> 7 == 0;
    b_flushes_ = b_flushes_ || b.smallest >> 7 == 0;
    may_flush_ = may_flush_ || may_flush(a.smallest, b.smallest);
    largest_factor_ = std::max(largest_factor_, factor);
  }
  if (unit_ != Unit::kBlockInteger) return;
  const double gain = factor * factor;
  add_line_bounds(rows_.variance, a.stats, tile_.rows, b.stats, gain);
  add_line_bounds(cols_.variance, b.stats, tile_.cols, a.stats, gain);
  // A dithered residual's mean magnitude is twice its variance.
  variance_ += 0.5 * gain * sum(round_up(depth, 32), [&](int64_t k) {
                 return double{a.stats.k_residual[k]} * b.stats.k_energy[k] +
                        double{b.stats.k_residual[k]} * a.stats.k_energy[k];
               });
}

void Guard::merge(const Guard& other) {
  variance_ += other.variance_;
  largest_factor_ = std::max(largest_factor_, other.largest_factor_);
  may_flush_ = may_flush_ || other.may_flush_;
  a_flushes_ = a_flushes_ || other.a_flushes_;
  b_flushes_ = b_flushes_ || other.b_flushes_;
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

// Each step of K can lose a subnormal operand's product, a subnormal product and a subnormal sum.
double Guard::flushed_bound(const Backend& backend, const Product& product) const {
  double each = 2;
  if (a_flushes_)
    each += largest_value(backend, product.b, {tile_.batch, tile_.col, tile_.cols, 0, product.k});
  if (b_flushes_)
    each += largest_value(backend, product.a, {tile_.batch, tile_.row, tile_.rows, 0, product.k});
  return 0x1p-126 * each * static_cast<double>(product.k) * largest_factor_;
}

Rejected Guard::too_noisy(const Product& product) const {
  const double energy = sum(tile_.rows, [&](int64_t i) { return rows_.energy[i]; });
  // The dither has 1024 levels, so each residual keeps a bias of up to 2^-11 of a step. Along K
  // that grows faster than the noise; this bounds its square as a multiple of the line bounds.
  const double bias = 0x1p-19 * static_cast<double>(product.k);
  const double line_bounds = sum(tile_.rows, [&](int64_t i) {
    return rows_.variance[i] < kInfinity ? rows_.variance[i] : 0.0;
  });
  const double line_bias = 1 + std::sqrt(bias) / 4;
  const double deviation = std::sqrt(variance_) + std::sqrt(bias * line_bounds) / 2;
  const double tile_limit = product.out.rescales ? kTileLimit / 4 : kTileLimit;
  if (!passes(deviation * deviation, energy, tile_limit)) return all_rows(tile_);
  const double line_limit = kLineLimit / (line_bias * line_bias);
  const auto failing = [&](const Lines& lines, int64_t count) {
    std::vector<int64_t> found;
    for (int64_t i = 0; i < count; ++i) {
      if (!passes(lines.variance[i], lines.energy[i], line_limit)) found.push_back(i);
    }
    return found;
  };
  return {failing(rows_, tile_.rows), failing(cols_, tile_.cols)};
}

Rejected Guard::rejected(const Backend& backend, const Product& product, const float* sums,
                         int64_t stride) const {
  if (is_sure()) return {};
  // A loss under 2^-24 of a sum is no more than fp32's own rounding.
  const Rejected lines =
      may_flush_ ? cover_small(tile_, sums, stride, 0x1p24 * flushed_bound(backend, product))
                 : too_noisy(product);
  // Columns are put back a value at a time, so half of them cost about as much as all the rows.
  const auto rows = static_cast<int64_t>(lines.rows.size());
  const auto cols = static_cast<int64_t>(lines.cols.size());
  const bool is_less = rows * tile_.cols + 2 * cols * tile_.rows < tile_.rows * tile_.cols;
  return is_less ? lines : all_rows(tile_);
}

}  // namespace mp
