// An operand as the engine reads it. A source hides where the values live, so one engine serves
// every layer.
#pragma once

#include <stdexcept>

#include "mixprec/kernels.h"

namespace mp {

// Part of an operand.
struct Window {
  int64_t batch, row, rows, k, depth;
};

// Some lines of memory.
struct Bytes {
  const char* begin = nullptr;
  int64_t lines = 0, length = 0, stride = 0;
};

// All that a plan needs to know of an operand.
struct Traits {
  mp_dtype format = MP_F32;         // what the values are rounded to
  mp_dtype cheapest_type = MP_F32;  // to read them as
  bool transposed = false;          // of the blocks that `read` returns
  bool in_place = false;            // reading as `cheapest_type` leaves the staging unused
  bool rescales = false;            // a read multiplies by scales
  bool has_codes = false;           // `few_rows_scaled` can read the values in place
  bool is_packed = false;           // `panels` has the values, and `read` is never called
  bool widens = false;              // `widen` packs the values, and `read` is never called
  mp_dtype stored_type = MP_F32;
  // Values that are read in fewer than 32 bits lack a factor for each row and each this many of K,
  // which is a multiple of 32 or else all of K. It is 0 if they lack none.
  int64_t factor_depth = 0;
};

class Source : public Traits {
 public:
  explicit Source(const Traits& traits) : Traits(traits) {}
  virtual ~Source() = default;

  // The window's values, rounded to `format`, as `type`: fp32, `cheapest_type`, or bf16 if that
  // holds them. They lie in place or in `staging`, which has the staging_bytes of their lines.
  virtual mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                        void* staging) const;

  // The memory that a read of the window will touch, or its first part, if that is known.
  [[nodiscard]] virtual Bytes memory(const Window& /*window*/) const { return {}; }

  // With `has_codes`: the weights and scales of the window, for `few_rows_scaled`.
  [[nodiscard]] virtual mp_few_rows_scaled_args codes(const Window& /*window*/) const { return {}; }

  // With `is_packed`: where the window starts in panels of the integer kernel, which hold all of K.
  [[nodiscard]] virtual const char* panels(const Window& /*window*/) const { return nullptr; }

  // If it `widens`: writes the window as panels of int8, and a factor for each row.
  virtual void widen(const mp_backend& /*backend*/, const Window& /*window*/, char* /*panels*/,
                     int64_t /*panel_bytes*/, float* /*factors*/) const {}

  // With a `factor_depth`: the factor of each row, in place or in `room`. The window lies within
  // one such depth.
  virtual const float* factors(const Window& /*window*/, float* /*room*/) const { return nullptr; }
};

inline mp_block Source::read(const mp_backend& /*backend*/, const Window& /*window*/,
                             mp_dtype /*type*/, void* /*staging*/) const {
  throw std::logic_error("a source that is packed or widens cannot be read");
}

// Lines of a staged block start at whole cache lines. Long ones get 32 values of padding, since a
// stride that is a power of two would map them all to the same cache sets.
constexpr int64_t staging_stride(int64_t line_length) {
  return (line_length + 31) / 32 * 32 + (line_length > 96 ? 32 : 0);
}

// Of fp32 rows: whole vectors, and an odd number of cache lines, so that they do not compete for
// the same sets.
constexpr int64_t odd_stride(int64_t cols) { return (cols + 31) / 32 * 32 + 16; }

constexpr int64_t staging_bytes(int64_t lines, int64_t line_length) {
  return lines * staging_stride(line_length) * 4;
}

}  // namespace mp
