#include "base/scratch.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "base/os.h"

namespace mp {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMaxKept = size_t{64} << 20;

// AddressSanitizer sees an overrun only at the end of an allocation.
#ifdef MP_SANITIZED
constexpr bool kAllocatesEachTake = true;
#else
constexpr bool kAllocatesEachTake = false;
#endif

std::atomic<int64_t> held_bytes{0};

}  // namespace

struct FreeScratch {
  size_t bytes;
  void operator()(char* memory) const {
    held_bytes -= static_cast<int64_t>(bytes);
    os::release(memory);
  }
};
using Memory = std::unique_ptr<char, FreeScratch>;

namespace {

Memory allocate(size_t bytes, size_t alignment) {
  void* memory = os::allocate(bytes, alignment);
  held_bytes += static_cast<int64_t>(bytes);
  return {static_cast<char*>(memory), FreeScratch{bytes}};
}

size_t aligned(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

}  // namespace

// What does not fit the block is allocated apart, and the block grows before the next call.
struct Scratch::Arena {
  Memory block{nullptr, FreeScratch{0}};
  std::vector<Memory> overflow;
  size_t capacity = 0, used = 0, peak = 0;
};

Scratch::Arena& Scratch::thread_arena() {
  thread_local Arena arena;
  return arena;
}

Scratch::Scratch()
    : arena_(thread_arena()), used_before_(arena_.used), overflow_before_(arena_.overflow.size()) {}

Scratch::~Scratch() {
  arena_.used = used_before_;
  while (arena_.overflow.size() > overflow_before_) arena_.overflow.pop_back();
}

void* Scratch::take_bytes(size_t bytes) {
  if (kAllocatesEachTake) return arena_.overflow.emplace_back(allocate(bytes, kLine)).get();
  if (const size_t wanted = std::min(arena_.peak, kMaxKept);
      arena_.used == 0 && wanted > arena_.capacity) {
    arena_.block.reset();
    arena_.capacity = 0;
    const size_t capacity = aligned(wanted, kHugePage);
    arena_.block = allocate(capacity, kHugePage);
    arena_.capacity = capacity;
    // A packed block then spreads evenly over the L2 cache, and needs one TLB entry.
    os::prefer_huge_pages(arena_.block.get(), static_cast<int64_t>(capacity));
  }
  bytes = aligned(std::max(bytes, kLine), kLine);
  const size_t start = arena_.used;
  if (start + bytes > arena_.capacity) arena_.overflow.push_back(allocate(bytes, kLine));
  arena_.used += bytes;
  arena_.peak = std::max(arena_.peak, arena_.used);
  return arena_.used > arena_.capacity ? arena_.overflow.back().get() : arena_.block.get() + start;
}

int64_t scratch_bytes() { return held_bytes; }

}  // namespace mp
