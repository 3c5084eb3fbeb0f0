#include "backends/verify/grid.h"

#include <cinttypes>

#include "base/arithmetic.h"
#include "base/os.h"

namespace mp {
namespace {

constexpr int64_t kMargin = 256;

}  // namespace

Grid::Grid(Trial& trial, mp_dtype type, int64_t rows, int64_t cols, int64_t gap, Fill fill)
    : type(type), rows(rows), cols(cols), stride(cols + gap), trial_(trial), fill_(fill) {
  const int64_t bytes = (rows * stride - gap) * size_of(type);
  // With no guard page, a wide margin keeps a stray write out of the heap.
  const int64_t alignment = trial.thorough() ? os::page_bytes() : 64;
  const int64_t before_end = round_up(kMargin + bytes, alignment);
  memory_ = static_cast<char*>(os::allocate(before_end + os::page_bytes(), alignment));
  end_ = memory_ + before_end;
  data_ = end_ - bytes;
  std::memset(data_ - kMargin, static_cast<int>(fill), bytes + 2 * kMargin);
  if (trial.thorough() && !os::set_guard_page(end_, true)) {
    trial.fail("the system refused a guard page");
  }
}

Grid::~Grid() {
  if (trial_.thorough()) os::set_guard_page(end_, false);
  if (!untouched(data_ - kMargin, data_)) trial_.fail("wrote before the start of a buffer");
  if (!untouched(end_, end_ + kMargin)) trial_.fail("wrote past the end of a buffer");
  for (int64_t row = 0; row + 1 < rows; ++row) {
    if (!untouched(at<char>(row, cols), at<char>(row + 1, 0))) {
      trial_.fail(printed("wrote past the end of row %" PRId64, row));
    }
  }
  os::release(memory_);
}

bool Grid::untouched(const char* first, const char* end) const {
  return first == end || (static_cast<uint8_t>(*first) == static_cast<uint8_t>(fill_) &&
                          std::memcmp(first, first + 1, end - first - 1) == 0);
}

}  // namespace mp
