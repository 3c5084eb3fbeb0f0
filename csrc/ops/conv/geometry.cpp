#include "ops/conv/geometry.h"

#include <numeric>

#include "base/arithmetic.h"

namespace mp {
namespace {

Walk backward_walk(const Axis& axis, int64_t phase) {
  const int64_t common = std::gcd(axis.stride, axis.dilation);
  Walk walk{};
  walk.count = ceil_div(axis.in - phase, axis.stride);
  walk.extent = axis.out;
  walk.step = 1;
  // Taps go from last to first, so that the source is read forwards.
  walk.spacing = axis.dilation / common;
  walk.weight_step = -axis.stride / common;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t reach = phase + axis.padding - tap * axis.dilation;
    if (reach % axis.stride != 0) continue;
    walk.first = reach / axis.stride;
    walk.first_weight = tap;
    ++walk.taps;
  }
  walk.target_extent = axis.in;
  walk.first_target = phase;
  walk.target_step = axis.stride;
  return walk;
}

Walks identity_walks(ConvShape shape, int64_t Axis::* size) {
  for (Axis& axis : shape.axes) axis = {axis.*size, axis.*size};
  return forward_walks(shape);
}

}  // namespace

std::vector<int64_t> Walks::weight_indices(const ConvShape& shape) const {
  std::vector<int64_t> indices = {0};
  for (size_t axis = 0; axis < size(); ++axis) {
    const Walk& walk = (*this)[axis];
    std::vector<int64_t> longer;
    for (const int64_t outer : indices) {
      for (int64_t tap = 0; tap < walk.taps; ++tap) {
        longer.push_back(outer * shape.axes[axis].kernel + walk.first_weight +
                         tap * walk.weight_step);
      }
    }
    indices = std::move(longer);
  }
  return indices;
}

Walks forward_walks(const ConvShape& shape) {
  Walks walks{};
  for (size_t i = 0; i < walks.size(); ++i) {
    const auto [in, out, kernel, stride, padding, dilation] = shape.axes[i];
    walks[i] = {out, in, stride, -padding, dilation, kernel, 0, 1, out, 0, 1};
  }
  return walks;
}

Walks input_walks(const ConvShape& shape) { return identity_walks(shape, &Axis::in); }

Walks output_walks(const ConvShape& shape) { return identity_walks(shape, &Axis::out); }

std::vector<Walks> backward_phases(const ConvShape& shape) {
  std::vector<Walks> phases(1);
  for (size_t i = 0; i < shape.axes.size(); ++i) {
    const Axis& axis = shape.axes[i];
    std::vector<Walks> more;
    for (Walks walks : phases) {
      for (int64_t phase = 0; phase < min(axis.stride, axis.in); ++phase) {
        walks[i] = backward_walk(axis, phase);
        more.push_back(walks);
      }
    }
    phases = std::move(more);
  }
  return phases;
}

}  // namespace mp
