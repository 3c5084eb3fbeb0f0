// A strided tensor, as the fused operators see it.
#pragma once

#include <algorithm>
#include <array>
#include <stdexcept>

#include "base/formats.h"

namespace mp {

constexpr int kMaxViewDims = 6;

// Throws std::invalid_argument unless it holds.
inline void expect(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

// No size or stride is negative.
struct View {
  char* data;
  mp_dtype type;  // bool is MP_I8
  int dims;
  std::array<int64_t, kMaxViewDims> sizes, strides;

  [[nodiscard]] int64_t count() const {
    int64_t count = 1;
    for (int dim = 0; dim < dims; ++dim) count *= sizes[dim];
    return count;
  }

  // With `channels_last`, dimension 1 is the innermost.
  [[nodiscard]] bool is_dense(bool channels_last = false) const {
    int64_t expected = 1;
    for (int i = dims - 1; i >= 0; --i) {
      const int dim = !channels_last || i == 0 ? i : i == dims - 1 ? 1 : i + 1;
      if (sizes[dim] > 1 && strides[dim] != expected) return count() == 0;
      expected *= sizes[dim];
    }
    return true;
  }

  [[nodiscard]] bool has_sizes_of(const View& other) const {
    return dims == other.dims &&
           std::equal(sizes.begin(), sizes.begin() + dims, other.sizes.begin());
  }

  // fp32, bf16 or fp16.
  [[nodiscard]] bool is_float() const { return type <= MP_F16; }
};

}  // namespace mp
