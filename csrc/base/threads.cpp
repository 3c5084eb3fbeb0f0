#include "base/threads.h"

#include <atomic>
#include <cstdlib>
#include <exception>
#include <new>
#include <thread>
#include <utility>

#include "base/os.h"
#include "base/pool.h"
#include "base/scratch.h"
#include "base/team.h"

namespace mp {
namespace {

// OpenMP's workers do not survive a fork, and waiting for them would hang.
bool is_alone(int threads) { return threads <= 1 || os::is_forked(); }

// Always the whole team: libgomp ends the workers that a smaller one leaves out.
template <class Work>
void run_on_team(int threads, Work work) {
  run_on_pool([](void* data) { (*static_cast<Work*>(data))(); }, &work, threads);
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

thread_local Team* kept_team = nullptr;  // that this thread leads, unless it is at work

}  // namespace

void keep_team(int threads, const std::function<void(Team&)>& lead) {
  Team team(threads);
  if (is_alone(threads) || kept_team != nullptr) return lead(team);
  prepare_team(threads);
  const std::thread::id leader = std::this_thread::get_id();
  std::exception_ptr failure;
  run_on_team(threads, [&] {
    if (std::this_thread::get_id() != leader) return team.serve();
    kept_team = &team;
    try {
      lead(team);
    } catch (...) {
      failure = std::current_exception();
    }
    kept_team = nullptr;
    team.dismiss();
  });
  if (failure) std::rethrow_exception(failure);
}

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
  if (is_alone(threads)) {
    work();
  } else if (Team* const team = std::exchange(kept_team, nullptr)) {
    team->share(std::ref(work));
    kept_team = team;
  } else {
    prepare_team(threads);
    run_on_team(threads, work);
  }
  if (failure) std::rethrow_exception(failure);
}

void run_phases(std::initializer_list<Phase> phases, int threads) {
  int64_t total = 0;
  for (const Phase& phase : phases) total += phase.tasks;
  alignas(64) std::atomic<int64_t> ended{0};
  std::atomic<bool> failed{false};
  parallel_for(total, threads, [&](int64_t index) {
    const Phase* phase = phases.begin();
    int64_t earlier = 0;
    for (; index >= earlier + phase->tasks; ++phase) earlier += phase->tasks;
    wait_until([&] { return ended >= earlier || failed; });
    if (failed) return;
    try {
      phase->run(index - earlier);
    } catch (...) {
      failed = true;
      throw;
    }
    ++ended;
  });
}

}  // namespace mp
