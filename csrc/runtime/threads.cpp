#include "runtime/threads.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <new>

#include "runtime/openmp.h"
#include "runtime/scratch.h"

namespace mp {
namespace {

// OpenMP's workers do not survive a fork, and waiting for them would hang.
std::atomic<bool> forked{false};
[[maybe_unused]] const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

// Always the whole team: libgomp ends the workers that a smaller one leaves out.
template <class Work>
void run_on_team(int threads, Work work) {
  openmp_parallel()([](void* data) { (*static_cast<Work*>(data))(); }, &work, threads, 0);
}

// glibc allocates a thread's variables at their first use, and ends the process if it cannot. So a
// new team takes them, with those that a throw needs, before any task can use up the memory.
void prepare_team(int threads) {
  thread_local int prepared = 0;
  if (prepared == threads) return;
  constexpr size_t kRoomForEach = size_t{64} << 10;
  void* volatile room = std::malloc(kRoomForEach * threads);
  if (room == nullptr) throw std::bad_alloc();
  std::free(room);
  run_on_team(threads, [] {
    const Scratch scratch;
    [[maybe_unused]] const volatile int thrown = std::uncaught_exceptions();
  });
  prepared = threads;
}

}  // namespace

void run_in_parallel(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  auto work = [&] {
    try {
      for (int64_t index = next++; index < count && !failed; index = next++) task(index);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  if (forked || threads <= 1) {
    work();
  } else {
    prepare_team(threads);
    run_on_team(threads, work);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace mp
