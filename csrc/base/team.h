// Threads that stay at hand for one leader's work, without going back to OpenMP in between.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

namespace mp {

// Spins for a few microseconds. A longer wait may be for a thread that needs this very core.
template <class Condition>
void wait_until(Condition holds) {
  constexpr int kSpins = 8192;
  for (int spins = 0; !holds(); ++spins) {
    if (spins < kSpins) continue;
    std::this_thread::yield();
    spins = 0;
  }
}

// The leader waits only for members that have begun its work, so none has to arrive.
class Team {
 public:
  explicit Team(int size) : size_(size) {}

  // The leader calls these three.
  // Runs `work` on this thread, and on the members that come in time.
  void share(const std::function<void()>& work);
  // Memory that the work after the next will read in equal shares. Idle members fetch their starts.
  void foresee(const char* memory, int64_t bytes);
  void dismiss() { round_ = kDismissed; }

  // A member's part, until it is dismissed.
  void serve();

 private:
  static constexpr int64_t kDismissed = -1;

  // Each group has a cache line of its own.
  alignas(64) std::atomic<int64_t> round_{0};
  std::atomic<const std::function<void()>*> work_{nullptr};
  std::atomic<const char*> upcoming_{nullptr};
  std::atomic<int64_t> upcoming_bytes_{0};
  const int size_;

  alignas(64) std::atomic<int> busy_{0};
  std::atomic<int> members_{0};

  alignas(64) const char* foreseen_ = nullptr;
  int64_t foreseen_bytes_ = 0;
};

}  // namespace mp
