// A product as the driver sees it: out(m, n) = sum over k of a(m, k) * b(n, k), for each batch
// entry. Sources and sinks hide where the values live, so one driver serves every layer.
#pragma once

#include "runtime/context.h"

namespace mp {

// Part of an operand.
struct Window {
  int64_t batch, row, rows, k, depth;
};

// Part of the output.
struct Tile {
  int64_t batch, row, rows, col, cols;
};

struct Bytes {
  const char* begin = nullptr;
  const char* end = nullptr;
};

class Source {
 public:
  Source(mp_dtype format, mp_dtype cheapest_type, bool transposed)
      : format(format), cheapest_type(cheapest_type), transposed(transposed) {}
  virtual ~Source() = default;

  // The window's values, rounded to `format`, as `type`: fp32, `cheapest_type`, or bf16 if that
  // holds them. They lie in place or in `staging`, which has room for staging_bytes(window).
  virtual mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                        void* staging) const = 0;

  // Whether reading as `type` leaves the staging unused.
  [[nodiscard]] virtual bool in_place(mp_dtype /*type*/) const { return false; }

  // The memory that a read of the window will touch, if that is one run.
  [[nodiscard]] virtual Bytes memory(const Window& /*window*/) const { return {}; }

  // Whether a read multiplies by scales.
  [[nodiscard]] virtual bool rescales() const { return false; }

  // Whether the values are 8-bit codes that `few_rows_scaled` can read in place.
  [[nodiscard]] virtual bool has_codes() const { return false; }

  // If so, that entry's weights and scales for the window.
  [[nodiscard]] virtual mp_few_rows_scaled_args codes(const Window& /*window*/) const { return {}; }

  const mp_dtype format;
  const mp_dtype cheapest_type;
  const bool transposed;  // of the blocks that `read` returns
};

// Lines of a staged block start at whole cache lines. Long ones get 32 values of padding, since a
// stride that is a power of two would map them all to the same cache sets.
constexpr int64_t staging_stride(int64_t line_length) {
  return (line_length + 31) / 32 * 32 + (line_length > 96 ? 32 : 0);
}

constexpr int64_t staging_bytes(int64_t lines, int64_t line_length) {
  return lines * staging_stride(line_length) * 4;
}

class Sink {
 public:
  struct Hint {
    const char* address = nullptr;
    int64_t row_bytes = 0, col_bytes = 0;
  };

  virtual ~Sink() = default;

  // Takes finished sums. The guard may store a part again, so this must overwrite.
  virtual void store(const mp_backend& backend, const Tile& tile, const float* sums,
                     int64_t stride) const = 0;

  // Where the tile will be stored, for prefetching.
  [[nodiscard]] virtual Hint hint(const Tile& /*tile*/) const { return {}; }

  // Whether each row and each column gets a factor of its own, from 1 to 2.
  [[nodiscard]] virtual bool rescales() const { return false; }
};

struct Product {
  const Source& a;
  const Source& b;
  const Sink& out;
  int64_t batch, m, n, k;

  // The operand that GEMV reads once.
  [[nodiscard]] const Source& wider() const { return m <= n ? b : a; }
};

void multiply(const Context& context, const Product& product);

}  // namespace mp
