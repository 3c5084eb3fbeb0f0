// Rows that are rounded and packed ahead of the integer products that read them.
#pragma once

#include "gemm/matrix.h"

namespace mp {

// A of an integer product, at most MP_INT8_DEPTH deep.
class CodedRows : public Source {
 public:
  // `room` has `bytes`, and is aligned to a cache line.
  CodedRows(const Backend& backend, int64_t rows, int64_t depth, char* room);

  static int64_t bytes(const Backend& backend, int64_t rows, int64_t depth);

  // Rounds `count` of the dense rows at `all`. `first` is a multiple of `group`.
  void fill(const Values& all, const Coding& coding, int64_t first, int64_t count) const;

  [[nodiscard]] const char* panels(const Window& window) const override;
  const float* factors(const Window& window, float* room) const override;

  const int64_t group;  // the rows of a panel

 private:
  const Backend& backend_;
  const int64_t depth_;
  float* const scales_;
  char* const panels_;
};

}  // namespace mp
