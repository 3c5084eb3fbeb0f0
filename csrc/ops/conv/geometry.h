// The index arithmetic of convolutions. All have three axes; missing ones have size 1.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace mp {

struct Axis {
  int64_t in = 1, out = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;
};

// Input, output, weight and their gradients are dense, all channels first or all channels last.
struct ConvShape {
  int64_t batch, in_channels, out_channels, groups;
  std::array<Axis, 3> axes;
  bool channels_last;

  [[nodiscard]] int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
};

// Along one axis: position i of `count` reads the source at i * step + first + tap * spacing,
// which is zero outside 0 to `extent`. Its tap uses the weight at first_weight + tap * weight_step,
// and its result goes to first_target + i * target_step, of `target_extent`.
struct Walk {
  int64_t count;
  int64_t extent, step, first, spacing, taps;
  int64_t first_weight, weight_step;
  int64_t target_extent, first_target, target_step;

  // Whether position i reads just source i.
  [[nodiscard]] bool is_identity() const {
    return taps == 1 && first == 0 && count == extent && (step == 1 || count == 1);
  }
  [[nodiscard]] bool reaches(int64_t source) const { return source >= 0 && source < extent; }
};

// Positions that follow each other in one row. `index` counts those that came before.
struct PositionRun {
  int64_t index, count, image, slice, row, col;
};

struct Walks : std::array<Walk, 3> {
  [[nodiscard]] const std::array<Walk, 3>& axes() const { return *this; }
  [[nodiscard]] int64_t positions() const { return product(&Walk::count); }
  [[nodiscard]] int64_t taps() const { return product(&Walk::taps); }
  [[nodiscard]] int64_t product(int64_t Walk::* field) const {
    return (*this)[0].*field * (*this)[1].*field * (*this)[2].*field;
  }
  // Visits `count` positions of a batch, from `first` on, a row at a time.
  template <class Visit>
  void for_each_row(int64_t first, int64_t count, Visit visit) const {
    const auto& [depth, height, width] = axes();
    const int64_t row = first / width.count;
    PositionRun run{0,
                    0,
                    first / positions(),
                    row / height.count % depth.count,
                    row % height.count,
                    first % width.count};
    for (; run.index < count; run.index += run.count, run.col = 0) {
      run.count = std::min(width.count - run.col, count - run.index);
      visit(run);
      run.row = run.row + 1 == height.count ? 0 : run.row + 1;
      if (run.row == 0) run.slice = run.slice + 1 == depth.count ? 0 : run.slice + 1;
      if (run.row == 0 && run.slice == 0) ++run.image;
    }
  }
  // Where each tap lies in a filter.
  [[nodiscard]] std::vector<int64_t> weight_indices(const ConvShape& shape) const;
};

// Outputs reading the input.
Walks forward_walks(const ConvShape& shape);

// Inputs or outputs reading themselves.
Walks input_walks(const ConvShape& shape);
Walks output_walks(const ConvShape& shape);

// Inputs reading the output's gradient. The positions that are equal modulo the stride meet the
// same taps, so each such phase is a plain convolution, and no zeros are multiplied.
std::vector<Walks> backward_phases(const ConvShape& shape);

// The channels of a batch of images.
struct Channels {
  int64_t count, per_group;
  bool last;
};

inline Channels input_channels(const ConvShape& shape) {
  return {shape.in_channels, shape.in_channels / shape.groups, shape.channels_last};
}

inline Channels output_channels(const ConvShape& shape) {
  return {shape.out_channels, shape.out_channels / shape.groups, shape.channels_last};
}

}  // namespace mp
