#include "runtime/threads.h"

#include <pthread.h>

#include <atomic>
#include <exception>

#include "runtime/openmp.h"

namespace mp {
namespace {

// OpenMP's workers do not survive a fork, and waiting for them would hang.
std::atomic<bool> forked{false};
[[maybe_unused]] const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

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
    // Always the whole team: libgomp ends the workers that a smaller one leaves out.
    openmp_parallel()([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads,
                      0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace mp
