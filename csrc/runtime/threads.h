// Work on torch's OpenMP pool.
#pragma once

#include <cstdint>
#include <functional>

namespace mp {

// Runs task(0) to task(count - 1) on up to `threads` threads, and rethrows the first exception.
// No result may depend on which thread runs a task.
void run_in_parallel(int64_t count, int threads, const std::function<void(int64_t)>& task);

template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  if (count > 1 && threads > 1) return run_in_parallel(count, threads, std::cref(task));
  for (int64_t index = 0; index < count; ++index) task(index);
}

}  // namespace mp
