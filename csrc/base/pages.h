// Advice to the operating system about large buffers.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace mp {

// Asks for huge pages under a buffer that is about to be filled. Fresh memory otherwise faults
// once every 4 KB, which costs more than a narrow layer's arithmetic.
inline void prefer_huge_pages([[maybe_unused]] void* buffer, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = int64_t{2} << 20;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(buffer) % kHugePage);
  const int64_t length = (bytes - skipped) / kHugePage * kHugePage;
  if (length > 0) madvise(static_cast<char*>(buffer) + skipped, length, MADV_HUGEPAGE);
#endif
}

}  // namespace mp
