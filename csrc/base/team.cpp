#include "base/team.h"

#include "base/arithmetic.h"

namespace mp {

void Team::share(const std::function<void()>& work) {
  upcoming_bytes_.store(foreseen_bytes_, std::memory_order_relaxed);
  upcoming_.store(foreseen_, std::memory_order_relaxed);
  work_ = &work;
  ++round_;
  work();
  work_ = nullptr;
  wait_until([&] { return busy_ == 0; });
}

void Team::foresee(const char* memory, int64_t bytes) {
  foreseen_ = memory;
  foreseen_bytes_ = bytes;
}

void Team::serve() {
  constexpr int64_t kMostBytes = 192 << 10;  // of a share, so that two of them fit any L2 cache
  constexpr int64_t kStepBytes = 256;        // between looks for work
  const int member = ++members_;
  const char* memory = nullptr;
  int64_t fetched = 0;
  const auto fetch = [&] {
    if (const char* const wanted = upcoming_; wanted != memory) {
      memory = wanted;
      fetched = 0;
    }
    if (memory == nullptr) return;
    const int64_t share = upcoming_bytes_ / size_;
    for (const int64_t end = min(fetched + kStepBytes, min(share, kMostBytes)); fetched < end;
         fetched += 64) {
      __builtin_prefetch(memory + member * share + fetched, 0, 2);
      // The leader is never idle, and another core's cache is nearer than memory.
      if (member == 1) __builtin_prefetch(memory + fetched, 0, 2);
    }
  };
  for (int64_t seen = 0;;) {
    wait_until([&] {
      if (round_ != seen) return true;
      fetch();
      return false;
    });
    seen = round_;
    if (seen == kDismissed) return;
    ++busy_;
    if (const auto* const work = work_.load()) (*work)();
    --busy_;
  }
}

}  // namespace mp
