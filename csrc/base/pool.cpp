#include "base/pool.h"

#include <cstdint>
#include <stdexcept>

#include "base/os.h"

namespace mp {
namespace {

// What GCC makes of `#pragma omp parallel`. On Unix, the runtimes of LLVM and Intel export it too.
constexpr const char* kGompName = "GOMP_parallel";
using Gomp = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
// at::parallel_for, in the stable C interface of torch 2.10 and later.
constexpr const char* kParallelForName = "torch_parallel_for";
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain,
                                void (*body)(int64_t begin, int64_t end, void* data), void* data);

// One of the two is null.
struct PoolEntry {
  void *gomp, *parallel_for;
};

PoolEntry find_pool() {
  if (void* found = os::find_in_torch(kGompName)) return {found, nullptr};
  if (void* found = os::find_in_torch(kParallelForName)) return {nullptr, found};
  if (void* found = os::find_in_system_openmp(kGompName)) return {found, nullptr};
  throw std::runtime_error("mixprec cannot reach the threads of this torch: install 2.10 or later");
}

const PoolEntry& pool() {
  static const PoolEntry entry = find_pool();
  return entry;
}

}  // namespace

const char* pool_entry() { return pool().gomp != nullptr ? kGompName : kParallelForName; }

void run_on_pool(void (*body)(void*), void* data, int threads) {
  if (pool().gomp != nullptr) return reinterpret_cast<Gomp>(pool().gomp)(body, data, threads, 0);
  auto call = [&] { body(data); };
  // torch cuts the range into a piece for each thread that it has, and the caller takes the first.
  const auto piece = [](int64_t, int64_t, void* own) { (*static_cast<decltype(call)*>(own))(); };
  if (reinterpret_cast<ParallelFor>(pool().parallel_for)(0, threads, 1, piece, &call) != 0) {
    throw std::runtime_error("torch could not run its threads");
  }
}

}  // namespace mp
