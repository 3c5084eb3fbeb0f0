// Assembles a staged block from scattered runs of values.
#pragma once

#include "base/scratch.h"
#include "gemm/matrix.h"

namespace mp {

// `count` lines of the block from `first`, `step` apart.
struct LineRange {
  int64_t first, count, step = 1;
};

// Long runs are rounded on their way in. Short or strided ones would spend their time in calls
// and ragged ends, so they are copied as they are, and the whole block is rounded at the end.
class Gather {
 public:
  Gather(const mp_backend& backend, const Values& values, const Window& window, bool transposed,
         mp_dtype type, void* staging, bool long_runs);

  // To padding: the whole block, or `length` values from `column` on in each line.
  void clear() const;
  void clear(const LineRange& lines, int64_t column, int64_t length) const;

  // Fills `length` values from `column` on in each line. The first line's come from `source`,
  // the next line's `line_stride` further on, and within a run they are `step` apart.
  void copy(const LineRange& lines, int64_t column, int64_t length, int64_t source,
            int64_t line_stride, int64_t step = 1) const;

  // Fills a whole line with the values at source + offsets[column].
  void pick(int64_t line, int64_t source, const int64_t* offsets) const;

  // Fills a whole line with runs of values, whose offsets count from `source`.
  struct Run {
    int64_t offset, length;
  };
  void pick(int64_t line, int64_t source, const Run* runs, int64_t count) const;

  // Zeroes `gaps` runs of `length` values in each line, `period` apart.
  void zero(const LineRange& lines, int64_t column, int64_t length, int64_t gaps,
            int64_t period) const;

  [[nodiscard]] mp_block finish() const;

 private:
  const mp_backend& backend_;
  const Values& values_;
  Scratch scratch_;
  mp_block block_;
  int64_t lines_, length_;
  mp_convert_args conversion_;
  bool converts_runs_;
  void* target_;
  int64_t target_bytes_;  // of one value
};

}  // namespace mp
