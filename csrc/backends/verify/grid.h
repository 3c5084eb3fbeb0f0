// A strided matrix to hand to a kernel, which notices writes outside its elements.
#pragma once

#include <cstring>

#include "backends/verify/reference.h"
#include "backends/verify/trial.h"
#include "base/formats.h"

namespace mp {

// The byte that a grid, its gaps and its margins start as.
enum class Fill : uint8_t {
  kNan = 0xFF,    // in every format, so that reading it spoils a sum
  kLarge = 0x7B,  // finite in every format, so that reading it spoils a maximum
  kMark = 0xA5,   // for outputs: no stray copy of an input looks like it
};

// The last row ends at a guard page if the trial is thorough, and always at a multiple of 64.
class Grid {
 public:
  Grid(Trial& trial, mp_dtype type, int64_t rows, int64_t cols, int64_t gap, Fill fill);
  // Fails the trial's case if a gap or a margin has changed.
  ~Grid();
  Grid(const Grid&) = delete;
  Grid& operator=(const Grid&) = delete;

  template <class T = void>
  [[nodiscard]] T* at(int64_t row = 0, int64_t col = 0) const {
    return reinterpret_cast<T*>(data_ + (row * stride + col) * size_of(type));
  }

  [[nodiscard]] uint32_t code(int64_t row, int64_t col) const {
    if (size_of(type) == 4) return load<uint32_t>(row, col);
    return size_of(type) == 1 ? load<uint8_t>(row, col) : load<uint16_t>(row, col);
  }
  void set_code(int64_t row, int64_t col, uint32_t code) {
    if (size_of(type) == 4) return store<uint32_t>(row, col, code);
    size_of(type) == 1 ? store<uint8_t>(row, col, code) : store<uint16_t>(row, col, code);
  }

  [[nodiscard]] float get(int64_t row, int64_t col) const {
    return type == MP_F32 ? load<float>(row, col) : reference::decode(type, code(row, col));
  }
  // `value` must be one of the type's.
  void set(int64_t row, int64_t col, float value) {
    if (type == MP_F32) return store(row, col, value);
    set_code(row, col, reference::encode(type, value));
  }

  template <class Visit>
  void each(Visit visit) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; ++col) visit(row, col);
    }
  }

  const mp_dtype type;
  const int64_t rows, cols, stride;

 private:
  template <class T>
  [[nodiscard]] T load(int64_t row, int64_t col) const {
    T value;
    std::memcpy(&value, at(row, col), sizeof(T));
    return value;
  }
  template <class T>
  void store(int64_t row, int64_t col, T value) {
    std::memcpy(at(row, col), &value, sizeof(T));
  }
  [[nodiscard]] bool untouched(const char* first, const char* end) const;

  Trial& trial_;
  const Fill fill_;
  char *memory_, *data_, *end_;
};

}  // namespace mp
