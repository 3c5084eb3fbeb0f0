// Work on torch's pool of threads.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>

namespace mp {

// Runs task(0) to task(count - 1) on up to `threads` threads, and rethrows the first exception.
// No result may depend on which thread runs a task.
void run_in_parallel(int64_t count, int threads, const std::function<void(int64_t)>& task);

template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  if (count > 1 && threads > 1) return run_in_parallel(count, threads, std::cref(task));
  for (int64_t index = 0; index < count; ++index) task(index);
}

class Team;

// Runs `lead` on this thread, while the others stay at hand for its calls of run_in_parallel.
void keep_team(int threads, const std::function<void(Team&)>& lead);

struct Phase {
  int64_t tasks;
  std::function<void(int64_t)> run;
};

// As run_in_parallel, where a task starts once all tasks of the phases before it have ended. Only
// tasks that have begun are ever waited for, so it does not matter how many threads arrive.
void run_phases(std::initializer_list<Phase> phases, int threads);

}  // namespace mp
