// The two products of attention, for some queries and one block of keys at a time.
#pragma once

#include <optional>

#include "base/scratch.h"
#include "gemm/matrix.h"
#include "gemm/unit_scope.h"
#include "ops/view.h"

namespace mp {

// One head's keys or values.
struct Head {
  Values values;
  int64_t stride, features;
};

// Many queries use a packed kernel. A few use GEMV, which reads keys and values where they lie.
class AttentionBlock {
 public:
  // `kernel` is null for GEMV. `queries` are `rows` fp32 rows, padded with zeros to
  // staging_stride(features). They are rounded already.
  AttentionBlock(const Backend& backend, const mp_gemm_kernel* kernel, const float* queries,
                 int64_t rows, const Head& keys, const Head& values, Scratch& scratch);

  void load(int64_t first_key, int64_t count);

  // Sets `scores` to those of `rows` queries from `row` on, for the first `count` loaded keys.
  // `row` is a multiple of `height`.
  void multiply_keys(int64_t row, int64_t rows, int64_t count) const;

  // Adds `scores`, which are weights now and padded with zeros, times the values to those rows of
  // `sums`.
  void multiply_values(int64_t row, int64_t rows, int64_t count) const;

  const int64_t length, height;  // the most keys, and the most queries at a time
  const int64_t scores_stride, sums_stride;
  float* const scores;
  float* const sums;  // zeros at first

 private:
  // Of a panel with that many rows.
  [[nodiscard]] int64_t panel_bytes(int64_t width, int64_t depth) const;
  void pack_rows(const float* from, int64_t rows, int64_t depth, int64_t stride, char* to) const;

  const Backend& backend_;
  const mp_gemm_kernel* const kernel_;
  const mp_dtype type_;  // that the kernel reads
  const float* const queries_;
  const Head keys_, values_;
  char* const staging_;
  char *query_panels_ = nullptr, *key_panels_ = nullptr, *value_panels_ = nullptr,
       *weight_panel_ = nullptr;
  int64_t first_key_ = 0, loaded_ = 0;
  std::optional<UnitScope> unit_;
};

}  // namespace mp
