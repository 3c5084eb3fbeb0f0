// Walks the memory that a multiply is asked to prefetch.
#pragma once

#include "kernels/common/vector.h"

namespace mp {
namespace {

class Upcoming {
 public:
  MP_INLINE explicit Upcoming(const mp_multiply_args& args)
      : next_(args.upcoming),
        left_(args.upcoming_line_bytes),
        line_bytes_(args.upcoming_line_bytes),
        skip_(args.upcoming_stride - args.upcoming_line_bytes) {}

  // One cache line, into L2.
  MP_INLINE void fetch() {
    __builtin_prefetch(next_, 0, 2);
    next_ += 64;
    left_ -= 64;
    const bool ends = left_ == 0;
    next_ += ends ? skip_ : 0;
    left_ = ends ? line_bytes_ : left_;
  }

 private:
  const char* next_;
  int64_t left_, line_bytes_, skip_;
};

}  // namespace
}  // namespace mp
