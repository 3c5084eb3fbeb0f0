// Small helpers with internal linkage, so kernel files may use them in place of <algorithm>.
#pragma once

#include <stdint.h>

namespace mp {

static constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static constexpr int64_t max(int64_t a, int64_t b) { return a < b ? b : a; }
static constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The size of equal pieces, multiples of `unit` and about `limit` at most, that cover `total`.
static constexpr int64_t even_piece(int64_t total, int64_t limit, int64_t unit) {
  const int64_t pieces = max(1, ceil_div(total, limit));
  return round_up(max(1, ceil_div(total, pieces)), unit);
}

static inline const char* advance(const void* pointer, int64_t bytes) {
  return static_cast<const char*>(pointer) + bytes;
}
static inline char* advance(void* pointer, int64_t bytes) {
  return static_cast<char*>(pointer) + bytes;
}

}  // namespace mp
